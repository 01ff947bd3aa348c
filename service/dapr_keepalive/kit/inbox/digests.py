"""Recognises a CloudEvent that the broker delivers again."""

import hashlib
from collections import deque
from itertools import accumulate

import msgspec
from msgspec import Struct

from dapr_keepalive.kit.actors.operations import KeyValueState, Operation, check_format_version, read_value
from dapr_keepalive.kit.messages import Message

HEAD_KEY = "keepalive-digests"
VERSION = 6

DIGEST_BYTES = 12
DIGESTS_PER_SEGMENT = 128
MAX_SEGMENTS = 80

WINDOW_SECONDS = 300.0
MAX_GAP_SECONDS = 5.0
"""A longer time between two messages counts as this long, so that a stop or an outage does not expire the window."""

MIN_RECENT_DIGESTS = 100_000


def compute_digest(message: Message) -> bytes | None:
    """Return a digest of the topic, every attribute and the data, or None for a message that has no identity."""
    return hash_message(message) if message.attributes.get("id") else None


def hash_message(message: Message) -> bytes:
    header = msgspec.json.encode([*message.topic, message.content_type, message.attributes])
    digest = hashlib.blake2b(header, digest_size=DIGEST_BYTES)
    digest.update(message.data)
    return digest.digest()


class RecentDigests:
    """An in-memory set that keeps at least the last `MIN_RECENT_DIGESTS` keys, and at most twice as many."""

    def __init__(self) -> None:
        self._current: set[bytes] = set()
        self._previous: set[bytes] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self._current or key in self._previous

    def add(self, key: bytes) -> None:
        if len(self._current) >= MIN_RECENT_DIGESTS:
            self._previous, self._current = self._current, set()
        self._current.add(key)


class _Segment(Struct, frozen=True):
    digests: bytes = b""
    """Concatenated, oldest first."""
    seconds: float = 0
    """How much of the window's time it covers."""


class _Head(Struct, frozen=True):
    version: int = VERSION
    first: int = 0
    end: int = 0
    """The full segments in the window have the numbers from `first` up to, but not including, `end`."""
    current: _Segment = _Segment()


class DigestWindow:
    """The digests of the last messages that changed a worker's state. They are stored in that same state.

    Each transaction rewrites only the head. A full segment is written once, into a ring of `MAX_SEGMENTS` keys.
    `prepare_digest` and `commit_digest` require that `contains` has loaded the window.
    """

    def __init__(self, state: KeyValueState) -> None:
        self._state = state
        self._head = _Head()
        self._segments: deque[_Segment] = deque()
        self._is_loaded = False
        self._committed_at = 0.0

    def invalidate(self) -> None:
        """Call this when another host may have written the window, or a write has failed and may yet be applied."""
        self._is_loaded = False

    async def contains(self, digest: bytes) -> bool:
        if not self._is_loaded:
            await self._load_window()
        if digest in self._head.current.digests:
            return True
        return bool(self._segments) and any(digest in each.digests for each in self._segments)

    def prepare_digest(self, digest: bytes, now: float) -> list[Operation]:
        """Return the operations that add `digest`. After they succeed, pass the same arguments to `commit_digest`."""
        head, full_segment = self._append_digest(digest, now)
        operations: list[Operation] = [(HEAD_KEY, msgspec.json.encode(head))]
        if full_segment:
            operations.insert(0, (_get_segment_key(head.end - 1), msgspec.json.encode(full_segment)))
        return operations

    def commit_digest(self, digest: bytes, now: float) -> None:
        self._head, full_segment = self._append_digest(digest, now)
        self._committed_at = now
        if full_segment:
            self._segments.append(full_segment)
            while len(self._segments) > self._head.end - self._head.first:
                self._segments.popleft()

    async def erase(self) -> None:
        segment_count = min((await self._read_head()).end + 1, MAX_SEGMENTS)
        await self._state.transact([(key, None) for key in (*map(_get_segment_key, range(segment_count)), HEAD_KEY)])
        self._head, self._segments, self._is_loaded = _Head(), deque(), False

    def _append_digest(self, digest: bytes, now: float) -> tuple[_Head, _Segment | None]:
        """Return the next head, and the segment that `digest` fills, if it fills one."""
        head, gap_seconds = self._head, min(now - self._committed_at, MAX_GAP_SECONDS)
        current = _Segment(head.current.digests + digest, round(head.current.seconds + gap_seconds, 4))
        if len(current.digests) < DIGESTS_PER_SEGMENT * DIGEST_BYTES:
            return _Head(VERSION, head.first, head.end, current), None
        kept_count = _count_segments_to_keep([*self._segments, current])
        return _Head(VERSION, head.end + 1 - kept_count, head.end + 1), current

    async def _load_window(self) -> None:
        head = await self._read_head()
        if head != self._head:
            keys = map(_get_segment_key, range(head.first, head.end))
            segments = [await read_value(self._state, key, _Segment, is_expected=True) for key in keys]
            self._segments = deque(segment or _Segment() for segment in segments)
        self._head, self._is_loaded = head, True

    async def _read_head(self) -> _Head:
        head = await read_value(self._state, HEAD_KEY, _Head, is_expected=self._head != _Head()) or _Head()
        check_format_version(HEAD_KEY, head.version, VERSION)
        return head


def _count_segments_to_keep(segments: list[_Segment]) -> int:
    """Return how many of the newest segments it takes to cover `WINDOW_SECONDS`, up to `MAX_SEGMENTS`."""
    covered_seconds = accumulate(segment.seconds for segment in reversed(segments))
    return min(1 + sum(seconds < WINDOW_SECONDS for seconds in covered_seconds), len(segments), MAX_SEGMENTS)


def _get_segment_key(number: int) -> str:
    return f"{HEAD_KEY}-{number % MAX_SEGMENTS}"
