"""Tests how the service reads the kit's index from a sidecar that misbehaves."""

import gc
import tracemalloc

import pytest
from aiohttp import test_utils, web

from dapr_keepalive.core.errors import RosterError
from dapr_keepalive.rosters.kit_index import KitRoster
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar


@pytest.mark.parametrize(("reply_bytes", "expected_error"), [(3 << 20, "malformed"), (8 << 20, "limit of 4 MiB")])
async def test_a_failed_load_keeps_none_of_its_replies_in_memory(request, reply_bytes, expected_error):
    body = b"x" * reply_bytes

    async def send_reply(_):
        return web.Response(body=body)

    async with (
        test_utils.RawTestServer(send_reply) as server,
        Sidecar(Endpoint(str(server.make_url("")), "")) as sidecar,
    ):
        gc.disable()
        request.addfinalizer(gc.enable)
        tracemalloc.start()
        request.addfinalizer(tracemalloc.stop)
        with pytest.raises(RosterError, match=expected_error):
            async for _ in KitRoster(sidecar, "Orders").read_batches():
                pass
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/sidecar/client.py")])
    assert sum(trace.size for trace in snapshot.traces) < 1 << 20
