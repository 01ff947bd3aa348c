"""The kit's background tasks."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from dapr_keepalive.kit.concurrency.clock import get_time

log = logging.getLogger("dapr_keepalive.kit")


class BackgroundTasks:
    """Holds a reference to each task until it ends, and logs its exception if it raises."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # With the current context, the task would inherit the reentrancy id of the actor call that spawned it.
        task = asyncio.create_task(coroutine, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._remove_task)
        return task

    async def cancel_all(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _remove_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task of the kit has failed", exc_info=error)


class ScheduledTask:
    """Calls `run_step` whenever it is due, one call at a time. While nothing is due, it has no task and no timer.

    `get_due_time` returns a time or None. Call `reschedule` after any change that may make that time earlier.
    """

    def __init__(
        self,
        tasks: BackgroundTasks,
        get_due_time: Callable[[], float | None],
        run_step: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        self._tasks = tasks
        self._get_due_time = get_due_time
        self._run_step = run_step
        self._task: asyncio.Task[None] | None = None
        self._timer: tuple[float, asyncio.Event] | None = None
        """While the task sleeps, the time at which it wakes and the event that wakes it earlier."""

    def reschedule(self) -> None:
        if not self._task or self._task.done():
            if self._get_due_time() is not None:
                self._task = self._tasks.spawn_task(self._run_steps())
        elif self._timer and (due_time := self._get_due_time()) is not None and due_time < self._timer[0]:
            self._timer[1].set()

    async def _run_steps(self) -> None:
        while (due_time := self._get_due_time()) is not None:
            if due_time <= get_time():
                await self._run_step()
                continue
            self._timer = due_time, (wakeup := asyncio.Event())
            with suppress(TimeoutError):
                async with asyncio.timeout(max(due_time - get_time(), 0.001)):
                    await wakeup.wait()
            self._timer = None
