"""The differences between Dapr's pub/sub components."""

import asyncio
from enum import Enum, auto
from typing import NamedTuple

from dapr_keepalive.core.errors import UnsafeError
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.metadata import Metadata, read_metadata
from dapr_keepalive.sidecar.publishing import SHARED_QUEUE_BROKERS
from dapr_keepalive.sidecar.versions import DEFAULT_VERSION, FIRST_TO_END_RETRIES_ON_REDIS, parse_version


class HeartbeatMethod(Enum):
    PUBLISH = auto()
    SUBSCRIBE = auto()
    """It suits a broker that would keep each published heartbeat for ever."""


class BrokerCapabilities(NamedTuple):
    needs_retry_policy: bool = False
    """Without an inbound retry policy, Dapr acknowledges a message whose stream closes during its delivery."""
    has_exclusive_topics: bool = False
    """Two streams on one topic and one sidecar interfere with each other."""
    is_in_memory: bool = False
    """It gives each subscriber a copy, and keeps nothing for an absent one."""
    supports_backpressure: bool = False
    """An unacknowledged message delays no other topic, so a full inbox needs to close no stream."""
    delivers_serially: bool = False
    """An unacknowledged message delays every later one in its partition."""
    heartbeat_method: HeartbeatMethod | None = None
    resubscribes_unsafely: bool = False
    """After an outage, Dapr renews all subscriptions concurrently on one channel, which can reset it again."""
    blocks_sidecar_shutdown: bool = False
    """A sidecar's shutdown can be stuck on its streams, and a forced exit loses no message."""


IN_MEMORY_BROKER = BrokerCapabilities(has_exclusive_topics=True, is_in_memory=True, supports_backpressure=True)
_HIDDEN_BROKER = BrokerCapabilities(needs_retry_policy=True)
_CAPABILITIES_BY_TYPE = {
    "pubsub.redis": BrokerCapabilities(
        needs_retry_policy=True, heartbeat_method=HeartbeatMethod.SUBSCRIBE, blocks_sidecar_shutdown=True
    ),
    "pubsub.in-memory": IN_MEMORY_BROKER,
    "pubsub.rabbitmq": BrokerCapabilities(
        supports_backpressure=True, heartbeat_method=HeartbeatMethod.PUBLISH, resubscribes_unsafely=True
    ),
    "pubsub.kafka": BrokerCapabilities(
        has_exclusive_topics=True, delivers_serially=True, heartbeat_method=HeartbeatMethod.PUBLISH
    ),
    "pubsub.mqtt": BrokerCapabilities(has_exclusive_topics=True),
    "pubsub.mqtt3": BrokerCapabilities(has_exclusive_topics=True),
}


class BrokerCatalog:
    """Reads the sidecar's metadata once for each component, because that reply also lists every subscription."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._capabilities_by_pubsub: dict[str, BrokerCapabilities] = {}
        self._lock = asyncio.Lock()

    async def find_broker(self, pubsub: str) -> BrokerCapabilities | None:
        """Return None if the sidecar has no such component. Raises `SidecarError` or `UnsafeError`."""
        async with self._lock:
            if pubsub not in self._capabilities_by_pubsub:
                metadata = await read_metadata(self._sidecar)
                if not (capabilities := _find_capabilities(metadata, pubsub) if metadata else _HIDDEN_BROKER):
                    return None
                self._capabilities_by_pubsub[pubsub] = capabilities
            return self._capabilities_by_pubsub[pubsub]


def get_capabilities(component_type: str) -> BrokerCapabilities:
    return _CAPABILITIES_BY_TYPE.get(component_type, BrokerCapabilities())


def _find_capabilities(metadata: Metadata, pubsub: str) -> BrokerCapabilities | None:
    component_type = next((each.type for each in metadata.components if each.name == pubsub), None)
    if component_type is None:
        return None
    if component_type in SHARED_QUEUE_BROKERS:
        raise UnsafeError(
            f"the component {pubsub!r} is {component_type}, where an app has one queue for all its topics. Hosts would "
            "receive and eventually delete the messages of other hosts' workers. Use another broker."
        )
    version = parse_version(metadata.runtime_version) or DEFAULT_VERSION
    if component_type == "pubsub.redis" and version < FIRST_TO_END_RETRIES_ON_REDIS:
        raise UnsafeError(
            f"on Redis the kit needs Dapr {FIRST_TO_END_RETRIES_ON_REDIS} or later, because {version} either loses a "
            "message whose subscription closes, or retries it for ever. Upgrade the sidecar."
        )
    return get_capabilities(component_type)
