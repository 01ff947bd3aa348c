"""Allows one turn of a worker at a time. Dapr's lock is not enough: a handler outlives a call that Dapr cancels."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

GRACE_SECONDS = 2.0
"""A handler may run this long after its actor has left, its sidecar has gone, or its app has begun to shut down."""

_is_in_turn = ContextVar("is_in_turn", default=False)


class TurnLock:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._timeout: asyncio.Timeout | None = None

    @property
    def is_locked(self) -> bool:
        return self._lock.locked()

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` if the block is still running at the end of a grace period."""
        async with self._lock:
            try:
                async with asyncio.timeout(None) as self._timeout:
                    with _is_in_turn.set(True):
                        yield
            finally:
                self._timeout = None

    async def wait_until_released(self) -> None:
        """Return at once if the caller is the turn itself."""
        if not _is_in_turn.get():
            async with self._lock:
                pass

    def start_grace_period(self) -> None:
        if self._timeout and self._timeout.when() is None:
            self._timeout.reschedule(asyncio.get_running_loop().time() + GRACE_SECONDS)
