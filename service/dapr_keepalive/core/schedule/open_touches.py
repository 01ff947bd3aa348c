"""Tracks the Touches that have started and not ended, and the slots that they hold."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice

from msgspec import Struct

from dapr_keepalive.core.model import Limits, Reason, TouchResult, WorkerId, create_failure
from dapr_keepalive.core.schedule.latency import MIN_SLOW_SECONDS
from dapr_keepalive.core.schedule.queue import Ticket, TouchTrigger

MAX_OVERDUE_TOUCHES = 512
MAX_SLOW_TOUCHES_PER_SLOT = 8
SLOW_CHECK_SECONDS = 0.1


class OpenTouch(Struct, eq=False, gc=False):
    worker: WorkerId
    started: float
    ticket: Ticket
    successes_at_start: int
    """The success count of its actor type when it started."""
    is_overdue: bool = False
    should_retry_immediately: bool = False


class OpenTouches:
    """A Touch is *active* until it ends or times out. Then it is *overdue*.

    An active Touch holds a slot unless it was released as slow. All collections are in start order. A Touch that is
    being cancelled is in none of them.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._timeout_outcome = create_failure(Reason.TIMEOUT, f"no answer within {limits.touch_timeout:g} s")
        self._active: dict[OpenTouch, None] = {}
        self._slot_holders: dict[OpenTouch, None] = {}
        self._slow_checked_at = -math.inf
        self._overdue: dict[WorkerId, OpenTouch] = {}
        self.active: Collection[OpenTouch] = self._active
        self.overdue: Mapping[WorkerId, OpenTouch] = self._overdue
        self._slot_counts: dict[str, int] = {}
        self._capped_slot_counts: dict[TouchTrigger, Counter[str]] = {
            TouchTrigger.SUSPECT: Counter(),
            TouchTrigger.TRIAL: Counter(),
        }
        """For each trigger that has its own limit, the number of slots that each type holds."""

    def add_touch(self, touch: OpenTouch) -> None:
        self._active[touch] = self._slot_holders[touch] = None
        self._adjust_slot_counts(touch, 1)

    def remove_touch(self, touch: OpenTouch) -> None:
        if touch.is_overdue:
            self._overdue.pop(touch.worker, None)
        else:
            del self._active[touch]
            if touch in self._slot_holders:
                self._release_slot(touch)

    def release_slow_slots(self, is_slow: Callable[[OpenTouch], bool], now: float) -> None:
        """Free the slot of each Touch for which `is_slow` is true. The Touch stays active until its timeout."""
        if now < self._next_slow_check_at:
            return
        self._slow_checked_at = now
        slow_count = len(self._active) - len(self._slot_holders)
        limit = MAX_SLOW_TOUCHES_PER_SLOT * self._limits.max_in_flight - slow_count
        candidates = (touch for touch in self._slot_holders if touch.ticket.trigger not in self._capped_slot_counts)
        for touch in list(islice(filter(is_slow, candidates), limit)):
            self._release_slot(touch)

    @property
    def _next_slow_check_at(self) -> float:
        return max(_get_oldest_start(self._slot_holders) + MIN_SLOW_SECONDS, self._slow_checked_at + SLOW_CHECK_SECONDS)

    def _release_slot(self, touch: OpenTouch) -> None:
        del self._slot_holders[touch]
        self._adjust_slot_counts(touch, -1)

    def _adjust_slot_counts(self, touch: OpenTouch, delta: int) -> None:
        actor_type = touch.worker.actor_type
        if slot_count := self._slot_counts.pop(actor_type, 0) + delta:
            self._slot_counts[actor_type] = slot_count
        if touch.ticket.trigger in self._capped_slot_counts:
            self._capped_slot_counts[touch.ticket.trigger] += Counter({actor_type: delta})

    def expire_touches(self, now: float) -> Iterator[OpenTouch]:
        while _get_oldest_start(self._active) + self._limits.touch_timeout <= now:
            self.remove_touch(touch := next(iter(self._active)))
            touch.is_overdue = True
            self._overdue[touch.worker] = touch
            yield touch

    def pop_cancellable(self, is_host_gone: Callable[[OpenTouch], bool], now: float) -> Iterator[OpenTouch]:
        """Remove and yield the overdue Touches to cancel.

        Cancelling a call can break Dapr's turn lock. So a Touch is cancelled only if its host is gone, it has lasted a
        whole interval, or there are more than `MAX_OVERDUE_TOUCHES`.
        """
        for touch in list(self._overdue.values()):
            touch.should_retry_immediately = is_host_gone(touch) or touch.started + self._limits.interval <= now
            if touch.should_retry_immediately or len(self._overdue) > MAX_OVERDUE_TOUCHES:
                del self._overdue[touch.worker]
                yield touch

    @property
    def next_deadline(self) -> float:
        return min(
            self._next_slow_check_at,
            _get_oldest_start(self._active) + self._limits.touch_timeout,
            _get_oldest_start(self._overdue.values()) + self._limits.interval,
        )

    def create_timeout_result(self, touch: OpenTouch, now: float) -> TouchResult:
        return TouchResult(self._timeout_outcome, touch.started, now - touch.started)

    def count_slots(self, actor_type: str) -> int:
        return self._slot_counts.get(actor_type, 0)

    def iter_active(self, actor_type: str) -> Iterator[OpenTouch]:
        return (touch for touch in self._active if touch.worker.actor_type == actor_type)

    def has_free_slot(self, actor_type: str, type_count: int) -> bool:
        """A type that holds slots leaves one free for each type that holds none, so its hangs delay no other type."""
        max_slots = self._limits.max_in_flight
        free_count, idle_type_count = max_slots - len(self._slot_holders), type_count - len(self._slot_counts)
        return free_count > idle_type_count or free_count > (max_slots // 4 if actor_type in self._slot_counts else 0)

    def has_suspect_slot(self, actor_type: str) -> bool:
        return self._capped_slot_counts[TouchTrigger.SUSPECT][actor_type] < max(1, self._limits.max_in_flight // 4)

    def has_trial_slot(self, actor_type: str) -> bool:
        """Dapr holds a trial for 5 s, so without a limit many parked types could occupy every slot."""
        trial_counts = self._capped_slot_counts[TouchTrigger.TRIAL]
        return actor_type not in trial_counts and len(trial_counts) < max(1, self._limits.max_in_flight // 2)


def _get_oldest_start(touches: Iterable[OpenTouch]) -> float:
    return next((touch.started for touch in touches), math.inf)
