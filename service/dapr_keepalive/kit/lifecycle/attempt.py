"""Makes one attempt at one message, and decides what its failure means."""

import asyncio
import logging
from collections.abc import Hashable
from enum import Enum, auto
from functools import partial
from typing import Any

from dapr.actor.runtime.state_manager import ActorStateManager
from msgspec import Struct
from opentelemetry import context

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.text import escape_unprintable, truncate_text
from dapr_keepalive.kit.actors.operations import Operation
from dapr_keepalive.kit.actors.sdk_client import SaveObserver
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.queue import QueueEntry
from dapr_keepalive.kit.inbox.records import MessageRecord
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.lifecycle.crash_guard import CrashLimitError, SuspectBusyError
from dapr_keepalive.kit.lifecycle.handler_timer import HandlerTimeoutError, HandlerTimer
from dapr_keepalive.kit.lifecycle.handlers import Handler, HandlerPendingError, make_async
from dapr_keepalive.kit.lifecycle.outages import FailureCause
from dapr_keepalive.kit.lifecycle.retries import RetryState
from dapr_keepalive.kit.logs import current_message_id
from dapr_keepalive.kit.messages import Message
from dapr_keepalive.kit.pubsub.cloudevents import has_expired
from dapr_keepalive.kit.pubsub.tracing import attach_message_context

log = logging.getLogger("dapr_keepalive.kit")

PENDING_RETRY_SECONDS = 0.01


class MessageAttempt(Struct, gc=False):
    key: Hashable
    """It is the same for every attempt at one message."""
    message: Message
    digest: bytes | None
    received_at: float
    retries: RetryState
    entry: QueueEntry | None = None
    """It is None for a message from a router."""


class ProcessingResult(Enum):
    HANDLED = auto()
    """This includes a duplicate and a message that has expired."""
    POSTPONED = auto()
    FAILED = auto()
    """The message is in the queue's failed messages, but is not yet stored there."""


