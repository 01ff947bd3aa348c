"""Moves the messages that the eviction policy selects to their subscribers' dead topics."""

import asyncio
import logging
import math
from itertools import takewhile
from typing import TYPE_CHECKING

from dapr_keepalive.kit.actors.router_protocol import decode_routed_message
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import ScheduledTask
from dapr_keepalive.kit.router.eviction import EvictionPolicy
from dapr_keepalive.kit.router.log import LogEntry
from dapr_keepalive.kit.router.table import Subscriber
from dapr_keepalive.supervisor import SHORT_BACKOFF_SECONDS, Backoff

if TYPE_CHECKING:
    from dapr_keepalive.kit.router.session import RouterSession

log = logging.getLogger("dapr_keepalive.kit")

CHECK_INTERVAL_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 5.0


class Evictor:
    """A message is dropped only after the broker has confirmed its copy."""

    def __init__(self, session: RouterSession) -> None:
        self._session = session
        self._policy = EvictionPolicy(session.log, session.subscribers)
        self._due_at = -math.inf
        self._backoff = Backoff(MAX_BACKOFF_SECONDS, SHORT_BACKOFF_SECONDS)
        self._failure_times: dict[str, float] = {}
        """A subscriber whose copy was refused is tried last, so that it blocks no other."""
        self.reschedule = ScheduledTask(session.host.tasks, self._get_due_time, self._evict_messages).reschedule

    def _get_due_time(self) -> float | None:
        return self._due_at if self._session.log.backlogs and not self._session.is_closed else None

    async def _evict_messages(self) -> None:
        session = self._session
        self._due_at = get_time() + CHECK_INTERVAL_SECONDS
        if not session.can_deliver:
            self._policy.restart_measurement(get_time())
            return
        evictions = self._policy.select_evictions(get_time())
        self._failure_times = {token: self._failure_times.get(token, -math.inf) for token in evictions}
        for token in sorted(evictions, key=self._failure_times.__getitem__):
            if session.can_deliver and (subscriber := session.subscribers.get(token)):
                if not await self._evict_entries(subscriber, evictions[token]):
                    self._failure_times[token] = get_time()
                    self._due_at = get_time() + self._backoff.record_failure(get_time())
                    return
                self._backoff.reset()
                self._due_at = -math.inf

    async def _evict_entries(self, subscriber: Subscriber, entries: list[LogEntry]) -> bool:
        """Return whether the broker has accepted every copy. The first is sent alone, so an outage costs one call."""
        session, worker_id = self._session, subscriber.spec.worker_id
        entries = [entry for entry in entries if entry.payload]  # The others were delivered after their selection.
        messages = [decode_routed_message(entry.payload).message for entry in entries]
        publish_copy, results = session.host.subscriptions.publish_dead_letter, list[bool]()
        for batch in (messages[:1], messages[1:]):
            if all(results):
                results += await asyncio.gather(*(publish_copy(worker_id, message) for message in batch))
        if confirmed_count := len(list(takewhile(bool, results))):
            if not subscriber.dropped_count:
                log.warning("%r is past its router's limits, so its oldest messages go to the dead topic", worker_id)
            session.drop_messages(subscriber, entries[confirmed_count - 1].sequence)
        return all(results)
