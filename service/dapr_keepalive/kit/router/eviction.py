"""Chooses the messages that a router moves to the dead topic, so that its log stays within its limits."""

import math
from collections.abc import Mapping
from itertools import islice

from dapr_keepalive.kit.router import log as message_log
from dapr_keepalive.kit.router.log import LogEntry, MessageLog, SubscriberBacklog
from dapr_keepalive.kit.router.table import Subscriber

MAX_BATCH_MESSAGES = 32
HIGH_UTILIZATION = 0.9
RATE_WINDOW_SECONDS = 30.0
MAX_DRAIN_SECONDS = 600.0
"""A subscriber is too slow for the others to wait for if its backlog would take longer than this."""


class EvictionPolicy:
    """A stopped subscriber is held to its own limits. A running one loses a message only if all of these hold:

    - The log is nearly full, and subscribers that are too slow occupy a significant part of it.
    - It is one of those.
    - Another subscriber has nothing waiting, and so would be delayed if the router stopped reading.
    """

    def __init__(self, log: MessageLog, subscribers: Mapping[str, Subscriber]) -> None:
        self._log = log
        self._subscribers = subscribers
        self._measured_at = -math.inf
        self._measured_backlogs: dict[str, SubscriberBacklog] = {}
        self._slow_tokens: set[str] = set()

    def select_evictions(self, now: float) -> dict[str, list[LogEntry]]:
        """Return the oldest entries of each subscriber that must lose some."""
        if now - self._measured_at >= RATE_WINDOW_SECONDS:
            self._measure_rates(now)
        backlogs = self._log.backlogs
        counts = {token: self._count_excess(token, backlog) for token, backlog in backlogs.items()}
        if token := self._select_slow_subscriber():
            counts[token] = MAX_BATCH_MESSAGES
        return {token: list(islice(backlogs[token].entries, count)) for token, count in counts.items() if count}

    def restart_measurement(self, now: float) -> None:
        """Call this while the router itself cannot deliver, which says nothing about a subscriber's rate."""
        self._measured_at, self._measured_backlogs = now, dict(self._log.backlogs)
        for backlog in self._measured_backlogs.values():
            backlog.delivered_count = 0

    def _count_excess(self, token: str, backlog: SubscriberBacklog) -> int:
        if not (subscriber := self._subscribers[token]).is_stopped:
            return 0
        message_count, byte_count = len(backlog.entries), backlog.byte_count
        for entry in islice(backlog.entries, MAX_BATCH_MESSAGES):
            if message_count <= subscriber.spec.max_messages and byte_count <= subscriber.spec.max_bytes:
                break
            message_count, byte_count = message_count - 1, byte_count - len(entry.payload)
        return len(backlog.entries) - message_count

    def _select_slow_subscriber(self) -> str | None:
        backlogs, max_bytes = self._log.backlogs, message_log.MAX_LOG_BYTES
        if self._log.byte_count < HIGH_UTILIZATION * max_bytes or len(backlogs) == len(self._subscribers):
            return None
        slow_tokens = (token for token in backlogs if token in self._slow_tokens or self._subscribers[token].is_stopped)
        byte_counts = {token: backlogs[token].byte_count for token in slow_tokens}
        is_significant = sum(byte_counts.values()) >= (1 - HIGH_UTILIZATION) * max_bytes
        return max(byte_counts, key=byte_counts.__getitem__) if is_significant else None

    def _measure_rates(self, now: float) -> None:
        window_count = MAX_DRAIN_SECONDS / (now - self._measured_at)
        self._slow_tokens = {
            token
            for token, backlog in self._measured_backlogs.items()
            if len(backlog.entries) > backlog.delivered_count * window_count
        }
        self.restart_measurement(now)
