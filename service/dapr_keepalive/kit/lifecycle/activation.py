"""Connects one actor object to its worker's controller, which can outlive it."""

from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any

from dapr.actor.runtime.reentrancy_context import reentrancy_ctx
from dapr.actor.runtime.state_manager import ActorStateManager
from msgspec.structs import replace

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.record import RecordStatus, RecordStore, StoredConfig, WorkerRecord
from dapr_keepalive.kit.actors.router_protocol import DeliveryReply, RoutedMessage, SubscriberState
from dapr_keepalive.kit.inbox.failed import FailedMessages
from dapr_keepalive.kit.lifecycle.attempt import MessageProcessor
from dapr_keepalive.kit.lifecycle.context import WorkerLimits
from dapr_keepalive.kit.lifecycle.controller import CLOSE_WAIT_SECONDS, DesiredState, WorkerController
from dapr_keepalive.kit.lifecycle.handlers import Handler
from dapr_keepalive.kit.lifecycle.hooks import WorkerHooks
from dapr_keepalive.kit.lifecycle.registry import ControllerRegistry
from dapr_keepalive.kit.lifecycle.state import LifecycleState
from dapr_keepalive.kit.lifecycle.status import describe_status
from dapr_keepalive.kit.lifecycle.turn import Turn
from dapr_keepalive.kit.lifecycle.validation import validate_topics
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.routing.plan import check_topics, plan_routes
from dapr_keepalive.kit.routing.routes import CHANGE_TIMEOUT_SECONDS
from dapr_keepalive.sidecar.index import StoppedWorker

_SELF_RECONCILING_METHODS = ("Start", "Stop", "Delete")
"""They write the record, and must work even if `topics()` raises on the stored configuration."""

pause_requested = ContextVar("pause_requested", default=False)
"""A pause calls the worker's own `stop`, which a subclass may override and which has no parameter for the mark."""


