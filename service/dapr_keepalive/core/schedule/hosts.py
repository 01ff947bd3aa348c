"""Infers from Touches which of one type's hosts are stalled, and which are gone."""

import math
from dataclasses import dataclass

from dapr_keepalive.core.model import State
from dapr_keepalive.core.schedule.table import WorkerTable

DEPARTURE_WINDOW_SECONDS = 15.0
"""A hanging Touch that started at most this long before a host left placement is attributed to that host."""


@dataclass(slots=True)
class _HostTimes:
    answered_at: float = -math.inf
    timeout_started_at: float = -math.inf
    """The start time of the latest Touch that timed out on this host."""
    lost_worker_at: float = -math.inf


class HostTracker:
    """Tracks each host in the table. A host that has answered since a Touch started is alive, even if that hangs."""

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        self._hosts: dict[str | None, _HostTimes] = {}
        self._departure_at = -math.inf

    def record_answer(self, host: str | None, last_host: str | None, now: float) -> None:
        if host:
            self._get_or_create_times(host).answered_at = now
        if last_host and last_host != host:
            self._get_or_create_times(last_host).lost_worker_at = now

    def record_timeout(self, host: str | None, started: float) -> None:
        if host:
            self._get_or_create_times(host).timeout_started_at = started

    def record_departure(self, now: float) -> None:
        self._departure_at = now

    def get_answered_at(self, host: str) -> float:
        return self._hosts[host].answered_at

    def is_replaced(self, host: str | None) -> bool:
        """Return whether, since `host` last answered, a worker has moved away from it or a host has left placement."""
        times = self._hosts.get(host)
        return times is not None and times.answered_at < max(times.lost_worker_at, self._departure_at)

    def count_workers(self) -> dict[str, int]:
        """Return the worker count of each host. A failing worker does not count for a host that has been replaced."""
        counts = dict(self._table.host_sizes)
        if self._table.count_state(State.FAILING):
            for host in filter(self.is_replaced, self._table.host_sizes):
                counts[host] -= self._table.create_mask(State.FAILING, host=host).count(1)
        return {host: count for host, count in counts.items() if count}

    def is_stalled(self, host: str | None) -> bool:
        """Return whether `host` has answered nothing since the start of a Touch that timed out."""
        return (times := self._hosts.get(host)) is not None and times.answered_at <= times.timeout_started_at

    def is_gone(self, host: str | None, started: float) -> bool:
        """Return whether `host` has answered nothing since `started`, and has lost a worker or left placement."""
        times = self._hosts.get(host) or _HostTimes()
        has_departed = 0 <= self._departure_at - started <= DEPARTURE_WINDOW_SECONDS
        return times.answered_at <= started and (has_departed or times.lost_worker_at > started)

    def _get_or_create_times(self, host: str) -> _HostTimes:
        if host not in self._hosts:
            self._hosts = {name: self._hosts[name] for name in self._table.host_sizes if name in self._hosts}
            self._hosts[host] = _HostTimes()
        return self._hosts[host]
