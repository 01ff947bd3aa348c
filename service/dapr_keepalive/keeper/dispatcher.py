"""Sends the Touches that the scheduler starts."""

import asyncio
import math
from collections.abc import Callable

from dapr_keepalive.core.model import Reason, create_failure
from dapr_keepalive.core.ports import Toucher
from dapr_keepalive.core.schedule.events import CancelTouch, Event
from dapr_keepalive.core.schedule.open_touches import OpenTouch
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.text import describe_error

_MIN_SLEEP_SECONDS = 0.001


class TouchDispatcher:
    """Uses one task for each open Touch and one timer, whatever the size of the roster."""

    def __init__(self, scheduler: Scheduler, toucher: Toucher, on_event: Callable[[Event], None]) -> None:
        self._scheduler = scheduler
        self._toucher = toucher
        self._on_event = on_event
        self._tasks: dict[OpenTouch, asyncio.Task[None]] = {}
        self._wake_event = asyncio.Event()

    def wake_up(self) -> None:
        """Call this after any change to the scheduler."""
        self._wake_event.set()

    async def run(self) -> None:
        """Send Touches until cancelled. Cancellation also cancels every open Touch."""
        scheduler, loop = self._scheduler, asyncio.get_running_loop()
        async with asyncio.TaskGroup() as group:
            while True:
                self._wake_event.clear()
                now = loop.time()
                scheduler.run_due_work(now)
                while touch := scheduler.start_next_touch(now):
                    self._tasks[touch] = group.create_task(self._send_touches(touch), name="touch")
                for event in scheduler.drain_events():
                    if isinstance(event, CancelTouch):
                        self._tasks[event.touch].cancel()
                    else:
                        self._on_event(event)
                delay = max(scheduler.compute_next_deadline() - now, _MIN_SLEEP_SECONDS)
                timer = loop.call_later(delay, self.wake_up) if delay < math.inf else None
                await self._wake_event.wait()
                if timer:
                    timer.cancel()

    async def _send_touches(self, first_touch: OpenTouch) -> None:
        """Send `first_touch` and then further Touches in the same task, which saves a task and a wake-up for each."""
        scheduler, tasks, clock = self._scheduler, self._tasks, asyncio.get_running_loop().time
        touch: OpenTouch | None = first_touch
        while touch:
            try:
                outcome = await self._toucher.touch_worker(touch.worker)
            except asyncio.CancelledError:
                del tasks[touch]
                if touch.is_overdue:
                    scheduler.finish_touch(touch, None, clock())
                    self.wake_up()
                raise
            except Exception as error:  # noqa: BLE001 - an error in one Touch must not stop the others
                outcome = create_failure(Reason.SIDECAR, describe_error(error))
            task, now = tasks.pop(touch), clock()
            # The loop ends after any failure, so Touches that fail immediately cannot block the event loop.
            has_due_work = scheduler.finish_touch(touch, outcome, now)
            if touch := None if has_due_work else scheduler.start_next_touch(now):
                tasks[touch] = task
        self.wake_up()
