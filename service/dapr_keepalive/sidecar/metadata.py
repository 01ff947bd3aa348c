"""Reads and parses the reply of a sidecar's metadata API."""

import msgspec

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.sidecar.client import Sidecar

_TIMEOUT_SECONDS = 3.0


class _ActorRuntime(msgspec.Struct, rename="camel"):
    placement: str = ""
    host_ready: bool = False


class _App(msgspec.Struct):
    port: int | None = None


class _ComponentMetadata(msgspec.Struct):
    name: str = ""
    type: str = ""
    capabilities: list[str] = []


class _SubscriptionMetadata(msgspec.Struct):
    pubsubname: str = ""
    topic: str = ""
    type: str = ""


class Metadata(msgspec.Struct, rename="camel"):
    id: str = ""
    runtime_version: str = ""
    actor_runtime: _ActorRuntime = msgspec.field(default_factory=_ActorRuntime)
    app_connection_properties: _App = msgspec.field(default_factory=_App)
    components: list[_ComponentMetadata] = []
    subscriptions: list[_SubscriptionMetadata] = []

    @property
    def is_connected(self) -> bool:
        return self.actor_runtime.placement == "placement: connected"


async def read_metadata(sidecar: Sidecar) -> Metadata | None:
    """Return the sidecar's metadata, or None if an API allow-list hides it. Raise `SidecarError` on failure."""
    reply = await sidecar.send_request("GET", "metadata", timeout=_TIMEOUT_SECONDS)
    if reply.status in (403, 404, 501):
        return None
    if reply.status != 200:
        raise sidecar.parse_error(reply)
    try:
        return msgspec.json.decode(reply.body, type=Metadata)
    except (ValueError, RecursionError) as error:
        raise SidecarError(f"{sidecar.endpoint.http} does not answer like a Dapr sidecar: {error}") from error
