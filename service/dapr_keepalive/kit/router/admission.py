"""Decides when a router may begin a call to a subscriber."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.limiter import ConcurrencyLimiter

MAX_OPEN_CALLS = 2000
SLOW_CALL_SECONDS = 0.25

MIN_BURST_MESSAGES, BURST_SECONDS = 16, 1.0
"""This many messages in one turn show that the broker may have more, and that evidence lasts this long."""

MAX_READ_SECONDS, CALL_PHASE_SECONDS = 1.0, 0.1
IDLE_GAP_SECONDS = 0.003
_PAUSE_POLL_SECONDS = 0.01


class _CallQueue(NamedTuple):
    entry_lock: asyncio.Lock
    """Only the call that has waited longest holds it, so the others cost nothing while they wait."""
    limiter: ConcurrencyLimiter


class CallAdmission:
    """Subscribers whose last call was slow or failed have their own queue, so that they delay no other.

    During a burst, calls alternate with reading the stream until it is idle. Each call then carries more messages.
    Otherwise calls would also starve the stream, which makes one step for each pass of the event loop, until the broker
    timed out on its deliveries and repeated them.
    """

    def __init__(self, is_paused: Callable[[], bool], count_stream_operations: Callable[[], int]) -> None:
        self._is_paused = is_paused
        self._count_stream_operations = count_stream_operations
        self._burst_ends_at = self._call_phase_ends_at = -math.inf
        self._open_calls = asyncio.Semaphore(MAX_OPEN_CALLS)
        self._fast_queue = _CallQueue(asyncio.Lock(), ConcurrencyLimiter(max_concurrency=32, max_hold_seconds=0.05))
        self._slow_queue = _CallQueue(asyncio.Lock(), ConcurrencyLimiter(max_concurrency=256, max_hold_seconds=1))

    def record_turn(self, message_count: int) -> None:
        if message_count >= MIN_BURST_MESSAGES:
            self._burst_ends_at = get_time() + BURST_SECONDS

    @asynccontextmanager
    async def acquire(self, *, is_slow: bool) -> AsyncIterator[None]:
        queue = self._slow_queue if is_slow else self._fast_queue
        async with AsyncExitStack() as stack:
            async with queue.entry_lock:
                while self._is_paused():  # noqa: ASYNC110
                    await asyncio.sleep(_PAUSE_POLL_SECONDS)
                if self._call_phase_ends_at <= get_time() < self._burst_ends_at:
                    await self._wait_for_idle_stream()
                await stack.enter_async_context(self._open_calls)
                await stack.enter_async_context(queue.limiter.acquire())
            yield

    async def _wait_for_idle_stream(self) -> None:
        """A gap counts only if the event loop was free during it."""
        deadline, first_count = get_time() + MAX_READ_SECONDS, self._count_stream_operations()
        while (started_at := get_time()) < deadline:
            previous_count = self._count_stream_operations()
            await asyncio.sleep(IDLE_GAP_SECONDS)
            if self._count_stream_operations() == previous_count and get_time() < started_at + 2 * IDLE_GAP_SECONDS:
                break
        self.record_turn(self._count_stream_operations() - first_count)
        self._call_phase_ends_at = get_time() + CALL_PHASE_SECONDS
