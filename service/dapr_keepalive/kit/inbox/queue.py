"""One worker's waiting and failed messages, and the writes that keep its inbox in step with them."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple, Protocol

from msgspec import Struct

from dapr_keepalive.kit.inbox.keys import KeySet, MessageKey
from dapr_keepalive.kit.inbox.records import AbsentRecord, InboxIndex, MessageRecord, WriteBatch
from dapr_keepalive.kit.messages import Message

PERSIST_DELAY_SECONDS = 0.25
"""A message that has waited this long is stored, so that it can be acknowledged."""

MAX_CACHED_BYTES = 4 << 20
"""A queue keeps this much of its stored messages in memory."""

READ_AHEAD_COUNT = 32
MAX_PUTS, MAX_PUT_BYTES, MAX_BATCH_KEYS = 64, 512 << 10, 96
"""One batch fits one transaction, unless a single message is larger."""

AckCallback = Callable[[], None]


class QueueLimits(NamedTuple):
    max_messages: int
    max_bytes: int


class QueueEntry(Struct, eq=False):
    key: MessageKey
    byte_count: int
    received_at: float
    message: Message | None = None
    """It is None while the message is only in the inbox."""
    ack_callbacks: list[AckCallback] = []
    may_be_stored: bool = False
    is_restored: bool = False
    """Whether the entry was loaded from the inbox rather than received by this queue."""
    digest: bytes | None = None
    """It is None if the message has no identity, or if the entry is restored."""


class MessageQueue:
    """It maintains these invariants:

    - A message is acknowledged only after it is handled, or after a write of it is confirmed.
    - The head is the oldest message, and every stored message is older than every unstored one.
    - A key is deleted only after its message is handled or discarded, or a write of its failed copy is confirmed.
    """

    def __init__(self, series: str, limits: QueueLimits) -> None:
        self.failed_keys = KeySet()
        self.persist_delay_seconds = PERSIST_DELAY_SECONDS
        self._limits = limits
        self._new_keys = (MessageKey(series, number) for number in count())
        self._new_failed_keys = (MessageKey(f"{series}f", number) for number in count())
        self._stored: OrderedDict[MessageKey, QueueEntry] = OrderedDict()
        self._unstored: OrderedDict[MessageKey, QueueEntry] = OrderedDict()
        self._taken: dict[MessageKey, QueueEntry] = {}
        self._unwritten_failures: dict[MessageKey, tuple[QueueEntry, MessageRecord]] = {}
        """The key of each is that of its failed copy."""
        self._entries_by_digest: dict[bytes, QueueEntry] = {}
        self._redelivery_count = 0
        """The callbacks beyond each entry's first count toward the limit, so that an outage cannot add ever more."""
        self._pending_deletes: dict[MessageKey, None] = {}
        self._indexed_keys = KeySet()
        """The next index lists these keys as waiting, before that batch's own puts and deletes."""
        self._byte_count = 0
        self._revision = 0
        self._is_index_stale = False

    def __len__(self) -> int:
        return len(self._stored) + len(self._unstored)

    @property
    def head(self) -> QueueEntry | None:
        return next(iter((self._stored or self._unstored).values()), None)

    @property
    def has_stored_messages(self) -> bool:
        return bool(self._stored)

    @property
    def failed_count(self) -> int:
        """It includes the failures that are not written yet."""
        return len(self.failed_keys) + len(self._unwritten_failures)

    @property
    def utilization(self) -> float:
        """It is 1 at either limit."""
        message_count = len(self) + len(self._taken) + self._redelivery_count
        return max(message_count / self._limits.max_messages, self._byte_count / self._limits.max_bytes)

    def get_waiting_seconds(self, now: float) -> float:
        return max(0, now - head.received_at) if (head := self.head) else 0

    def is_stored(self, key: MessageKey) -> bool:
        return key in self._stored

    def has_digest(self, digest: bytes | None) -> bool:
        return digest in self._entries_by_digest

    def iter_unacknowledged(self) -> Iterator[QueueEntry]:
        """Yield the oldest first."""
        failures = (entry for entry, _ in self._unwritten_failures.values() if entry.ack_callbacks)
        return chain(failures, self._unstored.values())

    def list_stored_keys(self) -> list[MessageKey]:
        return [*self._stored, *(key for key, each in self._taken.items() if each.may_be_stored), *self.failed_keys]

    # Adding and removing messages

    def add(
        self, message: Message, byte_count: int, acknowledge: AckCallback, now: float, digest: bytes | None = None
    ) -> None:
        """A redelivery of a message that is still in the queue shares that message's entry."""
        if not (digest and (entry := self._entries_by_digest.get(digest))):
            entry = QueueEntry(next(self._new_keys), byte_count, now, message, [acknowledge], digest=digest)
            self._unstored[entry.key] = entry
            self._byte_count += byte_count
            if digest:
                self._entries_by_digest[digest] = entry
        elif entry.ack_callbacks:
            entry.ack_callbacks.append(acknowledge)
            self._redelivery_count += 1
        else:
            acknowledge()

    def take_head(self) -> None:
        """Mark the head as in progress until `mark_handled` or `return_taken`. It is not written meanwhile."""
        key, entry = (self._stored or self._unstored).popitem(last=False)
        self._taken[key] = entry

    def return_taken(self) -> None:
        while self._taken:
            key, entry = self._taken.popitem()
            entries = self._unstored if entry.ack_callbacks else self._stored
            entries[key] = entry
            entries.move_to_end(key, last=False)

    def mark_handled(self, key: MessageKey) -> None:
        if entry := self._remove_entry(key):
            self._complete_entry(entry)

    def mark_failed(self, key: MessageKey, record: MessageRecord) -> None:
        if entry := self._remove_entry(key):
            self._unwritten_failures[next(self._new_failed_keys)] = entry, record

    def add_failed(self, record: MessageRecord) -> None:
        """Keep a failed message that was never in the queue."""
        key = next(self._new_failed_keys)
        self._unwritten_failures[key] = QueueEntry(key, 0, record.at), record

    def mark_handed_off(self, entry: QueueEntry) -> None:
        """Remove an entry that the actor's current host has stored.

        If this queue has stored it meanwhile, the actor has returned here, and this may be the only stored copy.
        """
        if entry.ack_callbacks:
            self._unwritten_failures = {
                key: each for key, each in self._unwritten_failures.items() if each[0] is not entry
            }
            self._remove_entry(entry.key)
            self._complete_entry(entry)

    def discard_failed(self, key: MessageKey) -> None:
        self.failed_keys.discard(key)
        self._pending_deletes[key] = None

    def discard_all(self) -> None:
        self.return_taken()
        failures = (entry for entry, _ in self._unwritten_failures.values())
        for entry in [*self._stored.values(), *self._unstored.values(), *failures]:
            self._remove_entry(entry.key)
            self._complete_entry(entry)
        for key in (*self._unwritten_failures, *self.failed_keys):
            self.discard_failed(key)
        self._unwritten_failures.clear()

    # Writing the inbox

    @property
    def write_due_at(self) -> float | None:
        """It is None if there is nothing to write."""
        is_behind_inbox = bool(self._stored and self._unstored)
        if is_behind_inbox or self._pending_deletes or self._unwritten_failures or self._is_index_stale:
            return -math.inf
        return head.received_at + self.persist_delay_seconds if self._unstored and (head := self.head) else None

    @property
    def max_batch_count(self) -> int:
        """At most this many batches are needed to write everything that is unwritten now."""
        return 1 + len(self._unstored) + len(self._unwritten_failures) + len(self._pending_deletes)

    def prepare_batch(self, now: float) -> WriteBatch:
        """Return the next write. Call `confirm_batch` once the store has confirmed it."""
        waiting_keys, failed_keys = KeySet(self._indexed_keys.ranges), KeySet(self.failed_keys.ranges)
        puts = {key: record for key, (_, record) in islice(self._unwritten_failures.items(), 1)}
        for key in puts:
            failed_keys.add(key)
        if (head := self.head) and (self._stored or now >= head.received_at + self.persist_delay_seconds):
            for entry in take_entries(self._unstored.values(), MAX_PUTS, MAX_PUT_BYTES):
                assert entry.message is not None
                entry.may_be_stored = True
                puts[entry.key] = MessageRecord(entry.message, entry.received_at)
                waiting_keys.add(entry.key)
        deletes = list(islice(self._pending_deletes, MAX_BATCH_KEYS - len(puts)))
        for key in deletes:
            waiting_keys.discard(key)
        self._revision += 1
        oldest_at = head.received_at if head else 0
        index = InboxIndex(self._revision, waiting_keys.ranges, failed_keys.ranges, self._byte_count, oldest_at)
        return WriteBatch(puts, deletes, index)

    def confirm_batch(self, batch: WriteBatch) -> None:
        self._indexed_keys = KeySet(batch.index.waiting)
        self._is_index_stale = False
        for key in batch.deletes:
            del self._pending_deletes[key]
        for key in batch.puts:
            if failure := self._unwritten_failures.pop(key, None):
                self.failed_keys.add(key)
                self._complete_entry(failure[0])
            elif entry := self._unstored.pop(key, None):
                self._stored[key] = entry
                self._acknowledge_entry(entry)
                if self._byte_count > MAX_CACHED_BYTES:
                    entry.message = None

    # Reading the inbox

    def restore_index(self, index: InboxIndex) -> None:
        """Replace the stored entries with those in `index`. The unacknowledged entries stay, behind them."""
        self.return_taken()
        self._revision = index.revision
        self._indexed_keys, self.failed_keys = KeySet(index.waiting), KeySet(index.failed)
        for key in self._unstored:
            self._indexed_keys.discard(key)
        for key in chain(self._pending_deletes, self._unwritten_failures):
            self.failed_keys.discard(key)
        finished_keys = self._pending_deletes.keys() | {entry.key for entry, _ in self._unwritten_failures.values()}
        keys = [key for key in self._indexed_keys if key not in finished_keys]
        mean_bytes = index.size // max(1, len(keys))
        entries = (QueueEntry(key, mean_bytes, index.since, may_be_stored=True, is_restored=True) for key in keys)
        self._stored = OrderedDict((entry.key, entry) for entry in entries)
        self._entries_by_digest = {entry.digest: entry for entry in self.iter_unacknowledged() if entry.digest}
        self._byte_count = mean_bytes * len(keys) + sum(entry.byte_count for entry in self._unstored.values())

    def list_keys_to_read(self) -> list[MessageKey]:
        """Return the keys near the head whose messages are only in the inbox."""
        entries = take_entries(self._stored.values(), READ_AHEAD_COUNT, MAX_CACHED_BYTES)
        return [entry.key for entry in entries if not entry.message]

    def restore_record(self, key: MessageKey, record: MessageRecord | AbsentRecord) -> None:
        if not (entry := self._stored.get(key)):
            return
        if isinstance(record, MessageRecord):
            entry.message, entry.received_at = record.message, record.at
        elif record is AbsentRecord.HANDLED:
            self.mark_handled(key)
        else:  # The key is not deleted, because the host that failed to write it may still do so.
            self._remove_entry(key)
            self._entries_by_digest.pop(entry.digest or b"", None)
            self._indexed_keys.discard(key)
            self._is_index_stale = True

    def _remove_entry(self, key: MessageKey) -> QueueEntry | None:
        if entry := self._stored.pop(key, None) or self._unstored.pop(key, None) or self._taken.pop(key, None):
            self._byte_count -= entry.byte_count
        return entry

    def _complete_entry(self, entry: QueueEntry) -> None:
        self._acknowledge_entry(entry)
        if entry.digest:
            self._entries_by_digest.pop(entry.digest, None)
        if entry.may_be_stored:
            self._pending_deletes[entry.key] = None

    def _acknowledge_entry(self, entry: QueueEntry) -> None:
        self._redelivery_count -= max(0, len(entry.ack_callbacks) - 1)
        while entry.ack_callbacks:
            entry.ack_callbacks.pop()()


class _Sized(Protocol):
    byte_count: int


def take_entries[Entry: _Sized](entries: Iterable[Entry], max_count: int, max_bytes: int) -> Iterator[Entry]:
    """Yield the first entries that fit both limits, and at least one."""
    for index, entry in enumerate(islice(entries, max_count)):
        if (max_bytes := max_bytes - entry.byte_count) < 0 and index:
            return
        yield entry
