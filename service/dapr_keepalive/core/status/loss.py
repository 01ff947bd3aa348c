"""Collects the evidence about one loss of workers, and derives its cause and duration."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from dapr_keepalive.core.model import Cause, Outcome, State
from dapr_keepalive.core.schedule.actor_type import ActorType

QUIET_SECONDS = 4.0
"""Evidence that is at most this far apart belongs to one loss."""

MEASURED_SECONDS = 2.0
"""If the last healthy observation is older than this at the first evidence, the duration is only a bound."""

MIN_WORKERS_FOR_HOST_FAULT = 2
"""One worker's timeout says nothing about its host."""

MIN_WORKERS_FOR_REPLACEMENT = 5
"""A host with fewer workers can lose them all to one that joins."""


@dataclass(slots=True)
class WorkerGroup:
    """Aggregates the workers for which a loss has the same evidence."""

    oldest_success: float = math.inf
    newest_success: float = -math.inf
    last_healed_at: float = -math.inf
    heal_times: Counter[float] = field(default_factory=Counter)
    """The times are rounded to 0.1 s, so that the size depends on the loss's duration and not on the worker count."""

    def add_last_success(self, time: float | None) -> None:
        if time is not None:
            self.oldest_success, self.newest_success = min(self.oldest_success, time), max(self.newest_success, time)

    def add_heal(self, time: float) -> None:
        self.last_healed_at = max(self.last_healed_at, time)
        self.heal_times[round(time, 1)] += 1


class FailedWorker(NamedTuple):
    last_host: str | None
    last_success: float
    failed_at: float


