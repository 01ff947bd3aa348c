"""The messages that a router has matched, and that some subscriber has not finished."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

MAX_LOG_BYTES = 128 << 20
"""It limits the sum of `LogEntry.byte_count`, which estimates the memory that the log uses."""

_ENTRY_OVERHEAD_BYTES, _BYTES_PER_TOKEN = 200, 16


class StoredBytes(Protocol):
    live_bytes: int


class LogEntry(Struct, eq=False):
    sequence: int
    payload: bytes
    """It is emptied once every subscriber has finished the message."""
    received_at: float
    tokens: tuple[str, ...]
    remaining_count: int
    byte_count: int
    release: Callable[[], None] | None = None
    """It acknowledges the message. It is None once it has been called."""
    segment: StoredBytes | None = None
    """The segment that holds the message, or will once its write is confirmed."""

    def release_message(self) -> None:
        release, self.release = self.release, None
        if release:
            release()


@dataclass(slots=True)
class SubscriberBacklog:
    entries: deque[LogEntry] = field(default_factory=deque)
    byte_count: int = 0
    delivered_count: int = 0
    """The eviction policy resets it for each measurement of the subscriber's rate."""


class MessageLog:
    """It maintains these invariants:

    - A message is released only after all its subscribers have finished it, or after a write of it is confirmed.
    - Each backlog is in order of sequence, and none is empty.
    - A subscriber's progress through stored messages is in `dirty_cursors` until the journal takes it.
    """

    def __init__(self) -> None:
        self.backlogs: dict[str, SubscriberBacklog] = {}
        self.unstored: OrderedDict[int, LogEntry] = OrderedDict()
        self.dirty_cursors: dict[str, int] = {}
        """The sequence of the last message that each subscriber has finished."""
        self.next_sequence = 0
        self.byte_count = 0
        self.urgent_sequence = -1
        """The last message to be added behind a stored one. Waiting for its subscriber would not avoid its write."""

    @property
    def is_full(self) -> bool:
        return self.byte_count >= MAX_LOG_BYTES

    def append_message(
        self, payload: bytes, received_at: float, tokens: tuple[str, ...], release: Callable[[], None]
    ) -> list[str]:
        """Return the tokens that had no backlog."""
        entry = create_entry(self.next_sequence, payload, received_at, tokens)
        entry.release, self.unstored[entry.sequence] = release, entry
        return self.add_entry(entry)

    def add_entry(self, entry: LogEntry) -> list[str]:
        """Return the tokens that had no backlog. `entry` must follow every entry that was added before it."""
        self.next_sequence = max(self.next_sequence, entry.sequence + 1)
        self.byte_count += entry.byte_count
        new_tokens = []
        for token in entry.tokens:
            if not (backlog := self.backlogs.get(token)):
                backlog = self.backlogs[token] = SubscriberBacklog()
                new_tokens.append(token)
            elif backlog.entries[0].segment:
                self.urgent_sequence = entry.sequence
            backlog.entries.append(entry)
            backlog.byte_count += len(entry.payload)
        return new_tokens

    def advance_cursor(self, token: str, sequence: int) -> int:
        """Mark the subscriber's messages up to and including `sequence` as finished. Return how many there were."""
        if not (backlog := self.backlogs.get(token)):
            return 0
        entries, previous_length = backlog.entries, len(backlog.entries)
        while entries and entries[0].sequence <= sequence:
            entry = entries.popleft()
            backlog.byte_count -= len(entry.payload)
            if entry.segment:
                self.dirty_cursors[token] = entry.sequence
            entry.remaining_count -= 1
            if not entry.remaining_count:
                entry.release_message()
                self._remove_entry(entry)
        if not entries:
            del self.backlogs[token]
        return previous_length - len(entries)

    def discard_unstored(self) -> None:
        """Forget the unstored messages without releasing them."""
        for entry in reversed(list(self.unstored.values())):
            for token in self.list_remaining_tokens(entry):
                backlog = self.backlogs[token]
                backlog.byte_count -= len(backlog.entries.pop().payload)
                if not backlog.entries:
                    del self.backlogs[token]
            self._remove_entry(entry)

    def list_remaining_tokens(self, entry: LogEntry) -> tuple[str, ...]:
        if entry.remaining_count == len(entry.tokens):
            return entry.tokens
        backlogs, sequence = self.backlogs, entry.sequence
        return tuple(
            each for each in entry.tokens if each in backlogs and backlogs[each].entries[0].sequence <= sequence
        )

    def _remove_entry(self, entry: LogEntry) -> None:
        self.byte_count -= entry.byte_count
        self.unstored.pop(entry.sequence, None)
        if entry.segment:
            entry.segment.live_bytes -= entry.byte_count
        entry.payload, entry.tokens, entry.remaining_count = b"", (), 0


def create_entry(sequence: int, payload: bytes, received_at: float, tokens: tuple[str, ...]) -> LogEntry:
    byte_count = len(payload) + _ENTRY_OVERHEAD_BYTES + _BYTES_PER_TOKEN * len(tokens)
    return LogEntry(sequence, payload, received_at, tokens, len(tokens), byte_count)