class MessageProcessor:
    """It lasts for one turn, and its calls must not overlap."""

    def __init__(
        self,
        controller: WorkerController,
        handler: Handler,
        state_manager: ActorStateManager[Any],
        cache_generation: int | None,
    ) -> None:
        self._controller = controller
        self._handler = make_async(handler)
        self._state_manager = state_manager
        self._cache_generation = cache_generation
        self._timer = HandlerTimer(controller.limits.handler_timeout)

    def close(self) -> None:
        self._timer.close()

    def is_cache_valid(self) -> bool:
        return self._cache_generation == self._controller.generation

    async def process_message(self, attempt: MessageAttempt) -> ProcessingResult:
        message, crash_guard = attempt.message, self._controller.crash_guard
        if has_expired(message):
            self._controller.metrics.count_outcome("expired")
            await self._copy_to_dead_topic(message)
            return ProcessingResult.HANDLED
        try:
            is_restored = bool(attempt.entry and attempt.entry.is_restored)
            if crash_guard.is_possible_redelivery(message, is_restored=is_restored):
                async with crash_guard.track_message(message):
                    await self._handle_once(attempt)
            else:
                await self._handle_once(attempt)
        except (Exception, asyncio.CancelledError) as error:
            await self._state_manager.clear_cache()  # Otherwise the SDK would save the partial changes later.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return await self._handle_error(attempt, error)
        attempt.retries.attempts.record_success()
        attempt.retries.outages.record_success()
        return ProcessingResult.HANDLED

    async def _handle_once(self, attempt: MessageAttempt) -> None:
        controller, entry = self._controller, attempt.entry

        def get_inbox_operations() -> list[Operation]:
            if entry and controller.queue.is_stored(entry.key):
                return [controller.writer.store.create_handled_marker(entry.key)]
            return []

        with SaveObserver(self.is_cache_valid) as saves:
            is_new = await controller.deduplicator.handle_once(
                attempt.digest, partial(self._run_handler, attempt), self._state_manager, saves, get_inbox_operations
            )
        controller.metrics.count_outcome("handled" if is_new else "duplicate")

    async def _run_handler(self, attempt: MessageAttempt) -> None:
        metrics = self._controller.metrics
        started_at = metrics.record_handler_start(attempt.received_at)
        context_token, id_token = attach_message_context(attempt.message), current_message_id.set(attempt.message.id)
        try:
            await self._timer.run_handler(self._handler(attempt.message))
        finally:
            context.detach(context_token)
            current_message_id.reset(id_token)
            metrics.record_handler_end(started_at)
        if not self.is_cache_valid():  # A deactivation clears the SDK's cache, and with it any unsaved state.
            raise SidecarError("the actor may have moved while the handler ran")

    async def _handle_error(self, attempt: MessageAttempt, error: BaseException) -> ProcessingResult:
        controller, message, attempts = self._controller, attempt.message, attempt.retries.attempts
        if isinstance(error, HandlerPendingError):
            attempts.postpone_attempt(attempt.key, get_time(), PENDING_RETRY_SECONDS)
            return ProcessingResult.POSTPONED
        if isinstance(error, SuspectBusyError):
            attempts.postpone_attempt(attempt.key, get_time())
            return ProcessingResult.POSTPONED
        previous_error, controller.last_error = controller.last_error, _describe_error(error)
        cause = await self._find_cause(attempt, error)
        if cause is FailureCause.OUTAGE:
            level = logging.DEBUG if controller.last_error == previous_error else logging.WARNING
            log.log(
                level, "%r will retry the message %r after an outage: %r", controller.worker_id, message.id, str(error)
            )
            attempts.postpone_attempt(attempt.key, get_time())
        elif cause is FailureCause.MESSAGE:
            log.error("%r failed on the message %r", controller.worker_id, message.id, exc_info=error)
            attempt_count = attempts.add_attempt(attempt.key, get_time())
            if attempt_count >= controller.limits.max_attempts or isinstance(error, CrashLimitError):
                await self._fail_message(
                    attempt, MessageRecord(message, get_time(), _describe_error(error), attempt_count)
                )
                return ProcessingResult.FAILED
        controller.metrics.count_outcome("retried")
        return ProcessingResult.POSTPONED

    async def _find_cause(self, attempt: MessageAttempt, error: BaseException) -> FailureCause:
        outages = attempt.retries.outages
        if isinstance(error, HandlerTimeoutError):  # The handler may have been waiting for the store.
            is_store_up = await outages.check_dependency(self._controller.actor_state.check_store)
            return FailureCause.MESSAGE if is_store_up else FailureCause.OUTAGE
        if isinstance(error, CrashLimitError):
            return FailureCause.MESSAGE
        return await outages.find_cause(attempt.key, error) if self.is_cache_valid() else FailureCause.OUTAGE

    async def _fail_message(self, attempt: MessageAttempt, record: MessageRecord) -> None:
        controller = self._controller
        log.error(
            "%r keeps the message %r as failed until it is retried or discarded",
            controller.worker_id,
            record.message.id,
        )
        if attempt.entry:
            controller.queue.mark_failed(attempt.entry.key, record)
        else:
            controller.queue.add_failed(record)
        attempt.retries.attempts.record_failed_message(get_time())
        controller.metrics.count_outcome("failed")
        controller.record_failure_change()
        await self._copy_to_dead_topic(record.message)

    async def _copy_to_dead_topic(self, message: Message) -> None:
        host, worker_id = self._controller.host, self._controller.worker_id
        await host.dead_letter_slots.acquire()

        async def publish_copy() -> None:
            await host.subscriptions.publish_dead_letter(worker_id, message)

        host.tasks.spawn_task(publish_copy()).add_done_callback(lambda _: host.dead_letter_slots.release())


def _describe_error(error: BaseException) -> str:
    """The SDK's wrapper of a sidecar's error has no text in its `repr`."""
    return truncate_text(
        escape_unprintable(repr(error.__cause__ if isinstance(error.__cause__, SidecarError) else error))
    )
