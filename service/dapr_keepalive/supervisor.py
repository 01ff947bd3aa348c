"""Provides the backoff for retries, and a supervisor that keeps a background task running."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from dapr_keepalive.core.pacing import MAX_BACKOFF_SECONDS, compute_backoff
from dapr_keepalive.core.text import describe_error, truncate_text

STARTING = "it is starting"
SHORT_BACKOFF_SECONDS = 0.1
"""This is the initial delay of a backoff during which a message is waiting."""


class Backoff:
    """Counts the failures since the last `reset`. The next attempt is not before `ready_at`."""

    def __init__(self, max_seconds: float = MAX_BACKOFF_SECONDS, initial_seconds: float = 1.0) -> None:
        self.failure_count, self.ready_at = 0, -math.inf
        self._max_seconds, self._initial_seconds = max_seconds, initial_seconds

    def record_failure(self, now: float) -> float:
        """Return the seconds to wait before the next attempt."""
        self.failure_count += 1
        self.ready_at = now + self._initial_seconds * compute_backoff(
            self.failure_count, self._max_seconds / self._initial_seconds
        )
        return self.ready_at - now

    def reset(self) -> None:
        self.failure_count, self.ready_at = 0, -math.inf


class Supervisor:
    """Restarts `work` after a backoff whenever it ends or raises. Its exceptions never propagate.

    `work` yields whenever it is healthy. `problem` is None only from such a yield until the next failure.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[], AsyncGenerator[None]],
        on_change: Callable[[str | None], None],
        max_retry_seconds: float = MAX_BACKOFF_SECONDS,
    ) -> None:
        """`on_change` receives the problem when `work` fails, and None when it recovers."""
        self.name = name
        self.problem: str | None = STARTING
        self._work = work
        self._max_retry_seconds = max_retry_seconds
        self._on_change = on_change

    async def run(self) -> None:
        if task := asyncio.current_task():
            task.set_name(self.name)
        clock, backoff = asyncio.get_running_loop().time, Backoff(self._max_retry_seconds)
        while True:
            healthy_since = None
            try:
                async with aclosing(self._work()) as heartbeats:
                    async for _ in heartbeats:
                        healthy_since = healthy_since or clock()
                        self._set_problem(None)
            except Exception as error:  # noqa: BLE001 - any error is recorded, and the work is restarted
                self._set_problem(truncate_text(describe_error(error)))
            if healthy_since and clock() - healthy_since >= MAX_BACKOFF_SECONDS:
                backoff.reset()  # Work that fails soon after it starts does not reset the backoff.
            await asyncio.sleep(backoff.record_failure(clock()))

    def _set_problem(self, problem: str | None) -> None:
        was_broken, self.problem = self.problem not in (None, STARTING), problem
        if was_broken != bool(problem):
            self._on_change(problem)
