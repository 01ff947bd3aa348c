"""Plans the writes that keep a router's stored segments in step with its log.

A segment is never changed. It has messages, each with the subscribers that had not finished it, and the cursors that
had advanced since the previous write. Segments with little live content are merged into a new one, and then deleted.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct

from dapr_keepalive.kit.inbox.keys import KeyRange, KeySet, MessageKey
from dapr_keepalive.kit.router.log import LogEntry, MessageLog, create_entry

SEGMENT_BYTES = 512 << 10
MAX_UNSTORED_MESSAGES = 128
"""This many are written without delay, so that the broker can send more."""

CURSOR_DELAY_SECONDS = 0.5
MAX_CURSOR_DELAY_SECONDS = 3.0
"""Deliveries pause once a cursor is unwritten for this long, so that a repeat is within the deduplication window."""

MERGE_TIERS = (range(1, 16 << 10), range(16 << 10, SEGMENT_BYTES // 2))
"""Segments are merged once `SEGMENTS_PER_TIER` of them have a live size in one of these ranges."""

SEGMENTS_PER_TIER = 32
MAX_DELETES = 32
_BYTES_PER_CURSOR = 24


class JournalIndex(Struct, frozen=True):
    revision: int = 0
    segments: tuple[KeyRange, ...] = ()
    obsolete: tuple[KeyRange, ...] = ()
    """A later write deletes these segments, because a write that takes several transactions is not atomic."""
    next_key: MessageKey | None = None
    """The key of the next segment, which exists already if a write has failed between its transactions."""

    def list_unused_keys(self) -> list[MessageKey]:
        """Return the keys that may exist, but are not among `segments`."""
        return [*KeySet(self.obsolete), *([self.next_key] if self.next_key else [])]

    def begin_series(self, series: str) -> JournalIndex:
        """Return the first index of a new journal. No other journal may have used `series` for its keys."""
        obsolete = _compute_ranges(self.list_unused_keys())
        return JournalIndex(self.revision + 1, self.segments, obsolete, MessageKey(series, 0))


class StoredSegment(Struct, array_like=True):
    messages: list[tuple[int, float, int, bytes]]
    """The sequence, the time of receipt, the index in `token_lists`, and the payload."""
    token_lists: list[tuple[str, ...]]
    cursors: dict[str, int]


class JournalBatch(NamedTuple):
    puts: dict[MessageKey, bytes]
    deletes: list[MessageKey]
    journal_index: JournalIndex
    entries: list[LogEntry]


@dataclass(slots=True, eq=False)
class _LiveSegment:
    key: MessageKey
    entries: list[LogEntry] = field(default_factory=list)
    live_bytes: int = 0
    cursors: dict[str, int] = field(default_factory=dict)
    """It has only the cursors that no later segment has replaced."""

    @property
    def live_size(self) -> int:
        return self.live_bytes + _BYTES_PER_CURSOR * len(self.cursors)


class Journal:
    """A batch that is not confirmed is prepared again unchanged, so that a late write of it does no harm."""

    def __init__(
        self,
        log: MessageLog,
        tokens: Container[str],
        persist_delay_seconds: float,
        is_paused: Callable[[], bool],
    ) -> None:
        """`tokens` are the current subscribers. Call `restore_segments` first."""
        self.unconfirmed_batch: JournalBatch | None = None
        self._log = log
        self._is_paused = is_paused
        self._tokens = tokens
        self._persist_delay_seconds = persist_delay_seconds
        self._next_key: MessageKey | None = None
        self._segments: list[_LiveSegment] = []
        self._segments_by_cursor: dict[str, _LiveSegment] = {}
        self._obsolete_keys: list[MessageKey] = []
        self._revision = 0
        self._prepared_at = -math.inf
        self._dirty_since: float | None = None

    def restore_segments(self, index: JournalIndex, stored_segments: Mapping[MessageKey, StoredSegment]) -> None:
        """Fill the log, which must be empty. `index` is from `begin_series`, and must be stored."""
        self._revision, self._next_key = index.revision, index.next_key
        self._obsolete_keys = list(KeySet(index.obsolete))
        cursors: dict[str, int] = {}
        for key, stored in stored_segments.items():  # A later segment's cursor is never lower.
            self._segments.append(segment := _LiveSegment(key))
            self._assign_cursors(segment, stored.cursors)
            cursors |= stored.cursors
        for segment, stored in zip(self._segments, stored_segments.values(), strict=True):
            for sequence, received_at, list_index, payload in stored.messages:
                self._log.next_sequence = max(self._log.next_sequence, sequence + 1)
                tokens = (each for each in stored.token_lists[list_index] if each in self._tokens)
                if remaining_tokens := tuple(each for each in tokens if cursors.get(each, -1) < sequence):
                    _assign_entries(segment, [create_entry(sequence, payload, received_at, remaining_tokens)])
        for entry in sorted((entry for each in self._segments for entry in each.entries), key=attrgetter("sequence")):
            self._log.add_entry(entry)
        self._log.next_sequence = max(self._log.next_sequence, max(cursors.values(), default=-1) + 1)

    def record_progress(self, now: float) -> None:
        if self._log.dirty_cursors and self._dirty_since is None:
            self._dirty_since = now

    def is_overdue(self, now: float) -> bool:
        return self._dirty_since is not None and now - self._dirty_since > MAX_CURSOR_DELAY_SECONDS

    @property
    def write_due_at(self) -> float | None:
        log, due_times = self._log, list[float]()
        if self._is_paused():
            return None
        if self.unconfirmed_batch or len(log.unstored) >= MAX_UNSTORED_MESSAGES:
            return -math.inf
        if oldest := next(iter(log.unstored.values()), None):
            is_urgent = log.urgent_sequence in log.unstored
            due_times.append(-math.inf if is_urgent else oldest.received_at + self._persist_delay_seconds)
        if log.dirty_cursors or self._obsolete_keys:
            due_times.append(self._prepared_at + CURSOR_DELAY_SECONDS)
        return min(due_times, default=None)

    def prepare_batch(self, now: float) -> JournalBatch:
        if not self.unconfirmed_batch:
            self._prepared_at = now
            self.unconfirmed_batch = self._create_batch()
        return self.unconfirmed_batch

    def confirm_batch(self, batch: JournalBatch) -> None:
        self.unconfirmed_batch = None
        self._dirty_since = self._prepared_at if self._log.dirty_cursors else None
        for entry in batch.entries:
            entry.release_message()

    def _create_batch(self) -> JournalBatch:
        deletes, self._obsolete_keys = self._obsolete_keys[:MAX_DELETES], self._obsolete_keys[MAX_DELETES:]
        cursors, self._log.dirty_cursors = self._log.dirty_cursors, {}
        if not any(segment.live_bytes for segment in self._segments):  # No stored message needs a cursor.
            self._remove_segments(self._segments)
            cursors = {}
        merged = self._select_segments_to_merge()
        entries = [entry for segment in merged for entry in segment.entries if entry.remaining_count]
        entries += self._take_unstored_entries()
        cursors = {token: cursor for each in merged for token, cursor in each.cursors.items()} | cursors
        cursors = {token: cursor for token, cursor in cursors.items() if token in self._tokens}
        self._remove_segments(merged)
        puts = {}
        if entries or cursors:
            self._segments.append(segment := _LiveSegment(self._take_next_key()))
            _assign_entries(segment, entries)
            self._assign_cursors(segment, cursors)
            puts[segment.key] = self._encode_segment(segment)
        self._remove_segments([each for each in self._segments if not each.live_size])
        self._revision += 1
        segment_ranges = _compute_ranges(each.key for each in self._segments)
        index = JournalIndex(self._revision, segment_ranges, _compute_ranges(self._obsolete_keys), self._next_key)
        return JournalBatch(puts, deletes, index, entries)

    def _take_next_key(self) -> MessageKey:
        assert self._next_key is not None
        key, self._next_key = self._next_key, self._next_key._replace(number=self._next_key.number + 1)
        return key

    def _take_unstored_entries(self) -> list[LogEntry]:
        unstored, entries, byte_count = self._log.unstored, list[LogEntry](), 0
        while unstored and byte_count < SEGMENT_BYTES:
            entries.append(entry := unstored.popitem(last=False)[1])
            byte_count += entry.byte_count
        return entries

    def _select_segments_to_merge(self) -> list[_LiveSegment]:
        for tier in MERGE_TIERS:
            candidates = [each for each in self._segments if each.live_size in tier]
            if len(candidates) >= SEGMENTS_PER_TIER:
                selected, size = list[_LiveSegment](), 0
                for segment in islice(candidates, SEGMENTS_PER_TIER):
                    if size < SEGMENT_BYTES // 2:
                        selected.append(segment)
                        size += segment.live_size
                return selected
        return []

    def _remove_segments(self, segments: Iterable[_LiveSegment]) -> None:
        removed = dict.fromkeys(segments)
        for segment in removed:
            self._obsolete_keys.append(segment.key)
            for token in segment.cursors:
                del self._segments_by_cursor[token]
        self._segments = [each for each in self._segments if each not in removed]

    def _assign_cursors(self, segment: _LiveSegment, cursors: dict[str, int]) -> None:
        for token in cursors:
            if previous := self._segments_by_cursor.get(token):
                del previous.cursors[token]
            self._segments_by_cursor[token] = segment
        segment.cursors = dict(cursors)

    def _encode_segment(self, segment: _LiveSegment) -> bytes:
        list_indexes: dict[tuple[str, ...], int] = {}
        messages = []
        for entry in segment.entries:
            list_index = list_indexes.setdefault(self._log.list_remaining_tokens(entry), len(list_indexes))
            messages.append((entry.sequence, entry.received_at, list_index, entry.payload))
        return msgspec.msgpack.encode(StoredSegment(messages, list(list_indexes), segment.cursors))


def _assign_entries(segment: _LiveSegment, entries: Iterable[LogEntry]) -> None:
    for entry in entries:
        entry.segment = segment
        segment.entries.append(entry)
        segment.live_bytes += entry.byte_count


def _compute_ranges(keys: Iterable[MessageKey]) -> tuple[KeyRange, ...]:
    key_set = KeySet()
    for key in keys:
        key_set.append(key)
    return key_set.ranges
