"""Delivers one subscriber's backlog."""

import asyncio
import logging
import math
from typing import TYPE_CHECKING

import msgspec

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.actors.protocol import call_actor
from dapr_keepalive.kit.actors.router_protocol import DELIVER_METHOD, DeliveryReply, DeliveryRequest, SubscriberState
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import ScheduledTask
from dapr_keepalive.kit.inbox.queue import take_entries
from dapr_keepalive.kit.router.admission import SLOW_CALL_SECONDS
from dapr_keepalive.kit.router.log import LogEntry
from dapr_keepalive.kit.router.table import Subscriber
from dapr_keepalive.supervisor import SHORT_BACKOFF_SECONDS, Backoff

if TYPE_CHECKING:
    from dapr_keepalive.kit.router.session import RouterSession

log = logging.getLogger("dapr_keepalive.kit")

MAX_BATCH_MESSAGES, MAX_BATCH_BYTES = 1000, 1 << 20
FIRST_BATCH_MESSAGES = 128
MAX_BACKOFF_SECONDS = 5.0
FAILURES_BEFORE_WARNING = 7

MOVED_CALL_TIMEOUT_SECONDS = 5.0
"""A call to a frozen host never ends, so it is cancelled this long after its subscriber has appeared on another."""


class Sender:
    """It has at most one call open, and lasts until the backlog is empty."""

    def __init__(self, subscriber: Subscriber, session: RouterSession) -> None:
        self._subscriber = subscriber
        self._session = session
        self._batch_size = FIRST_BATCH_MESSAGES
        self._backoff = Backoff(MAX_BACKOFF_SECONDS, SHORT_BACKOFF_SECONDS)
        self._retry_at = -math.inf
        self._is_slow = False
        self._timeout: asyncio.Timeout | None = None
        self.reschedule = ScheduledTask(session.host.tasks, self._get_due_time, self._deliver_batch).reschedule

    def handle_subscribe(self, *, has_moved: bool) -> None:
        """The subscriber has called, so it can be reached again."""
        self._backoff.reset()
        if has_moved and self._timeout and self._timeout.when() is None:
            self._timeout.reschedule(asyncio.get_running_loop().time() + MOVED_CALL_TIMEOUT_SECONDS)
        self.reschedule()

    def _get_due_time(self) -> float | None:
        session, subscriber = self._session, self._subscriber
        if subscriber.token not in session.log.backlogs:
            session.remove_sender(subscriber.token, self)
            return None
        return None if session.is_closed or subscriber.is_stopped else max(self._retry_at, self._backoff.ready_at)

    async def _deliver_batch(self) -> None:
        session, subscriber = self._session, self._subscriber
        async with session.admission.acquire(is_slow=self._is_slow):
            if not session.can_deliver or not (backlog := session.log.backlogs.get(subscriber.token)):
                return
            entries = list(take_entries(backlog.entries, self._batch_size, MAX_BATCH_BYTES))
            started_at, subscribe_count = get_time(), subscriber.subscribe_count
            reply = await self._call_subscriber(entries)
        self._is_slow = not reply or get_time() - started_at > SLOW_CALL_SECONDS
        if not reply:
            return
        subscriber.host = reply.host
        if reply.state is SubscriberState.UNSUBSCRIBED:
            session.handle_unsubscribed(subscriber.token)
        elif reply.state is SubscriberState.STOPPED:
            subscriber.is_stopped = subscribe_count == subscriber.subscribe_count
        else:
            self._record_progress(entries, reply)

    async def _call_subscriber(self, entries: list[LogEntry]) -> DeliveryReply | None:
        worker_id = self._subscriber.spec.worker_id
        body = msgspec.msgpack.encode(DeliveryRequest(self._subscriber.token, [entry.payload for entry in entries]))
        try:
            async with asyncio.timeout(None) as self._timeout:
                return await call_actor(self._session.host.sidecar, worker_id, DELIVER_METHOD, body, DeliveryReply)
        except (SidecarError, TimeoutError) as error:
            self._backoff.record_failure(get_time())
            self._batch_size = max(1, len(entries) // 2)  # The sidecar's body limit may be lower than a batch.
            if self._backoff.failure_count == FAILURES_BEFORE_WARNING:
                log.warning("a router cannot call %r, and keeps its messages: %r", worker_id, str(error))
            return None
        finally:
            self._timeout = None

    def _record_progress(self, entries: list[LogEntry], reply: DeliveryReply) -> None:
        if finished_count := reply.finished_count:
            self._session.advance_cursor(self._subscriber.token, entries[finished_count - 1].sequence)
        if finished_count or reply.retry_seconds:
            self._backoff.reset()
        else:
            self._backoff.record_failure(get_time())
        self._retry_at = get_time() + reply.retry_seconds
        is_complete = finished_count == len(entries)
        self._batch_size = min(MAX_BATCH_MESSAGES, 4 * self._batch_size if is_complete else 2 * finished_count + 1)
