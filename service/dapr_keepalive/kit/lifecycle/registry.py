"""A host's controllers."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice

from dapr_keepalive.core.model import BEHIND_SECONDS, MAX_ATTENTION_IDS, WorkerId
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.locks import KeyedLocks
from dapr_keepalive.kit.lifecycle.context import HostContext, WorkerLimits
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.lifecycle.state import LifecycleState
from dapr_keepalive.kit.messages import Topic

MAX_ATTENTION_SCAN = 200
RECONNECT_TIMEOUT_SECONDS = 0.2
CLOSE_TIMEOUT_SECONDS = 2.0


class ControllerRegistry:
    """Holds at most one controller for each worker, and none that is closed."""

    def __init__(self, host: HostContext, on_worker_lost: Callable[[], None]) -> None:
        self.host = host
        self.controllers: dict[WorkerId, WorkerController] = {}
        self.reconcile_locks = KeyedLocks()
        self.on_controller_closed: Callable[[WorkerController], None] = lambda _: None
        self._on_worker_lost = on_worker_lost
        self._busy_by_type: defaultdict[str, OrderedDict[str, WorkerController]] = defaultdict(OrderedDict)
        """Only these controllers can need attention, so on an idle host a Touch scans none."""
        host.tasks.spawn_task(self._track_connection())
        host.tasks.spawn_task(host.stall_detector.ping_periodically())
        host.tasks.spawn_task(host.index.repair_periodically(self._get_running_workers))

    def get_or_create_controller(self, worker_id: WorkerId, get_limits: Callable[[], WorkerLimits]) -> WorkerController:
        if not (controller := self.controllers.get(worker_id)):
            controller = WorkerController(worker_id, self.host, get_limits(), self._update_indexes)
            self.controllers[worker_id] = controller
        return controller

    def handle_deactivation(self, worker_id: WorkerId) -> None:
        if controller := self.controllers.get(worker_id):
            controller.handle_deactivation()
            if controller.is_recorded_running:
                self._on_worker_lost()

    def list_ids_needing_attention(self, worker_id: WorkerId) -> list[str]:
        """Return other workers of the same type that are behind, deaf or newly failing. Each call resumes the scan."""
        busy_controllers, actor_ids = self._busy_by_type[worker_id.actor_type], []
        for actor_id, controller in list(islice(busy_controllers.items(), MAX_ATTENTION_SCAN)):
            busy_controllers.move_to_end(actor_id)
            if actor_id != worker_id.id and _needs_attention(controller):
                actor_ids.append(actor_id)
                if len(actor_ids) == MAX_ATTENTION_IDS:
                    break
        behind_ids = [each for each in self.host.routers.list_behind_ids(worker_id.actor_type) if each != worker_id.id]
        return list(dict.fromkeys([*actor_ids, *behind_ids]))[:MAX_ATTENTION_IDS]

    def stop_handling(self) -> None:
        """Start no more handlers, and limit those that run. The server waits for their calls before it exits."""
        self.host.is_shutting_down = True
        for controller in self.controllers.values():
            controller.turn_lock.start_grace_period()
            self.host.tasks.spawn_task(controller.crash_guard.record_clean_end())

    async def close(self) -> None:
        """Close each subscription and store what is unacknowledged, for at most `CLOSE_TIMEOUT_SECONDS`."""
        self.host.is_shutting_down = True
        controllers = list(self.controllers.values())
        for controller in controllers:
            controller.begin_shutdown()
        close_tasks = [task for controller in controllers for task in controller.listener.close_tasks]
        flushes = [each.writer.flush() for each in controllers if each.queue.write_due_at is not None]
        stop_hooks = [each.hooks.run_stop_hook() for each in controllers if each.hooks]
        with suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*close_tasks, *flushes, *stop_hooks, return_exceptions=True), CLOSE_TIMEOUT_SECONDS
            )
        self.host.streams.cancel_streams()
        await self.host.tasks.cancel_all()

    def _get_running_workers(self) -> dict[WorkerId, Collection[Topic]]:
        running = (each for each in self.controllers.values() if each.state is LifecycleState.RUNNING)
        return {controller.worker_id: controller.topics for controller in running}

    async def _track_connection(self) -> None:
        host = self.host
        while True:
            await host.streams.wait_until_connected()
            host.states.client.mark_connected()
            host.is_connected.set()
            await host.streams.wait_until_disconnected()
            host.is_connected.clear()
            host.subscriptions.invalidate_policies()
            try:  # A proxy in front of the sidecar may end one connection and accept the next.
                await asyncio.wait_for(host.streams.wait_until_connected(), RECONNECT_TIMEOUT_SECONDS)
            except TimeoutError:
                host.states.client.mark_disconnected()
                host.streams.cancel_streams()  # A sidecar that restarts in place waits for them for ever.
                for controller in list(self.controllers.values()):
                    controller.handle_deactivation()
            else:  # It may also be a new sidecar. A router's subscriber has no stream whose end would show that.
                for controller in [each for each in self.controllers.values() if each.routes]:
                    controller.invalidate_ownership()

    def _update_indexes(self, controller: WorkerController) -> None:
        worker_id = controller.worker_id
        if self.controllers.get(worker_id) is not controller:
            return
        is_closed = controller.state is LifecycleState.CLOSED
        if is_closed:
            del self.controllers[worker_id]
            self.on_controller_closed(controller)
        has_work = controller.is_recorded_running and (controller.queue or controller.problem)
        if not is_closed and (has_work or controller.unreported.has_new_failures):
            self._busy_by_type[worker_id.actor_type][worker_id.id] = controller
        else:
            self._busy_by_type[worker_id.actor_type].pop(worker_id.id, None)


def _needs_attention(controller: WorkerController) -> bool:
    is_behind = controller.queue.get_waiting_seconds(get_time()) > BEHIND_SECONDS
    return is_behind or controller.unreported.has_new_failures or bool(controller.problem)
