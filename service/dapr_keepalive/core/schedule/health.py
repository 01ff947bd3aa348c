"""Tracks one type's failing workers, schedules their retries, and decides when to park the type."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from itertools import chain, islice, repeat

from msgspec import Struct

from dapr_keepalive.core.model import PERMANENT_REASONS, UNREACHABLE_REASONS, Outcome, Reason, State, create_failure
from dapr_keepalive.core.pacing import compute_backoff
from dapr_keepalive.core.schedule.table import WorkerTable

PARK_FAILURE_THRESHOLD = 20
"""This many new failures in a scan, with no success between them, park a type."""

TRIAL_INTERVAL_SECONDS = 1.0
MAX_DETAILED_FAILURES = _MAX_CANDIDATES = 10_000
_GENERIC_FAILURES = {
    reason: create_failure(reason, "too many workers are failing to keep details") for reason in Reason
}


class FailureRecord(Struct, gc=False):
    outcome: Outcome
    state_before: State
    """The worker's state before its first failure."""
    since: float
    attempt_count: int = 0
    retry_at: float = math.inf

    @property
    def was_reached(self) -> bool:
        return self.state_before is not State.PENDING

    @property
    def was_running(self) -> bool:
        """Whether the worker's own replies have shown that it was started."""
        return self.state_before in (State.LISTENING, State.BEHIND) or self.outcome.reason is Reason.NOT_LISTENING


