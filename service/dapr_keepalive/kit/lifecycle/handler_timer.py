"""Enforces `handler_timeout` with one timer for a whole turn. A timer for each message costs as much as a handler."""

import asyncio
from collections.abc import Awaitable


class HandlerTimeoutError(Exception):
    pass


class HandlerTimer:
    """The timer is due no later than the running handler's deadline. Calls to `run_handler` must not overlap."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self._timeout_seconds = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timeout: asyncio.Timeout | None = None
        self._deadline = 0.0

    async def run_handler(self, handler_call: Awaitable[None]) -> None:
        """Raises `HandlerTimeoutError`."""
        if self._timeout_seconds is None:
            return await handler_call
        self._deadline = self._loop.time() + self._timeout_seconds
        self._timer = self._timer or self._loop.call_at(self._deadline, self._arm_timeout)
        try:
            async with asyncio.Timeout(None) as self._timeout:
                await handler_call
        except TimeoutError:
            if self._timeout and self._timeout.expired():
                raise HandlerTimeoutError(
                    f"the handler exceeded its handler_timeout of {self._timeout_seconds:g} s"
                ) from None
            raise
        finally:
            self._timeout = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _arm_timeout(self) -> None:
        self._timer = None
        if self._timeout:
            self._timeout.reschedule(self._deadline)
