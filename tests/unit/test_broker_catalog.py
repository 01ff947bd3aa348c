"""Tests which brokers the kit refuses, for each Dapr version."""

import json
from unittest import mock

import pytest

from dapr_keepalive.core.errors import UnsafeError
from dapr_keepalive.kit.pubsub.brokers import BrokerCatalog
from dapr_keepalive.sidecar.client import Reply


async def find_broker(component_type, version):
    metadata = {"runtimeVersion": version, "components": [{"name": "pubsub", "type": component_type}]}
    sidecar = mock.Mock(send_request=mock.AsyncMock(return_value=Reply(200, json.dumps(metadata).encode())))
    return await BrokerCatalog(sidecar).find_broker("pubsub")


@pytest.mark.parametrize("version", ["1.17.21", "1.18.4"])
async def test_redis_is_refused_on_a_dapr_that_never_ends_a_retry(version):
    with pytest.raises(UnsafeError, match=r"needs Dapr 1\.18\.5"):
        await find_broker("pubsub.redis", version)
    assert not (await find_broker("pubsub.kafka", version)).needs_retry_policy


@pytest.mark.parametrize("version", ["1.18.5", "1.19.3", "edge"])
async def test_redis_needs_the_retry_policy_on_a_later_dapr(version):
    assert (await find_broker("pubsub.redis", version)).needs_retry_policy
