"""The state of one worker on one host."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.record import RecordStatus, WorkerRecord
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.crash_log import CrashLog
from dapr_keepalive.kit.inbox.deduplicator import Deduplicator
from dapr_keepalive.kit.inbox.digests import compute_digest
from dapr_keepalive.kit.inbox.queue import PERSIST_DELAY_SECONDS, AckCallback, MessageQueue, QueueLimits
from dapr_keepalive.kit.inbox.store import InboxStore
from dapr_keepalive.kit.inbox.writer import InboxWriter
from dapr_keepalive.kit.lifecycle.context import HostContext, WorkerLimits
from dapr_keepalive.kit.lifecycle.crash_guard import CrashGuard
from dapr_keepalive.kit.lifecycle.dispatcher import Dispatcher
from dapr_keepalive.kit.lifecycle.hooks import WorkerHooks
from dapr_keepalive.kit.lifecycle.retries import RetryState
from dapr_keepalive.kit.lifecycle.state import Lifecycle, LifecycleEvent, LifecycleState
from dapr_keepalive.kit.lifecycle.turn_lock import TurnLock
from dapr_keepalive.kit.lifecycle.unreported import UnreportedChanges
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.metrics import get_metrics
from dapr_keepalive.kit.pubsub.listener import Listener
from dapr_keepalive.kit.routing.routes import WorkerRoutes

MAX_ACK_DELAY_SECONDS = 3.0
"""Unacknowledged messages may occupy Dapr's delivery slots this long on a host that cannot take them."""

CLOSE_WAIT_SECONDS = 2.0


class DesiredState(NamedTuple):
    record: WorkerRecord
    topics: Collection[Topic] = ()


