"""A worker's actor methods, declared as the SDK requires."""

from typing import Any

from dapr.actor import ActorInterface, actormethod

from dapr_keepalive.kit.actors.protocol import (
    HANDOFF_METHOD,
    RESUME_METHOD,
    HandoffRequest,
    InspectRequest,
    KeySelection,
    PageRequest,
    ResumeRequest,
)
from dapr_keepalive.kit.actors.record import StoredConfig
from dapr_keepalive.kit.actors.router_protocol import DELIVER_METHOD, DeliveryReply, DeliveryRequest

JsonObject = dict[str, Any]


class WorkerInterface(ActorInterface):
    """Callers that use the SDK's `ActorProxy` can pass this interface."""

    @actormethod(name="Start")  # type: ignore[untyped-decorator]
    async def start(self, config: StoredConfig) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="Stop")  # type: ignore[untyped-decorator]
    async def stop(self) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="Delete")  # type: ignore[untyped-decorator]
    async def delete(self) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="Touch")  # type: ignore[untyped-decorator]
    async def touch(self) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="KeepaliveInspect")  # type: ignore[untyped-decorator]
    async def keepalive_inspect(self, request: InspectRequest) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="KeepalivePause")  # type: ignore[untyped-decorator]
    async def keepalive_pause(self) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="KeepaliveUnpause")  # type: ignore[untyped-decorator]
    async def keepalive_unpause(self) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="KeepaliveFailed")  # type: ignore[untyped-decorator]
    async def keepalive_failed(self, page: PageRequest) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="KeepaliveRetry")  # type: ignore[untyped-decorator]
    async def keepalive_retry(self, selection: KeySelection) -> JsonObject:
        raise NotImplementedError

    @actormethod(name="KeepaliveDiscard")  # type: ignore[untyped-decorator]
    async def keepalive_discard(self, selection: KeySelection) -> JsonObject:
        raise NotImplementedError

    @actormethod(name=RESUME_METHOD)  # type: ignore[untyped-decorator]
    async def keepalive_resume(self, request: ResumeRequest) -> JsonObject:
        raise NotImplementedError

    @actormethod(name=HANDOFF_METHOD)  # type: ignore[untyped-decorator]
    async def keepalive_handoff(self, request: HandoffRequest) -> bool:
        raise NotImplementedError

    @actormethod(name=DELIVER_METHOD)  # type: ignore[untyped-decorator]
    async def keepalive_deliver(self, request: DeliveryRequest) -> DeliveryReply:
        raise NotImplementedError
