"""Paces the work that calls many workers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from dapr_keepalive.core.model import Limits
from dapr_keepalive.core.pacing import RateLimiter


class Pacer:
    """All concurrent runs together keep to `max_in_flight` and `max_per_second`. Touches are counted apart."""

    def __init__(self, limits: Limits) -> None:
        self._max_in_flight = limits.max_in_flight
        self._slots = asyncio.Semaphore(limits.max_in_flight)
        self._rate_limiter = RateLimiter(limits.max_per_second) if limits.max_per_second else None
        self._rate_lock = asyncio.Lock()

    async def run_for_each[T](self, items: Iterable[T], handle_item: Callable[[T], Awaitable[None]]) -> None:
        remaining_items = iter(items)

        async def consume_items() -> None:
            for item in remaining_items:
                async with self._slots:
                    await self._wait_for_rate_limit()
                    await handle_item(item)

        async with asyncio.TaskGroup() as group:
            for _ in range(self._max_in_flight):
                group.create_task(consume_items())

    async def _wait_for_rate_limit(self) -> None:
        if not self._rate_limiter:
            return
        clock = asyncio.get_running_loop().time
        async with self._rate_lock:
            await asyncio.sleep(max(0, self._rate_limiter.ready_at - clock()))
            self._rate_limiter.consume_token(clock())
