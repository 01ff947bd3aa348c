"""Tracks the workers that each open sweep waits for, and builds its report."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from dapr_keepalive.core.model import Failure, Limits, Outcome, Report, TouchResult, WorkerId

MAX_LISTED_FAILURES = 100


@dataclass(eq=False)
class Sweep:
    trigger: str
    started: float
    is_roster_fresh: bool
    waiting_count: int = 0
    touched_count: int = 0
    failed_count: int = 0
    healed_count: int = 0
    has_overrun: bool = False
    failures: list[Failure] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _TypeShare:
    """Counts the workers of one actor type that one sweep waits for."""

    sweep: Sweep
    generation: int
    started: float
    waiting_count: int


class SweepTracker:
    """A sweep counts each of its initial workers once, by its first attempt, and ends when it waits for none."""

    def __init__(self, limits: Limits) -> None:
        self.has_finished_share = False
        self._limits = limits
        self._open_sweeps: list[Sweep] = []
        self._shares: dict[str, list[_TypeShare]] = {}
        self._last_seconds: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._open_sweeps)

    def start_sweep(self, trigger: str, started_at: float, *, is_roster_fresh: bool) -> Sweep:
        self._open_sweeps.append(sweep := Sweep(trigger, started_at, is_roster_fresh))
        return sweep

    def add_share(self, sweep: Sweep, actor_type: str, generation: int, worker_count: int, now: float) -> None:
        sweep.waiting_count += worker_count
        self._shares.setdefault(actor_type, []).append(_TypeShare(sweep, generation, now, worker_count))

    def record_outcome(self, worker: WorkerId, generations: range, outcome: Outcome | None, now: float) -> None:
        """Count `outcome` in the sweeps of `generations`. If it is None, remove `worker` from them uncounted."""
        actor_type = worker.actor_type
        for share in self._shares.get(actor_type, ()):
            if share.generation in generations:
                share.waiting_count -= 1
                _count_outcome(share.sweep, actor_type, (worker.id,), 1, outcome)
                if not share.waiting_count:
                    self.has_finished_share = True
                    self._last_seconds[actor_type] = now - share.started
                    self._shares[actor_type] = [other for other in self._shares[actor_type] if other is not share]

    def fail_waiting_workers(
        self, actor_type: str, outcome: Outcome, iter_waiting_ids: Callable[[int], Iterable[str]]
    ) -> None:
        """Count every waiting worker of `actor_type` as failed. Only the first `MAX_LISTED_FAILURES` are visited."""
        for share in self._shares.pop(actor_type, ()):
            _count_outcome(share.sweep, actor_type, iter_waiting_ids(share.generation), share.waiting_count, outcome)

    def remove_type(self, actor_type: str) -> None:
        self._shares.pop(actor_type, None)
        self._last_seconds.pop(actor_type, None)

    def mark_overruns(self, now: float) -> Iterator[Sweep]:
        for sweep in self._open_sweeps:
            if not sweep.has_overrun and sweep.started + self._limits.interval <= now:
                sweep.has_overrun = True
                yield sweep

    def pop_finished(self, now: float) -> Iterator[tuple[Sweep, Report]]:
        self.has_finished_share = False
        for sweep in [sweep for sweep in self._open_sweeps if not sweep.waiting_count]:
            self._open_sweeps.remove(sweep)
            yield sweep, _create_report(sweep, str(self._limits.shard), now)

    @property
    def next_deadline(self) -> float:
        oldest = min((sweep.started for sweep in self._open_sweeps if not sweep.has_overrun), default=math.inf)
        return oldest + self._limits.interval

    def is_waiting_for(self, actor_type: str) -> bool:
        return bool(self._shares.get(actor_type))

    def get_last_duration(self, actor_type: str) -> float:
        """Return the seconds that `actor_type` took in the last sweep that finished it."""
        return self._last_seconds.get(actor_type, 0)


def create_poke_report(worker: WorkerId, result: TouchResult, shard: str, *, is_roster_fresh: bool) -> Report:
    sweep = Sweep("poke", result.started, is_roster_fresh, waiting_count=1)
    _count_outcome(sweep, worker.actor_type, (worker.id,), 1, result.outcome)
    return _create_report(sweep, shard, result.started + result.seconds)


def _count_outcome(
    sweep: Sweep, actor_type: str, ids: Iterable[str], worker_count: int, outcome: Outcome | None
) -> None:
    sweep.waiting_count -= worker_count
    if outcome and outcome.reason:
        sweep.failed_count += worker_count
        for actor_id in islice(ids, min(worker_count, MAX_LISTED_FAILURES - len(sweep.failures))):
            sweep.failures.append(Failure(actor_type, actor_id, outcome.reason, outcome.detail))
    elif outcome:
        sweep.touched_count += worker_count
        sweep.healed_count += outcome.healed


def _create_report(sweep: Sweep, shard: str, now: float) -> Report:
    return Report(
        workers=sweep.touched_count + sweep.failed_count,
        touched=sweep.touched_count,
        failed=sweep.failed_count,
        healed=sweep.healed_count,
        roster_fresh=sweep.is_roster_fresh,
        duration_seconds=round(now - sweep.started, 3),
        overran=sweep.has_overrun,
        trigger=sweep.trigger,
        shard=shard,
        failures=sweep.failures,
    )
