"""Calls a worker's actor through Dapr whenever it has messages to handle or its ownership needs verifying."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.kit.actors.protocol import WorkerStatusReply, resume_worker
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import ScheduledTask
from dapr_keepalive.kit.inbox.queue import PERSIST_DELAY_SECONDS
from dapr_keepalive.kit.lifecycle.handoff import hand_off_worker
from dapr_keepalive.kit.lifecycle.state import LifecycleState
from dapr_keepalive.supervisor import SHORT_BACKOFF_SECONDS, Backoff

if TYPE_CHECKING:
    from dapr_keepalive.kit.lifecycle.controller import WorkerController

log = logging.getLogger("dapr_keepalive.kit")

CONFIRMATION_DELAY_SECONDS = 10.0
"""Each self-heal is verified once more, because a call or a write can take effect after its actor has moved."""

MAX_BATCH_WAIT_SECONDS = 0.02
MAX_ADMISSION_SECONDS = 30.0
"""This much waiting for the delivery limiter extends the persist delay.

Storing a message costs more than the broker's redelivery of it, and the writes would delay the waiting calls.
"""

MAX_BACKOFF_SECONDS = 3.0
FAILURES_BEFORE_REPORT = 5


class Dispatcher:
    """It has at most one call open."""

    def __init__(self, controller: WorkerController) -> None:
        self.release_delivery_slot: Callable[[], None] = lambda: None
        self._controller = controller
        self._backoff = Backoff(MAX_BACKOFF_SECONDS, SHORT_BACKOFF_SECONDS)
        self._last_error = ""
        self._confirm_at: float | None = None
        self.reschedule = ScheduledTask(controller.host.tasks, self._get_due_time, self._dispatch_call).reschedule

    @property
    def problem(self) -> str:
        is_failing = self._backoff.failure_count >= FAILURES_BEFORE_REPORT
        return f"the kit's calls to its own actor fail: {self._last_error}" if is_failing else ""

    def reset_backoff(self) -> None:
        self._backoff.reset()

    def schedule_confirmation(self) -> None:
        self._confirm_at = get_time() + CONFIRMATION_DELAY_SECONDS

    def _get_due_time(self) -> float | None:
        controller = self._controller
        if controller.host.is_shutting_down:
            return None
        if (state := controller.state) is LifecycleState.UNVERIFIED:
            return self._backoff.ready_at
        if state is not LifecycleState.RUNNING:
            return None
        head = controller.queue.head if controller.has_failure_capacity else None
        retry_at = controller.queue_retries.attempts.get_retry_time(head.key) if head else None
        due_times = [
            each for each in (retry_at, controller.listener.reopen_due_at, self._confirm_at) if each is not None
        ]
        return max(min(due_times), self._backoff.ready_at) if due_times else None

    async def _dispatch_call(self) -> None:
        controller = self._controller
        await controller.host.is_connected.wait()
        state, generation, started_at = controller.state, controller.generation, get_time()
        if state not in (LifecycleState.UNVERIFIED, LifecycleState.RUNNING):
            return
        try:
            reply = await self._call_actor()
        except KeepaliveError as error:
            self._back_off(str(error))
            return
        if reply.host == controller.host.name:
            self._backoff.reset()
            if self._confirm_at is not None and self._confirm_at <= started_at:
                self._confirm_at = None
                controller.host.tasks.spawn_task(controller.writer.detect_late_write())
        elif (state, generation) != (controller.state, controller.generation):  # The reply may be out of date.
            controller.invalidate_ownership()
        elif reply.running and not reply.listening and self._backoff.failure_count < FAILURES_BEFORE_REPORT:
            controller.invalidate_ownership()
            self._back_off(f"it has moved to {reply.host}, where it does not listen")
        else:
            await hand_off_worker(controller)

    async def _call_actor(self) -> WorkerStatusReply:
        controller, host = self._controller, self._controller.host
        if controller.state is LifecycleState.UNVERIFIED or not controller.queue:
            self._extend_persist_delay(0)
            async with host.verification_limiter.acquire():
                return await resume_worker(host.sidecar, controller.worker_id, host.name)
        await self._wait_for_batch()
        queued_at = get_time()
        self._extend_persist_delay(MAX_ADMISSION_SECONDS)
        async with host.delivery_limiter.acquire() as self.release_delivery_slot:
            self._extend_persist_delay(min(get_time() - queued_at, MAX_ADMISSION_SECONDS))
            controller.writer.reschedule()
            return await resume_worker(host.sidecar, controller.worker_id, host.name)

    def _extend_persist_delay(self, seconds: float) -> None:
        if self._controller.is_recorded_running and self._controller.state is not LifecycleState.CLOSED:
            self._controller.queue.persist_delay_seconds = PERSIST_DELAY_SECONDS + seconds

    async def _wait_for_batch(self) -> None:
        """Wait while messages keep arriving, because a call costs as much as several. A lone one is not delayed."""
        queue, message_count, deadline = self._controller.queue, 1, get_time() + MAX_BATCH_WAIT_SECONDS
        while len(queue) > message_count and get_time() < deadline and not queue.has_stored_messages:
            message_count = len(queue)
            await asyncio.sleep(0.001)

    def _back_off(self, error: str) -> None:
        self._last_error = error
        self._backoff.record_failure(get_time())
        if self._backoff.failure_count == FAILURES_BEFORE_REPORT:
            log.warning("%r cannot be called: %r", self._controller.worker_id, error)
