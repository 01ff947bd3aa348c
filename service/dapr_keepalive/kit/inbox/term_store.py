"""Stores blobs and their index in an actor's state, with a protocol that allows one writer at a time.

Most stores offer no conditional write of actor state, and Dapr can apply a write long after it was sent, when the actor
has moved. So every late write must be harmless. Before its first write a host claims the next *term*, which at most one
host can win, and each term has its own index. A host acknowledges nothing unless the root still names it after a write.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct

from dapr_keepalive.core.errors import InboxError
from dapr_keepalive.kit.actors.operations import (
    KeyValueState,
    Operation,
    check_format_version,
    create_upsert,
    read_value,
)
from dapr_keepalive.kit.inbox.keys import MessageKey
from dapr_keepalive.kit.inbox.records import AbsentRecord

MAX_PART_BYTES = 192 << 10
"""In base64 a part fits DynamoDB's limit of 400 KB."""

MAX_OPERATIONS, MAX_TRANSACTION_BYTES = 100, 1 << 20
"""These are within the limits of DynamoDB and Cosmos DB."""

RETAINED_TERM_COUNT = 16
"""A write would have to be this many terms late to do harm."""


class SupersededError(InboxError):
    """Another host has claimed or written the store since this one loaded it."""


class _TermRoot(Struct):
    version: int
    term: int = 0
    """The last term to be claimed or, after a late write, an earlier one. The term markers show how many follow."""
    writer: str = ""


class _Part(Struct):
    parts: int
    base64: bytes | None = None
    """It is null once the blob is marked as handled. It is never omitted, because MongoDB would keep the old value."""


