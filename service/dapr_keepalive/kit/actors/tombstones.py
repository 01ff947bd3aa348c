"""The most recent Deletes in one index shard. They distinguish a deleted worker from one whose record was lost."""

from zlib import crc32

from msgspec import Struct

from dapr_keepalive.kit.actors.operations import check_format_version, create_upsert, read_value
from dapr_keepalive.kit.actors.state import ActorState

KEY = "keepalive-index-deleted"
VERSION = 5
MAX_TOMBSTONES = 1000
MIN_RETENTION_MILLISECONDS = 3_600_000


class _StoredTombstones(Struct):
    version: int = VERSION
    tombstones: list[tuple[int, int]] = []
    """The CRC-32 of each id and the time of its Delete in milliseconds, oldest first."""


class Tombstones:
    """Calls must not overlap. Every method raises `SidecarError` if the store fails."""

    def __init__(self, state: ActorState) -> None:
        self._state = state

    async def add(self, actor_ids: list[str], deleted_at: int) -> None:
        tombstones = [*await self._read_all(), *((crc32(actor_id.encode()), deleted_at) for actor_id in actor_ids)]
        await self._state.transact([create_upsert(KEY, _StoredTombstones(VERSION, tombstones[-MAX_TOMBSTONES:]))])

    async def find_delete_time(self, actor_id: str, now: int) -> int | None:
        """Return when the worker was last deleted, or None if it was not.

        If recent tombstones have been evicted, this worker's may be among them, so return the oldest remaining time.
        """
        tombstones = await self._read_all()
        if deleted_at := dict(tombstones).get(crc32(actor_id.encode())):
            return deleted_at
        has_overflowed = len(tombstones) == MAX_TOMBSTONES and now - tombstones[0][1] < MIN_RETENTION_MILLISECONDS
        return tombstones[0][1] if has_overflowed else None

    async def _read_all(self) -> list[tuple[int, int]]:
        stored = await read_value(self._state, KEY, _StoredTombstones) or _StoredTombstones()
        check_format_version(KEY, stored.version, VERSION)
        return stored.tombstones