class WorkerController:
    """It is the only writer of its lifecycle.

    While it is `UNVERIFIED`, it keeps its subscriptions and calls the actor through Dapr. That call reconciles the
    worker wherever the actor now is, so this controller closes only once the worker listens on its new host.
    """

    def __init__(
        self,
        worker_id: WorkerId,
        host: HostContext,
        limits: WorkerLimits,
        on_change: Callable[[WorkerController], None],
    ) -> None:
        self.worker_id = worker_id
        self.host = host
        self.limits = limits
        self.record_status: RecordStatus | None = None
        """It is from the last reconciliation here, and None before the first."""
        self.is_paused = False
        self.topics: Collection[Topic] = ()
        self.config: Any = None
        self.last_error = ""
        self.unreported = UnreportedChanges()
        self.actor_state = host.states.get_state(worker_id)
        queue_limits = QueueLimits(limits.max_inbox_messages, limits.max_inbox_bytes)
        self.queue = MessageQueue(secrets.token_hex(4), queue_limits)
        self.writer = InboxWriter(worker_id, self.queue, InboxStore(self.actor_state), host.tasks, self._handle_fencing)
        self.deduplicator = Deduplicator(self.actor_state, host.recent_digests[worker_id.actor_type])
        self.queue_retries = RetryState()
        self.retries_by_token: defaultdict[str, RetryState] = defaultdict(RetryState)
        self.crash_guard = CrashGuard(CrashLog(self.actor_state, host.name), host.suspect_lock)
        self.listener = Listener(worker_id, self, host.subscriptions)
        self.routes = WorkerRoutes(worker_id, host.routers, queue_limits, self.reschedule_tasks)
        self.metrics = get_metrics(worker_id.actor_type)
        self.hooks: WorkerHooks | None = None
        """They are those of the last actor object whose `on_start` was called."""
        self.turn_lock = host.turn_locks.setdefault(worker_id, TurnLock())
        self.change_event = asyncio.Event()
        """It is set at each message and each lifecycle event, and cleared by whoever waits for it."""
        self.dispatcher = Dispatcher(self)
        self._lifecycle = Lifecycle()
        self._reconciled_at = get_time()
        self._on_change = on_change

    @property
    def state(self) -> LifecycleState:
        return self._lifecycle.state

    @property
    def generation(self) -> int:
        return self._lifecycle.generation

    @property
    def is_recorded_running(self) -> bool:
        return self.record_status is RecordStatus.RUNNING

    @property
    def has_failure_capacity(self) -> bool:
        return self.queue.failed_count < self.limits.max_failed_messages

    @property
    def problem(self) -> str:
        """It says why a running worker cannot receive or handle messages."""
        if not self.is_recorded_running:
            return ""
        if not self.has_failure_capacity:
            return f"it has {self.queue.failed_count} failed messages, and waits until some are retried or discarded"
        subscription_problem = self.listener.broker_problem or self.listener.problem or self.routes.problem
        retries = [self.queue_retries] if self.queue else []
        outage = max((each.outages.problem for each in (*retries, *self.retries_by_token.values())), default="")
        return self.dispatcher.problem or subscription_problem or self.writer.problem or outage

    # Calls from the actor

    async def clear_caches(self, clear_state_cache: Callable[[], Awaitable[None]]) -> int:
        """Discard what was read before the actor may have been elsewhere. Return the generation that this covers."""
        self.turn_lock.start_grace_period()  # Dapr has granted another call, so any running turn has lost its own.
        async with self.turn_lock.acquire():
            generation = self.generation
            self.actor_state.invalidate_fence()
            self.crash_guard.crash_log.invalidate()
            await clear_state_cache()
        return generation

    async def reconcile_state(
        self, sync_record: Callable[[], Awaitable[DesiredState]], cache_generation: int | None, *, is_start: bool
    ) -> None:
        """Apply the record that `sync_record` reads or writes. `cache_generation` is from `clear_caches`."""
        self._reconciled_at = get_time()
        desired = await sync_record()
        status, self.is_paused, self.topics = desired.record.status, desired.record.is_paused, desired.topics
        is_running = status is RecordStatus.RUNNING
        if is_running and self.state is LifecycleState.STOPPED and not is_start:  # Another host has started it.
            self.invalidate_ownership()
        if not is_running:
            self._apply_stop(status)
        await self.writer.load_index(force_reload=not self._lifecycle.is_verified)
        if status is RecordStatus.MISSING and self.queue and await self.host.index.is_deleted(self.worker_id):
            await self.erase_data()  # These messages arrived here while another host deleted the worker.
        if is_running and not self._is_closed():
            await self._apply_start(desired.topics, is_start=is_start)
        if self._is_closed():
            return
        self.routes.set_routes(desired.record.routes, desired.topics)
        for token in [each for each in self.retries_by_token if each not in self.routes]:
            del self.retries_by_token[token]
        if cache_generation != self.generation or self.host.stall_detector.has_stalled_since(self._reconciled_at):
            self._apply_event(LifecycleEvent.RECONCILED_STALE)
        else:
            self.dispatcher.reset_backoff()
            self._apply_event(LifecycleEvent.RECONCILED_RUNNING if is_running else LifecycleEvent.RECONCILED_STOPPED)

    async def erase_data(self) -> None:
        """Erase a stopped worker's messages, including those that are unacknowledged."""
        self.record_status, self.config, self.is_paused = RecordStatus.MISSING, None, False
        await self.writer.erase()
        await self.deduplicator.erase()
        await self.crash_guard.crash_log.erase()
        self.reschedule_tasks()

    def record_handoff(self, previous_host: str) -> None:
        """The worker's previous host has called. It is still listening, so the worker was never deaf."""
        self.unreported.discard_heal()
        self.crash_guard.crash_log.live_host = previous_host

    def record_failure_change(self) -> None:
        """Have the next Touch of any worker on this host name this one, so that the service sees the new count."""
        self.unreported.record_failure_change()
        self.reschedule_tasks()

    def clear_reported_changes(self) -> None:
        self.unreported = UnreportedChanges()
        self._on_change(self)

    # Lifecycle events

    def invalidate_ownership(self) -> None:
        self._apply_event(LifecycleEvent.INVALIDATED)

    def invalidate_after_stall(self) -> None:
        """Call this before each actor method, so that a stall costs nothing for a worker that is not called."""
        is_between_turns = self._lifecycle.is_verified and not self.turn_lock.is_locked  # A reentrant call is not.
        if is_between_turns and self.host.stall_detector.has_stalled_since(self._reconciled_at):
            self.invalidate_ownership()

    def handle_deactivation(self) -> None:
        """Dapr has deactivated the actor, or the sidecar on which it was active has disconnected."""
        self.turn_lock.start_grace_period()
        self.writer.store.invalidate()
        if self.is_recorded_running or any(self.queue.iter_unacknowledged()):
            self.invalidate_ownership()
        else:
            self.close()

    def begin_handoff(self) -> None:
        self._apply_event(LifecycleEvent.MOVED)
        self.listener.leave_subscriptions()

    def begin_shutdown(self) -> None:
        """Handle nothing more, but keep storing what arrives, so that each stream can close while it is idle."""
        self.queue.persist_delay_seconds = 0
        self.turn_lock.start_grace_period()
        self.listener.leave_subscriptions()
        self.routes.close()
        self._apply_event(LifecycleEvent.CLOSED)

    def close(self) -> None:
        self.writer.close()
        self.begin_shutdown()
        if self.hooks and self.hooks.is_started:
            self.host.tasks.spawn_task(self.hooks.run_stop_hook())

    def reschedule_tasks(self) -> None:
        """Call this after any change to the queue."""
        self.writer.reschedule()
        self.dispatcher.reschedule()
        self._on_change(self)

    # Calls from subscriptions

    @property
    def utilization(self) -> float:
        return self.queue.utilization

    @property
    def can_accept_messages(self) -> bool:
        return not self.writer.is_closed and self.record_status is not RecordStatus.MISSING and self.utilization < 1

    @property
    def can_drain(self) -> bool:
        return self.can_accept_messages and not self._has_overdue_acknowledgement()

    @property
    def bare_topics(self) -> Collection[Topic]:
        return self.writer.store.index.bare_topics

    def receive_message(self, message: Message, byte_count: int, acknowledge: AckCallback) -> None:
        if self.deduplicator.is_recent(digest := compute_digest(message)):
            self.metrics.count_outcome("duplicate")
            acknowledge()
            return
        self.queue.add(message, byte_count, acknowledge, get_time(), digest)
        self.change_event.set()
        self.listener.pause_if_full()
        if len(self.queue) == 1:
            self.reschedule_tasks()
        elif self.queue.has_stored_messages:  # Behind an unstored head, a message changes no due time.
            self.writer.reschedule()

    def has_received(self, message: Message) -> bool:
        digest = compute_digest(message)
        return self.queue.has_digest(digest) or self.deduplicator.is_recent(digest)

    def handle_stream_end(self) -> None:
        self.listener.record_stream_end()
        self.invalidate_ownership()

    async def _apply_start(self, topics: Collection[Topic], *, is_start: bool) -> None:
        if not self.is_recorded_running:
            self.record_status, self.queue.persist_delay_seconds = RecordStatus.RUNNING, PERSIST_DELAY_SECONDS
            if not is_start:
                self.unreported.record_load(get_time())
        self.listener.set_topics(topic for topic in topics if not topic.fanout)
        if is_start:  # On some brokers a topic cannot be subscribed with new metadata until its old stream has closed.
            await self.listener.wait_until_closed(CLOSE_WAIT_SECONDS)
        if not self._is_closed() and await self.listener.open_subscriptions(ignore_backoff=is_start):
            self.dispatcher.schedule_confirmation()
            if not is_start:
                self.unreported.record_heal(get_time())

    def _apply_stop(self, status: RecordStatus) -> None:
        self.record_status, self.queue.persist_delay_seconds = status, 0
        self.unreported.discard_heal()
        self.listener.set_topics(())
        if self.state is LifecycleState.RUNNING:  # No message may be handled while the reconciliation continues.
            self._apply_event(LifecycleEvent.RECONCILED_STOPPED)

    def _apply_event(self, event: LifecycleEvent) -> None:
        self._lifecycle.apply_event(event)
        self.change_event.set()
        if self.state is not LifecycleState.RUNNING:
            self.queue.return_taken()
        self.reschedule_tasks()

    def _is_closed(self) -> bool:
        return self.state is LifecycleState.CLOSED

    def _has_overdue_acknowledgement(self) -> bool:
        oldest = next(self.queue.iter_unacknowledged(), None)
        return oldest is not None and get_time() - oldest.received_at > MAX_ACK_DELAY_SECONDS

    def _handle_fencing(self) -> None:
        if self._lifecycle.is_verified:
            self.invalidate_ownership()
        if self._has_overdue_acknowledgement():
            self.listener.leave_subscriptions()
