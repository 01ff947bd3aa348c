"""Finds a message that crashes its host, without a write for each message in normal operation."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.crash_log import CrashLog
from dapr_keepalive.kit.inbox.digests import hash_message
from dapr_keepalive.kit.messages import Message
from dapr_keepalive.kit.pubsub.cloudevents import get_publish_time

REDELIVERY_WINDOW_SECONDS = 90.0
"""With Dapr's default settings for Redis, a redelivery takes up to 75 s."""

MAX_CLOCK_SKEW_SECONDS = 5.0
CRASHES_BEFORE_ISOLATION = 2
"""From this count on, a host runs one such message at a time, so that each further crash has one suspect."""

MAX_RECORDED_CRASHES = 4
"""The first crash is not recorded, so a message fails after five."""


class CrashLimitError(Exception):
    pass


class SuspectBusyError(Exception):
    """Another suspected message is running on this host."""


class CrashGuard:
    """Records the start of each message that a previous host of the worker may already have tried."""

    def __init__(self, crash_log: CrashLog, suspect_lock: asyncio.Lock) -> None:
        self.crash_log = crash_log
        self._suspect_lock = suspect_lock
        self._taken_over_at: float | None = None
        self._running_hash: bytes | None = None

    def record_takeover(self) -> None:
        """Call this when the worker was already running before this host loaded it."""
        self._taken_over_at = get_time()

    def is_possible_redelivery(self, message: Message, *, is_restored: bool) -> bool:
        if self._taken_over_at is None:
            return False
        if is_restored:
            return True
        now = get_time()
        if now > self._taken_over_at + REDELIVERY_WINDOW_SECONDS:
            return False
        published_at = get_publish_time(message)
        return published_at is None or not self._taken_over_at < published_at < now + MAX_CLOCK_SKEW_SECONDS

    @asynccontextmanager
    async def track_message(self, message: Message) -> AsyncIterator[None]:
        """Raises `CrashLimitError`, `SuspectBusyError` or `SidecarError` instead of entering the block."""
        message_hash = hash_message(message)
        crash_count = await self.crash_log.get_crash_count(message_hash)
        if crash_count >= MAX_RECORDED_CRASHES:
            await self.crash_log.record_end(message_hash)
            raise CrashLimitError(f"its host ended {crash_count + 1} times while this message was being handled")
        needs_isolation = crash_count >= CRASHES_BEFORE_ISOLATION
        if needs_isolation and self._suspect_lock.locked():
            raise SuspectBusyError
        async with self._suspect_lock if needs_isolation else nullcontext():
            await self.crash_log.record_start(message_hash)
            self._running_hash = message_hash
            try:
                yield
            except Exception:
                await self.record_clean_end()
                raise
            else:
                if crash_count:  # Otherwise a stale record costs the handled message one harmless count.
                    await self.record_clean_end()
            finally:
                self._running_hash = None

    async def record_clean_end(self) -> None:
        """Record that the running message, if there is one, does not end with a crash."""
        if self._running_hash:
            with suppress(KeepaliveError):
                await self.crash_log.record_end(self._running_hash)
