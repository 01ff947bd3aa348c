"""The kit's calls to its own actors. They go through Dapr, which knows each actor's host and grants its turn."""

from collections.abc import Callable
from typing import Any

import msgspec
from dapr.serializers import DefaultJSONSerializer
from msgspec import Struct

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.record import StoredConfig
from dapr_keepalive.kit.actors.router_protocol import DeliveryRequest, SyncRequest
from dapr_keepalive.kit.messages import Message
from dapr_keepalive.sidecar.client import Sidecar, build_actor_path
from dapr_keepalive.sidecar.index import IndexCursor, IndexEntries, ReaderQuery

RESUME_METHOD = "KeepaliveResume"
HANDOFF_METHOD = "KeepaliveHandoff"


class ResumeRequest(Struct, frozen=True):
    host: str = ""


class HandoffRequest(Struct, frozen=True):
    messages: list[Message]


class PageRequest(Struct, frozen=True, forbid_unknown_fields=True):
    offset: int = 0


class KeySelection(Struct, frozen=True, forbid_unknown_fields=True):
    keys: list[str] | msgspec.UnsetType = msgspec.UNSET
    """If it is unset, every key is selected."""


class InspectRequest(Struct, frozen=True, forbid_unknown_fields=True):
    config: bool = False


class WorkerStatusReply(Struct):
    host: str
    running: bool
    listening: bool


_MSGPACK_REQUESTS = (HandoffRequest, DeliveryRequest)
_JSON_REQUESTS = (
    *(ResumeRequest, PageRequest, KeySelection, InspectRequest, SyncRequest),
    *(IndexEntries, IndexCursor, ReaderQuery),
)


class ArgumentSerializer(DefaultJSONSerializer):
    """Decodes the arguments of the kit's methods exactly. The SDK would convert a string that resembles a date."""

    def serialize(self, obj: object, custom_hook: Callable[[object], bytes] | None = None) -> bytes:
        return msgspec.json.encode(obj) if isinstance(obj, Struct) else super().serialize(obj, custom_hook)

    def deserialize(
        self, data: bytes, data_type: type | None = object, custom_hook: Callable[[bytes], object] | None = None
    ) -> Any:
        if data_type in _MSGPACK_REQUESTS:
            return msgspec.msgpack.decode(data, type=data_type)
        if data_type is StoredConfig:
            return (config := StoredConfig.parse(data)) and config.decode_value()
        if data_type in _JSON_REQUESTS:
            return msgspec.json.decode(data or b"{}", type=data_type)
        return super().deserialize(data, data_type, custom_hook)


async def resume_worker(sidecar: Sidecar, worker_id: WorkerId, host_name: str) -> WorkerStatusReply:
    """Reconcile the worker on its current host. If that host is `host_name`, also handle its waiting messages."""
    body = msgspec.json.encode(ResumeRequest(host_name))
    return await call_actor(sidecar, worker_id, RESUME_METHOD, body, WorkerStatusReply)


async def hand_off_messages(sidecar: Sidecar, worker_id: WorkerId, messages: list[Message]) -> bool:
    """Return whether the worker's current host has stored all of `messages`."""
    try:
        body = msgspec.msgpack.encode(HandoffRequest(messages))
        return await call_actor(sidecar, worker_id, HANDOFF_METHOD, body, bool)
    except SidecarError, OverflowError:
        return False


async def call_actor[T](sidecar: Sidecar, worker_id: WorkerId, method: str, body: bytes, reply_type: type[T]) -> T:
    """The call has no timeout, because cancelling it would free the actor's turn while the method still runs."""
    path = build_actor_path(worker_id.actor_type, worker_id.id, "method", method)
    reply = await sidecar.call_api("POST", path, body, timeout=None, content_type="application/octet-stream")
    try:
        return msgspec.json.decode(reply, type=reply_type)
    except ValueError as error:
        raise SidecarError(f"the reply to {method} is not in the kit's format: {error}") from error
