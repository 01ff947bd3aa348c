"""Handles a worker's messages during one actor call, from its own queue or from a router."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.kit.actors.router_protocol import DeliveryReply, RoutedMessage, SubscriberState
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.digests import compute_digest
from dapr_keepalive.kit.inbox.queue import QueueEntry
from dapr_keepalive.kit.lifecycle.attempt import MessageAttempt, MessageProcessor, ProcessingResult
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.lifecycle.retries import RetryState
from dapr_keepalive.kit.lifecycle.state import LifecycleState

log = logging.getLogger("dapr_keepalive.kit")

MAX_MESSAGES, MAX_BYTES, MAX_SECONDS = 1000, 8 << 20, 0.1
"""A turn starts no further message past any of these limits, so that other calls get the actor's turn."""


class Turn:
    """Handles messages one at a time, and saves each one's state before the next."""

    def __init__(self, controller: WorkerController, processor: MessageProcessor) -> None:
        self._controller = controller
        self._processor = processor

    async def handle_queue(self) -> None:
        controller = self._controller
        controller.dispatcher.release_delivery_slot()
        async with self._acquire_turn():
            byte_count, deadline = 0, get_time() + MAX_SECONDS
            for _ in range(MAX_MESSAGES):
                if byte_count > MAX_BYTES or get_time() >= deadline or not (entry := self._get_due_entry()):
                    return
                if entry.message:
                    byte_count += entry.byte_count
                    await self._handle_entry(entry)
                else:
                    await controller.writer.read_ahead()
                    deadline = get_time() + MAX_SECONDS
                if entry.may_be_stored or entry.ack_callbacks:  # Otherwise it leaves nothing to write.
                    controller.writer.reschedule()

    async def handle_delivery(self, token: str, messages: Iterable[RoutedMessage]) -> DeliveryReply:
        """Handle the first of `messages`. The router keeps the others, and offers them again."""
        controller, finished_count, retry_at = self._controller, 0, 0.0
        async with self._acquire_turn():
            retries, deadline = controller.retries_by_token[token], get_time() + MAX_SECONDS
            for routed in messages:
                key = routed.digest or routed.message.id
                attempt = MessageAttempt(key, routed.message, routed.digest, routed.received_at, retries)
                if not (token in controller.routes and await self._handle_routed_message(attempt)):
                    retry_at = retries.attempts.get_retry_time(key)
                    break
                finished_count += 1
                if get_time() >= deadline:
                    break
        return DeliveryReply(
            controller.host.name, SubscriberState.RUNNING, finished_count, max(0, retry_at - get_time())
        )

    @asynccontextmanager
    async def _acquire_turn(self) -> AsyncIterator[None]:
        try:
            async with self._controller.turn_lock.acquire():
                yield
        except TimeoutError:
            log.warning("%r has lost its turn on this host, so its handler was cancelled", self._controller.worker_id)
        finally:
            self._processor.close()
            self._controller.reschedule_tasks()

    def _is_due(self, key: object, retries: RetryState) -> bool:
        controller = self._controller
        is_active = controller.state is LifecycleState.RUNNING and not controller.host.is_shutting_down
        can_handle = is_active and self._processor.is_cache_valid() and controller.has_failure_capacity
        return can_handle and retries.attempts.get_retry_time(key) <= get_time()

    def _get_due_entry(self) -> QueueEntry | None:
        head = self._controller.queue.head
        return head if head and self._is_due(head.key, self._controller.queue_retries) else None

    async def _handle_entry(self, entry: QueueEntry) -> None:
        assert entry.message is not None
        controller, digest = self._controller, entry.digest or compute_digest(entry.message)
        attempt = MessageAttempt(entry.key, entry.message, digest, entry.received_at, controller.queue_retries, entry)
        if await self._processor.process_message(attempt) is ProcessingResult.HANDLED:
            controller.queue.mark_handled(entry.key)

    async def _handle_routed_message(self, attempt: MessageAttempt) -> bool:
        """Return whether the message is handled, or is stored as failed."""
        if attempt.key != attempt.retries.failed_key:
            if not self._is_due(attempt.key, attempt.retries):
                return False
            if (result := await self._processor.process_message(attempt)) is not ProcessingResult.FAILED:
                return result is ProcessingResult.HANDLED
            attempt.retries.failed_key = attempt.key
        try:
            await self._controller.writer.flush()
        except KeepaliveError:
            return False
        return True
