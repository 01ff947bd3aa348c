"""Limits a host's concurrent calls to its own actors."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class ConcurrencyLimiter:
    """Admits `max_concurrency` calls at a time, in order of arrival. A slot is released after `max_hold_seconds`."""

    def __init__(self, max_concurrency: int, max_hold_seconds: float) -> None:
        self._slots = asyncio.Semaphore(max_concurrency)
        self._max_hold_seconds = max_hold_seconds

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Callable[[], None]]:
        """Yield a function that releases the slot early."""
        await self._slots.acquire()
        is_held = True

        def release_slot() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                timer.cancel()
                self._slots.release()

        timer = asyncio.get_running_loop().call_later(self._max_hold_seconds, release_slot)
        try:
            yield release_slot
        finally:
            release_slot()
