"""Runs the interval timer as an APScheduler job that follows the monotonic clock."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.base import BaseTrigger

_FALLBACK_DELAY_SECONDS = 0.25


class _MonotonicTrigger(BaseTrigger):  # type: ignore[misc]
    """Ignores the previous fire time, so ticks that a pause or a wall-clock jump has skipped are merged into one."""

    def __init__(self, interval: float) -> None:
        self._clock = asyncio.get_running_loop().time
        self._interval = interval
        self.due_at = self._clock() + interval

    def schedule_next(self) -> None:
        now = self._clock()
        self.due_at += self._interval
        if not now + self._interval / 2 < self.due_at:  # The process was paused, so the schedule restarts.
            self.due_at = now + self._interval

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        remaining_seconds = self.due_at - self._clock()
        return now + timedelta(
            seconds=remaining_seconds
            if remaining_seconds > self._interval / 2
            else max(remaining_seconds, 0) + self._interval
        )


async def run_timer(interval: float, on_tick: Callable[[], None]) -> None:
    """Call `on_tick` every `interval` seconds, regardless of changes to the wall clock."""
    clock, trigger = asyncio.get_running_loop().time, _MonotonicTrigger(interval)

    async def run_job() -> None:
        if trigger.due_at - clock() <= interval / 2:
            trigger.schedule_next()
            on_tick()

    scheduler = AsyncIOScheduler(timezone=UTC)
    job = scheduler.add_job(run_job, trigger, name="sweep", coalesce=True, misfire_grace_time=None)
    scheduler.start()
    try:
        while True:
            await asyncio.sleep(max(trigger.due_at - clock(), 0) + _FALLBACK_DELAY_SECONDS)
            if trigger.due_at <= clock():  # The wall clock has stepped back, and APScheduler is waiting for it.
                job.modify(next_run_time=datetime.min.replace(year=2, tzinfo=UTC))
    finally:
        scheduler.shutdown(wait=False)
