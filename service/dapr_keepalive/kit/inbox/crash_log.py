"""Counts the crashes of a host during each message, in the worker's state."""

from msgspec import Struct

from dapr_keepalive.kit.actors.operations import KeyValueState, check_format_version, create_upsert, read_value

KEY = "keepalive-crashes"
VERSION = 8
MAX_SUSPECTS = 8


class _StoredCrashLog(Struct):
    version: int = VERSION
    host: str = ""
    running: bytes | None = None
    """The hash of the message whose handler `host` started last, unless that handler is known to have ended."""
    suspects: list[tuple[bytes, int]] = []
    """The hash and the crash count of each message that was running at a crash."""


class CrashLog:
    """A message that is still recorded as running when another process loads the log has one more crash."""

    def __init__(self, state: KeyValueState, host_name: str) -> None:
        self.live_host = ""
        """A host that has called this one since the actor left it, and so has not crashed."""
        self._state = state
        self._host_name = host_name
        self._crash_counts: dict[bytes, int] | None = None

    def invalidate(self) -> None:
        self._crash_counts = None

    async def get_crash_count(self, message_hash: bytes) -> int:
        return (await self._load_counts()).get(message_hash, 0)

    async def record_start(self, message_hash: bytes) -> None:
        await self._save_log(message_hash)

    async def record_end(self, message_hash: bytes) -> None:
        """The handler has returned, raised or been cancelled, so the message did not crash the host."""
        (await self._load_counts()).pop(message_hash, None)
        await self._save_log(None)

    async def erase(self) -> None:
        await self._state.transact([(KEY, None)])
        self.invalidate()

    async def _load_counts(self) -> dict[bytes, int]:
        if self._crash_counts is None:
            stored = await read_value(self._state, KEY, _StoredCrashLog) or _StoredCrashLog()
            check_format_version(KEY, stored.version, VERSION)
            counts = dict(stored.suspects)
            if stored.running and stored.host not in (self._host_name, self.live_host):
                counts[stored.running] = counts.pop(stored.running, 0) + 1
            self._crash_counts = counts
        return self._crash_counts

    async def _save_log(self, running: bytes | None) -> None:
        suspects = list((await self._load_counts()).items())[-MAX_SUSPECTS:]
        await self._state.transact([create_upsert(KEY, _StoredCrashLog(VERSION, self._host_name, running, suspects))])
