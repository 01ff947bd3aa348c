"""The keys of stored messages."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class MessageKey(NamedTuple):
    """Each queue has a unique `series`, so no two messages ever have the same key."""

    series: str
    number: int

    def __str__(self) -> str:
        return f"{self.series}-{self.number}"


class KeyRange(NamedTuple):
    series: str
    first: int
    end: int
    """It is exclusive."""


class KeySet:
    """An ordered set that stores consecutive keys as one range, so that its size does not grow with the queue."""

    def __init__(self, ranges: Iterable[KeyRange] = ()) -> None:
        self._ranges = list(ranges)

    @property
    def ranges(self) -> tuple[KeyRange, ...]:
        return tuple(self._ranges)

    def __len__(self) -> int:
        return sum(end - first for _, first, end in self._ranges) if self._ranges else 0

    def __iter__(self) -> Iterator[MessageKey]:
        return (MessageKey(series, number) for series, first, end in self.ranges for number in range(first, end))

    def __contains__(self, key: MessageKey) -> bool:
        return self._find_range_index(key) is not None

    def add(self, key: MessageKey) -> None:
        if key not in self:
            self.append(key)

    def append(self, key: MessageKey) -> None:
        """Add a key that is not in the set, with no search for it."""
        first = key.number
        if self._ranges and (self._ranges[-1].series, self._ranges[-1].end) == key:
            first = self._ranges.pop().first
        self._ranges.append(KeyRange(key.series, first, key.number + 1))

    def discard(self, key: MessageKey) -> None:
        if (index := self._find_range_index(key)) is not None:
            series, first, end = self._ranges[index]
            remainders = KeyRange(series, first, key.number), KeyRange(series, key.number + 1, end)
            self._ranges[index : index + 1] = [each for each in remainders if each.first < each.end]

    def _find_range_index(self, key: MessageKey) -> int | None:
        for index, (series, first, end) in enumerate(self._ranges):
            if series == key.series and first <= key.number < end:
                return index
        return None