class TypeHealth:
    """Each failing worker has exactly one scheduled retry, unless its failure is permanent.

    Backoff alone would detect a host's return late. So while the type is parked, or any worker is unreachable, there is
    also a *trial* each second: the Touch of one such worker.
    """

    def __init__(self, table: WorkerTable, interval: float) -> None:
        self.parked_outcome: Outcome | None = None
        self.parked_at = -math.inf
        self._failing: dict[str, FailureRecord] = {}
        self.failing: Mapping[str, FailureRecord] = self._failing
        self._table = table
        self._interval = interval
        self._unreachable_ids: OrderedDict[str, None] = OrderedDict()
        self._retry_heap: list[tuple[float, str]] = []
        self._last_success_at = self._next_trial_at = -math.inf
        self._failure_streak = 0
        self._streak_reached_at = math.inf
        self._rotation = chain.from_iterable(map(WorkerTable.iter_scattered_rows, repeat(table)))

    def record_success(self, actor_id: str, now: float) -> FailureRecord | None:
        """Clear the worker's failure record, and return it if there was one."""
        self._last_success_at, self._failure_streak = now, 0
        return self.remove_worker(actor_id) if self._failing else None

    def record_failure(self, actor_id: str, outcome: Outcome, *, state_before: State, now: float) -> bool:
        """Return whether the failure is new: the worker was healthy, or was failing for another reason."""
        assert outcome.reason
        previous = self._failing.get(actor_id)
        is_new_failure = previous is None or previous.outcome.reason is not outcome.reason
        entry = self._failing[actor_id] = previous or FailureRecord(outcome, state_before, now)
        entry.outcome = outcome if len(self._failing) <= MAX_DETAILED_FAILURES else _GENERIC_FAILURES[outcome.reason]
        entry.attempt_count += 1
        if outcome.reason not in PERMANENT_REASONS:
            self.schedule_retry(actor_id, now)
        if outcome.reason not in UNREACHABLE_REASONS:
            self._unreachable_ids.pop(actor_id, None)
            return is_new_failure
        if self.trial_at == math.inf:
            self._next_trial_at = now + TRIAL_INTERVAL_SECONDS
        self._unreachable_ids[actor_id] = None
        return is_new_failure

    def remove_worker(self, actor_id: str) -> FailureRecord | None:
        self._unreachable_ids.pop(actor_id, None)
        return self._failing.pop(actor_id, None)

    @property
    def has_seen_success(self) -> bool:
        return self._last_success_at > -math.inf

    def iter_reasons(self) -> Iterator[Reason]:
        return filter(None, (entry.outcome.reason for entry in self._failing.values()))

    # Retries

    def schedule_retry(self, actor_id: str, now: float, *, is_immediate: bool = False) -> None:
        if entry := self._failing.get(actor_id):
            entry.retry_at = now if is_immediate else now + compute_backoff(entry.attempt_count, self._interval)
            # A superseded retry stays in the heap until it is due, unless such entries outnumber the current ones.
            if len(self._retry_heap) > 2 * len(self._failing) + 64:
                self._retry_heap = sorted(filter(self._is_retry_current, self._retry_heap))
            heapq.heappush(self._retry_heap, (entry.retry_at, actor_id))

    @property
    def next_retry_at(self) -> float:
        return self._retry_heap[0][0] if self._retry_heap else math.inf

    def pop_due_ids(self, now: float) -> Iterator[str]:
        while self.next_retry_at <= now:
            if self._is_retry_current(retry := heapq.heappop(self._retry_heap)):
                yield retry[1]

    def _is_retry_current(self, retry: tuple[float, str]) -> bool:
        """Return whether this entry of the retry heap still matches its worker's schedule."""
        retry_at, actor_id = retry
        entry = self._failing.get(actor_id)
        return entry is not None and entry.retry_at == retry_at

    # Parking

    def extend_streak(self, started: float, now: float) -> None:
        """Count a new failure, unless another worker has succeeded since its Touch `started`."""
        if started > self._last_success_at:
            self._failure_streak += 1
            if self._failure_streak == PARK_FAILURE_THRESHOLD:
                self._streak_reached_at = now

    def should_park(self, outcome: Outcome, started: float, active_start_times: Iterator[float]) -> bool:
        """Failures can return faster than successes, so a streak counts only once the concurrent Touches have ended."""
        if outcome.is_unserved and started >= self._last_success_at:
            return True
        is_all_failing = (
            self._failure_streak >= PARK_FAILURE_THRESHOLD
            and next(active_start_times, math.inf) > self._streak_reached_at
        )
        return is_all_failing and outcome.reason not in PERMANENT_REASONS

    def mark_parked(self, outcome: Outcome, now: float) -> None:
        """Park the type. If it is already parked, only update `parked_outcome`."""
        if not self.parked_outcome:
            self.parked_at = now
            self._next_trial_at = now if outcome.is_unserved else now + TRIAL_INTERVAL_SECONDS
        self.parked_outcome, self._failure_streak = outcome, 0

    def mark_unparked(self) -> None:
        self.parked_outcome, self._failure_streak = None, 0

    # Trials

    @property
    def trial_at(self) -> float:
        return self._next_trial_at if self._unreachable_ids or (self.parked_outcome and self._table) else math.inf

    def start_trial(self, requested_id: str | None, processing: Container[str], now: float) -> str | None:
        """Return the id of the worker to Touch. A parked type prefers `requested_id`."""
        self._next_trial_at = now + TRIAL_INTERVAL_SECONDS
        if self.parked_outcome:
            return requested_id or self._select_healthiest_worker(processing)
        if actor_id := next((name for name in self._unreachable_ids if name not in processing), None):
            self._unreachable_ids.move_to_end(actor_id)
        return actor_id

    def _select_healthiest_worker(self, processing: Container[str]) -> str | None:
        """Prefer a worker that has no failure of its own, because such a failure says little about the type."""
        attempts_by_id: dict[str, float] = {}
        for actor_id in map(self._table.get_id, islice(self._rotation, min(self._table.row_count, _MAX_CANDIDATES))):
            if actor_id and actor_id not in processing:
                failing = self._failing.get(actor_id)
                if not failing or failing.outcome.reason in UNREACHABLE_REASONS:
                    return actor_id
                attempts_by_id[actor_id] = failing.attempt_count if failing.retry_at < math.inf else math.inf
        return min(attempts_by_id, key=attempts_by_id.__getitem__, default=None)