class Activation:
    """The SDK's state cache is valid only while the controller's generation equals `_cache_generation`."""

    def __init__(
        self,
        worker_id: WorkerId,
        registry: ControllerRegistry,
        state_manager: ActorStateManager[Any],
        get_topics: Callable[[], Awaitable[Iterable[Topic]]],
        get_limits: Callable[[], WorkerLimits],
        hooks: WorkerHooks,
    ) -> None:
        self.hooks = hooks
        self.worker_id = worker_id
        self.host = registry.host
        self._registry = registry
        self._state_manager = state_manager
        self._get_topics = get_topics
        self._get_limits = get_limits
        self._records = RecordStore(state_manager, self.host.states.get_state(worker_id))
        self._cache_generation: int | None = None
        self._is_deactivated = False

    @property
    def controller(self) -> WorkerController:
        return self._registry.get_or_create_controller(self.worker_id, self._get_limits)

    @property
    def failed_messages(self) -> FailedMessages:
        controller = self.controller
        return FailedMessages(controller.queue, controller.writer, controller.record_failure_change)

    async def prepare_call(self, method_name: str) -> None:
        """Run the self-heal. It follows each activation, and any sign that the actor may have been elsewhere."""
        if self._cache_generation == self.controller.generation:
            await self.wait_for_handler()
        self.controller.invalidate_after_stall()
        if self._cache_generation != (controller := self.controller).generation:
            self._cache_generation = await controller.clear_caches(self._state_manager.clear_cache)
        is_healthy = controller.state is LifecycleState.RUNNING and not controller.listener.problem
        if method_name not in _SELF_RECONCILING_METHODS:
            if not is_healthy:
                await self._reconcile_controller(self._read_desired_state)
            await self._run_due_hook()

    async def wait_for_handler(self) -> None:
        """Call this before the SDK's cache is saved or cleared, because it may hold a handler's partial changes.

        A method whose caller has hung up runs on beside the next call. A reentrant call has a cache of its own.
        """
        if reentrancy_ctx.get() is None and (controller := self._registry.controllers.get(self.worker_id)):
            await controller.turn_lock.wait_until_released()

    def handle_deactivation(self) -> None:
        """It takes no lock, because in a rebalance Dapr blocks state calls until the deactivation has returned."""
        self._is_deactivated, self._cache_generation = True, None
        self._registry.handle_deactivation(self.worker_id)

    def create_turn(self, handler: Handler) -> Turn:
        controller = self.controller
        return Turn(controller, MessageProcessor(controller, handler, self._state_manager, self._cache_generation))

    async def deliver_messages(self, token: str, messages: Iterable[RoutedMessage], handler: Handler) -> DeliveryReply:
        """A worker whose record is lost counts as stopped, so that its router keeps its messages."""
        controller = self.controller
        if controller.state not in (LifecycleState.RUNNING, LifecycleState.STOPPED):
            state = SubscriberState.RUNNING
        elif controller.record_status is RecordStatus.MISSING:
            is_deleted = await self.host.index.is_deleted(self.worker_id)
            state = SubscriberState.UNSUBSCRIBED if is_deleted else SubscriberState.STOPPED
        elif token not in controller.routes:
            state = SubscriberState.UNSUBSCRIBED
        elif controller.state is LifecycleState.STOPPED:
            state = SubscriberState.STOPPED
        else:
            return await self.create_turn(handler).handle_delivery(token, messages)
        return DeliveryReply(self.host.name, state)

    async def start_worker(self, new_config: StoredConfig | None) -> None:
        async def save_running_record() -> DesiredState:
            controller, record = self.controller, await self._remove_routes(await self._read_record())
            config = new_config or await self._records.read_config(record)
            previous_value, controller.config = controller.config, config and config.decode_value()
            try:
                topics = list(await self._get_topics())
                routes = plan_routes(record.routes, topics, is_start=True)
                await validate_topics(controller, topics, record.routes, routes)
                if record.status is RecordStatus.MISSING:  # An index entry with no record must always mean data loss.
                    await self._save_record(WorkerRecord(RecordStatus.STOPPED))
                await self.host.index.mark_running(self.worker_id, topics)
                record = WorkerRecord(RecordStatus.RUNNING, bool(config), routes=routes)
                await self._save_record(record, config)
            except BaseException:
                controller.config = previous_value
                raise
            return DesiredState(await self._remove_routes(record), topics)

        await self._reconcile_controller(save_running_record, is_start=True)
        await self.controller.routes.refresh_statuses(CHANGE_TIMEOUT_SECONDS)
        await self.hooks.run_stop_hook()
        await self._run_due_hook()

    async def stop_worker(self) -> None:
        """It saves nothing for a worker that has neither a record nor an index entry."""

        async def save_stopped_record() -> DesiredState:
            record = await self._read_record()
            is_known = record.status is not RecordStatus.MISSING or self.controller.is_recorded_running
            if is_known or await self.host.index.is_listed(self.worker_id):
                record = replace(record, status=RecordStatus.STOPPED, is_paused=pause_requested.get())
                await self._save_record(record)
            return DesiredState(record)

        await self._reconcile_controller(save_stopped_record)
        await self.hooks.run_stop_hook()
        await self.controller.listener.wait_until_closed(CLOSE_WAIT_SECONDS)
        await self.sync_message_counts()

    async def erase_worker(self) -> None:
        async with self._registry.reconcile_locks.get_lock(self.worker_id):
            if (record := await self._read_record()).routes:
                record = replace(record, routes=plan_routes(record.routes, (), is_start=False))
                await self._save_record(record)
                self.controller.routes.close()
                if routes := (await self._remove_routes(record)).routes:
                    raise SidecarError(f"the router of {routes[0].name!r} has not answered, so call Delete again")
            await self.host.index.add_tombstone(self.worker_id)
            await self.controller.erase_data()
            await self._records.erase()

    async def sync_message_counts(self) -> None:
        """Ask the routers for their counts. The index has those of a stopped worker, because it gets no Touch."""
        controller = self.controller
        await controller.routes.refresh_statuses()
        if controller.record_status is RecordStatus.STOPPED:
            status = describe_status(controller)
            stopped = StoppedWorker(self.worker_id.id, controller.is_paused, status["waiting"], status["failed"])
            await self.host.index.mark_stopped(self.worker_id, stopped)

    def mark_if_missing(self, reply: dict[str, Any]) -> dict[str, Any]:
        return reply | {"missing": True} if self.controller.record_status is RecordStatus.MISSING else reply

    async def report_status(self) -> dict[str, Any]:
        """Return the reply to a Touch."""
        controller = self.controller
        await self.sync_message_counts()
        controller.unreported.record_router_heal(controller.routes.router_healed_at)
        status = describe_status(controller)
        controller.clear_reported_changes()
        if controller.record_status is None:
            raise SidecarError("the actor was deactivated during this call")
        if controller.record_status is RecordStatus.STOPPED:
            status["recorded"] = True
        elif controller.record_status is RecordStatus.MISSING:
            status["recorded"] = await self.host.index.is_deleted(self.worker_id)
            if status["recorded"]:  # Otherwise its index entry is the last evidence that it was running.
                await self.host.index.mark_stopped(self.worker_id, None)
        return status | {"attention": self._registry.list_ids_needing_attention(self.worker_id)}

    async def _run_due_hook(self) -> None:
        controller = self.controller
        if controller.state is LifecycleState.STOPPED:
            await self.hooks.run_stop_hook()
        elif controller.state is LifecycleState.RUNNING and not self._is_deactivated:
            controller.hooks = self.hooks
            if not self.hooks.is_started:
                await self.wait_for_handler()
                await self.hooks.run_start_hook()
                await self._state_manager.save_state()  # A handler that fails next would discard the hook's changes.

    async def _reconcile_controller(
        self, sync_record: Callable[[], Awaitable[DesiredState]], *, is_start: bool = False
    ) -> None:
        async with self._registry.reconcile_locks.get_lock(self.worker_id):
            controller = None
            while not controller or controller.state is LifecycleState.CLOSED:
                controller = self.controller
                generation = None if self._is_deactivated else self._cache_generation
                await controller.reconcile_state(sync_record, generation, is_start=is_start)

    async def _read_desired_state(self) -> DesiredState:
        record = await self._read_record()
        config = await self._records.read_config(record)
        self.controller.config = config and config.decode_value()
        if record.status is not RecordStatus.RUNNING:
            return DesiredState(record)
        check_topics(topics := list(await self._get_topics()))
        if (routes := plan_routes(record.routes, topics, is_start=False)) != record.routes:
            await self.host.index.mark_running(self.worker_id, topics)
            await self._save_record(record := replace(record, routes=routes))
        return DesiredState(await self._remove_routes(record), topics)

    async def _remove_routes(self, record: WorkerRecord) -> WorkerRecord:
        """Unsubscribe from the routes that the saved `record` marks as removed, and return the resulting record."""
        if (routes := await self.controller.routes.unsubscribe_removed(record.routes)) != record.routes:
            await self._save_record(record := replace(record, routes=routes))
        return record

    async def _read_record(self) -> WorkerRecord:
        controller = self.controller
        record = await self._records.read_record(is_expected=controller.is_recorded_running)
        if controller.record_status is None and record.status is RecordStatus.RUNNING:
            controller.crash_guard.record_takeover()
        return record

    async def _save_record(self, record: WorkerRecord, config: StoredConfig | None = None) -> None:
        await self.wait_for_handler()
        try:
            await self._records.save_record(record, config)
        except BaseException:
            self.controller.invalidate_ownership()  # The store may have applied the write.
            raise
