"""The layout of a router's log in its actor's state."""

import asyncio
import logging
import secrets
from itertools import batched

import msgspec

from dapr_keepalive.core.errors import StoredDataError
from dapr_keepalive.kit.actors.operations import KeyValueState
from dapr_keepalive.kit.inbox.keys import KeySet, MessageKey
from dapr_keepalive.kit.inbox.term_store import TermStore
from dapr_keepalive.kit.router.journal import JournalBatch, JournalIndex, StoredSegment

log = logging.getLogger("dapr_keepalive.kit")

ROOT_KEY = "keepalive-log"
VERSION = 12
_CONCURRENT_READS = 8


class JournalStore(TermStore[JournalIndex]):
    """Each segment is one blob, in MessagePack."""

    def __init__(self, state: KeyValueState) -> None:
        super().__init__(state, ROOT_KEY, VERSION, JournalIndex())

    async def claim_journal(self) -> None:
        """Load the index and write it again, so that no previous host can still confirm a write."""
        await self.load_index()
        await self.write_blobs({}, [], self.index.begin_series(secrets.token_hex(4)))

    async def write_batch(self, batch: JournalBatch) -> None:
        await self.write_blobs(batch.puts, batch.deletes, batch.journal_index)

    async def read_segments(self) -> dict[MessageKey, StoredSegment]:
        """Return the segments that the loaded index lists, in its order."""
        segments: dict[MessageKey, StoredSegment] = {}
        for keys in batched(self.index.list_unused_keys(), _CONCURRENT_READS, strict=False):  # This finds their parts.
            await asyncio.gather(*(self.read_blob(key, is_expected=False) for key in keys))
        for keys in batched(KeySet(self.index.segments), _CONCURRENT_READS, strict=False):
            segments |= zip(keys, await asyncio.gather(*map(self._read_segment, keys)), strict=True)
        return segments

    async def erase_segments(self) -> None:
        await self.load_index()
        if keys := [*await self.read_segments(), *self.index.list_unused_keys()]:
            await self.write_blobs({}, keys, JournalIndex(self.index.revision + 1))
        await self.erase()

    async def _read_segment(self, key: MessageKey) -> StoredSegment:
        if not isinstance(content := await self.read_blob(key), bytes):
            log.error("a router skips the segment %r, which its log lists but the store lacks", self.get_blob_key(key))
            return StoredSegment([], [], {})
        try:
            return msgspec.msgpack.decode(content, type=StoredSegment)
        except ValueError as error:
            raise StoredDataError(f"{self.get_blob_key(key)!r} is not in the kit's format: {error}") from error
