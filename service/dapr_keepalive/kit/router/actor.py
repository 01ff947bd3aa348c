"""The router's actor. It is a worker, which runs for as long as it has any subscriber."""

from collections.abc import Collection

from dapr.actor import ActorId, ActorInterface, actormethod
from dapr.actor.runtime.context import ActorRuntimeContext

from dapr_keepalive.core.errors import UnsafeError
from dapr_keepalive.kit.actors.interfaces import JsonObject
from dapr_keepalive.kit.actors.router_protocol import SYNC_METHOD, SyncReply, SyncRequest
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.router.engine import RouterEngine
from dapr_keepalive.kit.worker import Worker


class RouterEngines:
    """Keeps an engine for each router's controller, since both outlive an actor object."""

    def __init__(self, worker_types: Collection[str]) -> None:
        self._worker_types = worker_types
        self._engines: dict[WorkerController, RouterEngine] = {}

    def get_or_create_engine(self, controller: WorkerController) -> RouterEngine:
        if controller not in self._engines:
            self._engines[controller] = RouterEngine(controller, self._worker_types)
        return self._engines[controller]

    def close_engine(self, controller: WorkerController) -> None:
        """Its session ends with its controller."""
        self._engines.pop(controller, None)


class RouterInterface(ActorInterface):
    @actormethod(name=SYNC_METHOD)  # type: ignore[untyped-decorator]
    async def keepalive_sync(self, sync: SyncRequest) -> SyncReply:
        raise NotImplementedError


class RouterActor(Worker, RouterInterface):
    """Its configuration is its topic's component, name and metadata."""

    def __init__(self, engines: RouterEngines, context: ActorRuntimeContext, actor_id: ActorId) -> None:
        super().__init__(context, actor_id)
        self._engines = engines

    async def topics(self) -> list[Topic]:
        return [Topic(*self.config)]

    async def on_message(self, message: Message) -> None:
        raise NotImplementedError("a router's turn matches its messages, and runs no handler")

    async def on_delete(self) -> None:
        await self._get_engine().erase_state()

    async def touch(self) -> JsonObject:
        async with (engine := self._get_engine()).open_state():
            counts = {"subscribers": len(engine.table.subscribers), "unmatched": engine.unmatched_count}
        return await super().touch() | counts

    async def keepalive_sync(self, sync: SyncRequest) -> SyncReply:
        async with (engine := self._get_engine()).open_state():
            refusals, start_error = await engine.apply_requests(sync), ""
            if engine.is_unused:
                await self._delete_if_stored(engine)
            elif engine.table.subscribers:
                start_error = await self._start_if_needed(engine, sync.topic)
        return engine.create_reply(sync, refusals, start_error)

    async def _keepalive_run_turn(self) -> None:
        self._keepalive.controller.dispatcher.release_delivery_slot()
        async with (engine := self._get_engine()).open_state():
            await (self._delete_if_stored(engine) if engine.is_unused else engine.route_messages())

    async def _start_if_needed(self, engine: RouterEngine, topic: Topic) -> str:
        """Return why the topic is refused, or an empty string. Its subscribers must still be able to leave."""
        config = [*topic, engine.table.metadata]
        if not self._keepalive.controller.is_recorded_running or config != self.config:
            try:
                await self.start(config)
            except UnsafeError as error:
                return str(error)
            await engine.load_state()
        return ""

    async def _delete_if_stored(self, engine: RouterEngine) -> None:
        if self.config or engine.table.is_stored:
            await self.delete()

    def _get_engine(self) -> RouterEngine:
        return self._engines.get_or_create_engine(self._keepalive.controller)