class TermStore[Index]:
    """Once `write_blobs` returns, every later `load_index` on any host sees it. Loads and writes must not overlap."""

    def __init__(self, state: KeyValueState, root_key: str, version: int, empty_index: Index) -> None:
        self.index = empty_index
        self._state = state
        self._root_key, self._version, self._empty_index = root_key, version, empty_index
        self._index_term = 0
        self._claim: _TermRoot | None = None
        self._is_loaded = False
        self._obsolete_keys: list[str] = []
        self._part_counts: dict[MessageKey, int] = {}
        """It has each blob with several parts that was read or written here. Read a blob before deleting it."""

    async def load_index(self) -> bool:
        """Return whether the index has changed since it was last loaded or written here."""
        root = await self._read_root()
        snapshot = await self._read_snapshot(await self._find_last_term(root))
        previous, (self._index_term, self.index) = (self._index_term, self.index), snapshot
        if root != self._claim:
            self._claim = None
        self._is_loaded = True
        return previous != snapshot

    async def has_changed(self) -> bool:
        """Return whether `load_index` would find a change. This applies none."""
        last_term = await self._find_last_term(await self._read_root())
        return await self._read_snapshot(last_term) != (self._index_term, self.index)

    def invalidate(self) -> None:
        """Refuse writes until the next load. Another host may have erased the store, and with it this host's claim."""
        self._is_loaded = False

    async def check_claim(self) -> None:
        """Raise `SupersededError` unless this store has written, and no other has claimed a term since."""
        if await self._read_root() != self._claim:
            raise SupersededError("another host has claimed the actor's messages")

    async def write_blobs(
        self, puts: Mapping[MessageKey, bytes], deletes: Collection[MessageKey], index: Index
    ) -> None:
        """Apply the deletes, the puts and the index, in that order. Raises `SupersededError` if a load must precede."""
        if not self._is_loaded:
            raise SupersededError("the actor is not active on this host")
        claim = self._claim = self._claim or await self._claim_next_term()
        operations = [
            *((part_key, None) for key in deletes for part_key in reversed(self._list_part_keys(key))),
            *self._encode_blobs(puts),
            create_upsert(self._get_index_key(claim.term), index),
        ]
        for transaction in _split_into_transactions(operations):
            await self._state.transact(transaction)
        await self.check_claim()
        self._index_term, self.index = claim.term, index
        for key in deletes:
            self._part_counts.pop(key, None)
        if self._obsolete_keys:  # They are deleted separately, because a full Redis applies only the deletes.
            await self._state.transact([(key, None) for key in self._obsolete_keys[:MAX_OPERATIONS]])
            self._obsolete_keys = []

    async def read_blob(self, key: MessageKey, *, is_expected: bool = True) -> bytes | AbsentRecord:
        if not (first_part := await read_value(self._state, self.get_blob_key(key), _Part, is_expected=is_expected)):
            return AbsentRecord.MISSING
        if first_part.parts > 1:
            self._part_counts[key] = first_part.parts
        if first_part.base64 is None:
            return AbsentRecord.HANDLED
        chunks = [first_part.base64]
        for part_key in self._list_part_keys(key)[1:]:
            part = await read_value(self._state, part_key, _Part, is_expected=is_expected)
            if not part or part.base64 is None:
                return AbsentRecord.MISSING
            chunks.append(part.base64)
        return b"".join(chunks)

    async def erase(self) -> None:
        """Call this only when the index lists no blob."""
        last_term = await self._find_last_term(await self._read_root())
        terms = range(max(1, last_term - (MAX_OPERATIONS // 2 - 2)), last_term + 1)
        keys = [*map(self._get_index_key, terms), *map(self._get_marker_key, terms), self._root_key]
        await self._state.transact([(key, None) for key in keys])
        self._index_term, self.index, self._claim, self._obsolete_keys = 0, self._empty_index, None, []

    def create_handled_marker(self, key: MessageKey) -> Operation:
        """Return an operation for any transaction. It is an upsert, because a full Redis would apply a delete alone."""
        return create_upsert(self.get_blob_key(key), _Part(self._part_counts.get(key, 1)))

    def get_blob_key(self, key: MessageKey) -> str:
        return f"{self._root_key}-{key}"

    async def _claim_next_term(self) -> _TermRoot:
        """This is Lamport's splitter. Of the hosts that claim one term, each but the last finds the root changed.

        The last finds the term's marker if any other host could still win.
        """
        term = 1 + await self._find_last_term(await self._read_root())
        claim = _TermRoot(self._version, term, secrets.token_hex(4))
        await self._state.transact([create_upsert(self._root_key, claim)])
        if await self._state.get(self._get_marker_key(term)):
            raise SupersededError("another host has claimed the actor's messages")
        await self._state.transact([create_upsert(self._get_marker_key(term), {"term": term})])
        if await self._read_root() != claim or await self._read_snapshot(term - 1) != (self._index_term, self.index):
            raise SupersededError("another host has claimed or written the actor's messages")
        ended_terms = range(max(1, self._index_term), term)
        expired_terms = [each - RETAINED_TERM_COUNT for each in ended_terms if each > RETAINED_TERM_COUNT]
        self._obsolete_keys = [*map(self._get_index_key, ended_terms), *map(self._get_marker_key, expired_terms)]
        return claim

    async def _read_root(self) -> _TermRoot:
        root = await read_value(self._state, self._root_key, _TermRoot) or _TermRoot(self._version)
        check_format_version(self._root_key, root.version, self._version)
        return root

    async def _find_last_term(self, root: _TermRoot) -> int:
        term = root.term
        while term and await self._state.get(self._get_marker_key(term)):
            term += 1
        return max(0, term - 1)

    async def _read_snapshot(self, last_term: int) -> tuple[int, Index]:
        """Return the index with the highest term, which is authoritative, and that term."""
        for term in range(last_term, 0, -1):
            key, index_type = self._get_index_key(term), type(self._empty_index)
            if index := await read_value(self._state, key, index_type, is_expected=term == last_term):
                return term, index
        return 0, self._empty_index

    def _encode_blobs(self, puts: Mapping[MessageKey, bytes]) -> Iterator[Operation]:
        """Blobs are in base64, because Dapr would round their numbers when it encodes the value again."""
        for key, content in puts.items():
            offsets = range(0, len(content), MAX_PART_BYTES)
            if len(offsets) > 1:
                self._part_counts[key] = len(offsets)
            for part_key, offset in zip(self._list_part_keys(key), offsets, strict=True):
                yield create_upsert(part_key, _Part(len(offsets), content[offset : offset + MAX_PART_BYTES]))

    def _list_part_keys(self, key: MessageKey) -> list[str]:
        blob_key = self.get_blob_key(key)
        return [blob_key, *(f"{blob_key}-{part}" for part in range(1, self._part_counts.get(key, 1)))]

    def _get_index_key(self, term: int) -> str:
        return f"{self._root_key}-index-{term}"

    def _get_marker_key(self, term: int) -> str:
        return f"{self._root_key}-term-{term}"


def _split_into_transactions(operations: Iterable[Operation]) -> Iterator[list[Operation]]:
    transaction: list[Operation] = []
    byte_count = 0
    for key, value in operations:
        if len(transaction) == MAX_OPERATIONS or byte_count + len(value or b"") > MAX_TRANSACTION_BYTES:
            yield transaction
            transaction, byte_count = [], 0
        transaction.append((key, value))
        byte_count += len(value or b"")
    yield transaction
