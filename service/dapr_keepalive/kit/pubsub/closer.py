"""Closes a host's streams one at a time, each while it is idle. Dapr 1.17 to 1.19.3 need this.

A sidecar opens and closes streams under one lock. A stream that closes with a message in flight holds that lock for
0.4 s, and on Redis also until the message's `processingTimeout`. Every other closed stream keeps taking messages while
it waits for the lock, and so holds it just as long in its turn.
"""

import asyncio
import math
from collections.abc import Callable

from dapr_keepalive.sidecar.streams import Stream

IDLE_TIMEOUT_SECONDS = 1.0
BUSY_CLOSE_INTERVAL_SECONDS = 5.0
"""Closing a busy stream delays the host's other streams, so one whose messages are still being taken can wait."""

SETTLE_SECONDS = 0.01
"""The sidecar still counts a message as in flight for a moment after its response has been sent."""

_POLL_SECONDS = 0.1


class StreamCloser:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._next_busy_close_at = -math.inf

    async def close_stream(
        self, stream: Stream, *, is_needed: Callable[[], bool], is_draining: Callable[[], bool]
    ) -> None:
        """Return without closing `stream` if it `is_needed` again. It can wait only while it `is_draining`."""
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + IDLE_TIMEOUT_SECONDS

        def can_close() -> bool:
            return _is_settled(stream) or not is_draining() or get_time() >= max(deadline, self._next_busy_close_at)

        while stream.is_open and not is_needed():
            if not can_close():
                await (asyncio.sleep(SETTLE_SECONDS / 2) if stream.is_idle else stream.wait_until_idle(_POLL_SECONDS))
                continue
            async with self._lock:
                if can_close() and not is_needed():
                    was_settled = _is_settled(stream)
                    await stream.close()
                    if not was_settled:
                        self._next_busy_close_at = get_time() + BUSY_CLOSE_INTERVAL_SECONDS


def _is_settled(stream: Stream) -> bool:
    return stream.is_idle and asyncio.get_running_loop().time() >= stream.responded_at + SETTLE_SECONDS