class Loss:
    """A loss with no cause is tentative. It only collects failures, in case evidence follows shortly."""

    def __init__(self, actor_type: ActorType, now: float) -> None:
        self.actor_type = actor_type
        self.first_evidence_at = math.inf
        self.last_evidence_at = now
        self.failing: dict[str, FailedWorker] = {}
        self.removed_count = 0
        """The failing workers that left the roster before they healed."""
        self.last_removed_at = -math.inf
        self.confirmed = WorkerGroup()
        """Workers that fail, or have replied `healed`."""
        self.unverified = WorkerGroup()
        """Workers whose replies do not say whether they were lost."""
        self.destination_hosts: set[str] = set()
        self._causes: set[Cause] = set()
        self._healthy_at: list[float] = []
        self._unconfirmed: defaultdict[str, WorkerGroup] = defaultdict(WorkerGroup)
        """By last host, the workers that moved or recovered without replying `healed`."""
        self._known_hosts = set(actor_type.table.host_sizes)
        self._moves_from: Counter[str] = Counter()
        self._unreachable_hosts: Counter[str | None] = Counter()
        self._timeouts: Counter[str] = Counter()
        self._first_timeout_at: dict[str, float] = {}
        self._vacated_hosts: set[str] = set()
        """Hosts from which a worker moved to an older host, which placement does only after a departure."""
        self._healed_on: set[str | None] = set()
        self._lost_hosts: set[str] = set()

    @property
    def has_evidence(self) -> bool:
        return self.first_evidence_at < math.inf

    def add_evidence(self, cause: Cause | None, observed_at: float, now: float) -> None:
        if not self.has_evidence:
            cutoff = observed_at - QUIET_SECONDS
            self.failing = {actor_id: worker for actor_id, worker in self.failing.items() if worker.failed_at >= cutoff}
            for worker in self.failing.values():
                self.confirmed.add_last_success(worker.last_success)
        self.first_evidence_at, self.last_evidence_at = min(self.first_evidence_at, observed_at), now
        if cause:
            self._causes.add(cause)

    def add_healthy_time(self, time: float) -> None:
        if time <= self.first_evidence_at:
            self._healthy_at = [*self._healthy_at[-8:], time]

    def add_failure(self, actor_id: str, worker: FailedWorker) -> None:
        self.failing[actor_id] = worker
        if self.has_evidence:
            self.confirmed.add_last_success(worker.last_success)

    def add_unreachable(self, host: str | None, started: float, now: float) -> None:
        self._unreachable_hosts[host] += 1
        self.add_evidence(None, started, now)

    def add_host_timeout(self, host: str, started: float, now: float) -> None:
        """Record that one more worker timed out while `host` answered nothing."""
        self._timeouts[host] += 1
        first_started = self._first_timeout_at.setdefault(host, started)
        if self._timeouts[host] >= MIN_WORKERS_FOR_HOST_FAULT:
            self.add_evidence(Cause.HOST_UNRESPONSIVE, first_started, now)

    def add_reply(self, outcome: Outcome, last_host: str | None, last_success: float | None, now: float) -> None:
        """Record a successful reply that says `healed`, names a new host, or ends a failure."""
        if last_host and outcome.host and outcome.host != last_host:
            self._moves_from[last_host] += 1
            self.destination_hosts.add(outcome.host)
            if outcome.host in self._known_hosts:
                self._vacated_hosts.add(last_host)
        if outcome.healed:
            self._healed_on.add(outcome.host)
            group = self.confirmed
        elif last_host:
            group = self._unconfirmed[last_host]
        else:
            group = self.unverified if outcome.state is State.REACHED else self.confirmed
        group.add_last_success(last_success)
        group.add_heal(now - outcome.healed_seconds)

    def record_removal(self, now: float) -> None:
        self.removed_count += 1
        self.last_removed_at = now

    def update_lost_hosts(self) -> None:
        """Derive which hosts were lost. Call this only while the loss is current, or it would see later losses."""
        remaining = self.actor_type.hosts.count_workers()
        saw_only_a_join = Cause.HOST_JOINED in self._causes and Cause.HOST_LOST not in self._causes
        self._lost_hosts = {
            host
            for host, move_count in self._moves_from.items()
            if host not in remaining
            and (
                host in self._vacated_hosts
                or Cause.HOST_LOST in self._causes
                or (move_count >= MIN_WORKERS_FOR_REPLACEMENT and not saw_only_a_join)
            )
        }
        still_failing = {worker.last_host for worker in self.failing.values()}
        for host, failure_count in self._unreachable_hosts.items():
            # One worker that returns on the same host, with no self-heal, shows only a failed call.
            is_confirmed = host in still_failing or host in self._healed_on or host in self._moves_from
            if host and (is_confirmed or failure_count >= MIN_WORKERS_FOR_HOST_FAULT):
                self._lost_hosts.add(host)

    @property
    def faulty_hosts(self) -> set[str]:
        """The hosts that were lost or unresponsive."""
        unresponsive = {host for host, count in self._timeouts.items() if count >= MIN_WORKERS_FOR_HOST_FAULT}
        return self._lost_hosts | unresponsive

    @property
    def cause(self) -> Cause | None:
        host_was_lost = self._lost_hosts or None in self._unreachable_hosts
        causes = self._causes | ({Cause.HOST_LOST} if host_was_lost else set())
        return min(causes, key=list(Cause).index, default=None)

    def get_lost_groups(self) -> list[WorkerGroup]:
        """Return the workers that were lost. Another replica's Touch may have received their `healed`."""
        hosts = self.faulty_hosts
        return [self.confirmed, self.unverified, *(group for host, group in self._unconfirmed.items() if host in hosts)]

    def find_last_healthy_time(self) -> float | None:
        """Return the latest time at which the lost workers are known to have been healthy."""
        times = [time for time in self._healthy_at if time <= self.first_evidence_at]
        # Workers that are lost together were all healthy until the latest of their successes. Idle workers are
        # deactivated one by one, and never just after a success.
        success_age = self.first_evidence_at - self.confirmed.newest_success
        if self.cause is Cause.DEACTIVATED and success_age > MEASURED_SECONDS:
            times.append(self.confirmed.oldest_success)
        else:
            times += (group.newest_success for group in self.get_lost_groups())
        return max(filter(math.isfinite, times), default=None)
