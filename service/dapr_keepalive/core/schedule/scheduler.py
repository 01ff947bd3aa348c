"""Schedules all actor types together: it assigns free slots, applies the rate limit, and tracks deadlines."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from dapr_keepalive.core.model import Hint, Limits, Outcome, RosterOrigin, WorkerId
from dapr_keepalive.core.pacing import RateLimiter, TokenBucket
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.events import (
    CancelTouch,
    Event,
    ReloadRoster,
    SweepFinished,
    SweepOverran,
    TouchCompleted,
)
from dapr_keepalive.core.schedule.open_touches import OpenTouch, OpenTouches
from dapr_keepalive.core.schedule.sweeps import Sweep, SweepTracker

OutcomeCallback = Callable[[ActorType, OpenTouch, Outcome, float], None]


class Scheduler:
    """Starts no Touch beyond a limit, and has no work due before the time that `compute_next_deadline` returns.

    Call `run_due_work` at that time and after any change. Then call `start_next_touch` until it returns None, and
    `finish_touch` for each Touch.
    """

    def __init__(
        self,
        limits: Limits,
        on_outcome: OutcomeCallback = lambda *_: None,
        origin: RosterOrigin = RosterOrigin.DECLARED,
    ) -> None:
        """`on_outcome` receives each outcome before its type does. A Touch that replies after its timeout has two."""
        self.limits = limits
        self.origin = origin
        self.touches = OpenTouches(limits)
        self.sweeps = SweepTracker(limits)
        self._types: dict[str, ActorType] = {}
        self.types: Mapping[str, ActorType] = self._types
        self._on_outcome = on_outcome
        self._events: deque[Event] = deque()
        self._ready_types: dict[ActorType, None] = {}
        """The types that may have work."""
        self._rate_limiter = RateLimiter(limits.max_per_second) if limits.max_per_second else None
        self._is_roster_fresh = self._is_reload_requested = False
        self._load_seconds = 0.0
        self._reload_tokens = TokenBucket()
        self._hints_deferred_until = -math.inf
        self._deferral_tokens = TokenBucket(spacing_seconds=0)

    def __contains__(self, worker: WorkerId) -> bool:
        actor_type = self._types.get(worker.actor_type)
        return actor_type is not None and actor_type.table.find_row(worker.id) is not None

    def drain_events(self) -> Iterator[Event]:
        while self._events:
            yield self._events.popleft()

    # The roster

    def add_type(self, name: str) -> ActorType:
        self._types[name] = ActorType(
            name, self.limits.interval, self.origin, self.touches, self.sweeps, self._events.append
        )
        return self._types[name]

    def record_load(self, started_at: float, now: float, *, is_complete: bool) -> None:
        """Record the end of a load. Pending workers are enqueued, whether or not a sweep follows."""
        self._load_seconds, self._is_roster_fresh = now - started_at, is_complete
        for actor_type in self._types.values():
            actor_type.enqueue_pending_workers()
            if is_complete:
                actor_type.enqueue_rechecks(started_at)

    def record_stop(self, worker: WorkerId, now: float) -> None:
        """An operator has stopped or deleted `worker`. A declared roster keeps listing it, so it gets a Touch."""
        actor_type = self._types.get(worker.actor_type)
        if not actor_type or (row := actor_type.table.find_row(worker.id)) is None:
            return
        if self.origin is RosterOrigin.DECLARED:
            self.request_touch(worker, now)
        else:
            actor_type.remove_worker(row, now)

    # Requesting Touches

    def start_sweep(
        self, trigger: str, started_at: float, now: float, types: Iterable[ActorType] | None = None
    ) -> Sweep:
        sweep = self.sweeps.start_sweep(trigger, started_at, is_roster_fresh=self._is_roster_fresh)
        for actor_type in self._types.values() if types is None else types:
            actor_type.join_sweep(sweep, now)
        return sweep

    def add_hint(self, hint: Hint, now: float) -> list[ActorType]:
        """Pass `hint` to the actor types that it concerns, and return them."""
        self.request_reload()
        types = [actor_type for actor_type in self._types.values() if hint.actor_type in (None, actor_type.name)]
        for actor_type in types:
            actor_type.add_hint(hint, now)
        return types

    def request_reload(self) -> None:
        self._is_reload_requested = True

    def defer_hints(self, seconds: float, now: float) -> None:
        """Delay all hints by `seconds`. Deferrals are rate-limited, so that a series of them cannot starve hints."""
        if self._deferral_tokens.ready_at <= now:
            self._deferral_tokens.consume_token(now)
            self._hints_deferred_until = now + seconds

    def request_touch(self, worker: WorkerId, now: float) -> None:
        """Request a Touch of `worker`. A `TouchCompleted` event follows."""
        if worker not in self:
            self._events.append(TouchCompleted(worker, None))
        elif touch := self.touches.overdue.get(worker):
            self._events.append(TouchCompleted(worker, self.touches.create_timeout_result(touch, now)))
        else:
            self._types[worker.actor_type].request_touch(worker.id)

    # Running Touches

    def start_next_touch(self, now: float) -> OpenTouch | None:
        if self._rate_limiter and now < self._rate_limiter.ready_at:
            return None
        while self._ready_types:
            actor_type = (
                min(self._ready_types, key=self._get_priority)
                if len(self._ready_types) > 1
                else next(iter(self._ready_types))
            )
            if not self.touches.has_free_slot(actor_type.name, len(self._types)):
                return None
            if touch := actor_type.start_next_touch(now):
                if self._rate_limiter:
                    self._rate_limiter.consume_token(now)
                return touch
            del self._ready_types[actor_type]
        return None

    def _get_priority(self, actor_type: ActorType) -> tuple[int, float]:
        """A free slot goes to the type that holds the fewest, and then to the one that has waited longest."""
        return self.touches.count_slots(actor_type.name), actor_type.last_started_at

    def finish_touch(self, touch: OpenTouch, outcome: Outcome | None, now: float) -> bool:
        """Record the end of `touch`. Return whether `run_due_work` has anything to do as a result."""
        actor_type = self._types[touch.worker.actor_type]
        if outcome:
            outcome = actor_type.audit.review_outcome(touch.worker.id, outcome)
            self._on_outcome(actor_type, touch, outcome, now)
        actor_type.finish_touch(touch, outcome, now)
        self._ready_types[actor_type] = None
        is_routine = outcome and not (outcome.reason or outcome.backlog or actor_type.has_pending_hint)
        return not is_routine or bool(self._events) or self.sweeps.has_finished_share

    # Deadlines

    def run_due_work(self, now: float) -> None:
        """Do the work that is due by `now`, and the work that results from calls since the last run."""
        for touch in self.touches.expire_touches(now):
            actor_type = self._types[touch.worker.actor_type]
            self._on_outcome(actor_type, touch, self.touches.create_timeout_result(touch, now).outcome, now)
            actor_type.record_timeout(touch, now)
        self.touches.release_slow_slots(lambda touch: self._types[touch.worker.actor_type].is_slow(touch, now), now)
        self._events += map(CancelTouch, self.touches.pop_cancellable(self._is_host_gone, now))
        self._sweep_due_hints(now)
        for actor_type in list(self._types.values()):
            actor_type.enqueue_retries(now)
            if not actor_type.table and not actor_type.queue.processing:
                del self._types[actor_type.name]
                self._ready_types.pop(actor_type, None)
                self.sweeps.remove_type(actor_type.name)
            elif actor_type.ready_at <= now:
                self._ready_types[actor_type] = None
        self._events += map(SweepOverran, self.sweeps.mark_overruns(now))
        self._events += (SweepFinished(sweep, report) for sweep, report in self.sweeps.pop_finished(now))

    def compute_next_deadline(self) -> float:
        times = [self.sweeps.next_deadline, self.touches.next_deadline]
        if self._is_reload_requested:
            times.append(self._reload_tokens.ready_at)
        for actor_type in self._types.values():
            times += (actor_type.next_retry_at, max(actor_type.hint_due_at, self._hints_deferred_until))
            if self.touches.has_free_slot(actor_type.name, len(self._types)):
                times.append(max(actor_type.ready_at, self._rate_limiter.ready_at if self._rate_limiter else 0))
        return min(times)

    def _is_host_gone(self, touch: OpenTouch) -> bool:
        actor_type = self._types[touch.worker.actor_type]
        return actor_type.hosts.is_gone(actor_type.table.find_host(touch.worker.id), touch.started)

    def _sweep_due_hints(self, now: float) -> None:
        by_signal: dict[str, list[ActorType]] = {}
        for actor_type in self._types.values():
            if max(actor_type.hint_due_at, self._hints_deferred_until) <= now:
                by_signal.setdefault(actor_type.consume_hint_token(now), []).append(actor_type)
        for signal, types in by_signal.items():
            self.start_sweep(signal, now, now, types)
            self._is_reload_requested = True
        if self._is_reload_requested and self._reload_tokens.ready_at <= now:
            self._is_reload_requested = False
            self._reload_tokens.consume_token(now, self._load_seconds)
            self._events.append(ReloadRoster())
