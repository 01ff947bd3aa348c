"""Stores one type's workers as columns. A healthy worker takes its id and a few bytes, and no object."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import compress, repeat
from operator import contains

from dapr_keepalive.core.model import State

_STATES = (None, *State)
_STATE_CODES = {state: code for code, state in enumerate(_STATES)}
_MAX_HOSTS = 255


class WorkerTable:
    """A worker keeps its row until it is removed. A free row has no id and no state, and is reused first.

    A host is known only while it has a worker. The host is None if a reply names none, or 255 hosts are already known.
    """

    def __init__(self) -> None:
        self._rows: dict[str, int] = {}
        self._ids: list[str] = []
        self._state = bytearray()
        self._since = array("d")
        self._host = bytearray()
        self._was_fast = bytearray()
        self._free_rows = array("I")
        self._host_codes: dict[str | None, int] = {None: 0}
        self._host_names: dict[int, str | None] = {0: None}
        self._host_sizes: Counter[str] = Counter()
        self.find_row = self._rows.get

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def add_workers(self, ids: list[str], now: float) -> list[int]:
        """Add `ids`, which must be new and distinct, and return their rows."""
        if (missing_count := len(ids) - len(self._free_rows)) > 0:
            self._free_rows.extend(reversed(range(self.row_count, self.row_count + missing_count)))
            self._ids += [""] * missing_count
            self._since += array("d", [math.inf]) * missing_count
            for column in (self._state, self._host, self._was_fast):
                column.extend(bytes(missing_count))
        rows, pending = [self._free_rows.pop() for _ in ids], _STATE_CODES[State.PENDING]
        for actor_id, row in zip(ids, rows, strict=True):
            self._rows[actor_id] = row
            self._ids[row], self._state[row], self._since[row] = actor_id, pending, now
        return rows

    def remove_row(self, row: int) -> None:
        del self._rows[self._ids[row]]
        self._set_host(row, None)
        self._ids[row], self._state[row] = "", _STATE_CODES[None]
        self._since[row], self._was_fast[row] = math.inf, False
        self._free_rows.append(row)

    def record_success(self, row: int, state: State, host: str | None, *, was_fast: bool, now: float) -> None:
        self._state[row], self._since[row], self._was_fast[row] = _STATE_CODES[state], now, was_fast
        if host or self._host[row]:
            self._set_host(row, host)

    def record_failure(self, row: int, host: str | None) -> None:
        self._state[row], self._was_fast[row] = _STATE_CODES[State.FAILING], False
        self._set_host(row, host)

    def _set_host(self, row: int, host: str | None) -> None:
        if host == (old_host := self.get_host(row)):
            return
        if old_host:
            self._host_sizes[old_host] -= 1
            if not self._host_sizes[old_host]:
                del self._host_sizes[old_host], self._host_names[self._host_codes.pop(old_host)]
        if host not in self._host_codes and len(self._host_sizes) < _MAX_HOSTS:
            code = next(code for code in range(_MAX_HOSTS + 1) if code not in self._host_names)
            self._host_codes[host], self._host_names[code] = code, host
        self._host[row] = self._host_codes.get(host, 0)
        if host and self._host[row]:
            self._host_sizes[host] += 1

    def get_id(self, row: int) -> str:
        return self._ids[row]

    def get_state(self, row: int) -> State | None:
        return _STATES[self._state[row]]

    def get_host(self, row: int) -> str | None:
        return self._host_names[self._host[row]]

    def find_host(self, actor_id: str) -> str | None:
        return self.get_host(self._rows[actor_id]) if actor_id in self._rows else None

    def get_since(self, row: int) -> float:
        """Return the time of the worker's last successful Touch, or the time when it was added if it has had none."""
        return self._since[row]

    def was_fast(self, row: int) -> bool:
        return bool(self._was_fast[row])

    @property
    def row_count(self) -> int:
        """The length of each column, which includes free rows."""
        return len(self._ids)

    @property
    def host_sizes(self) -> Mapping[str, int]:
        """The number of workers on each named host."""
        return self._host_sizes

    @property
    def oldest_since(self) -> float:
        return min(self._since, default=math.inf)

    def count_state(self, state: State) -> int:
        return self._state.count(_STATE_CODES[state])

    def find_rows_by_id(self, ids: Set[str]) -> list[int]:
        """Return the rows of those `ids` that are in the table, in any order."""
        return [self._rows[actor_id] for actor_id in self._rows.keys() & ids]

    def find_rows_with_id_length(self, mask: bytearray, length: int) -> list[int]:
        ids = self._ids
        return [row for row in compress(range(len(mask)), mask) if len(ids[row]) == length]

    def iter_host_rows(self, host: str | None, start: int = 0) -> Iterator[int]:
        return find_rows(self._host, self._host_codes[host], start)

    def iter_scattered_rows(self) -> Iterator[int]:
        """Yield each row once, in an order in which any short run is spread evenly over the table."""
        row_count = self.row_count
        stride = max(1, round(row_count * 0.618))
        while row_count and math.gcd(stride, row_count) != 1:
            stride += 1
        for step in range(0, row_count * stride, stride):
            yield step % row_count

    def create_mask(self, *states: State, host: str | None = None, only_ids: Iterable[str] | None = None) -> bytearray:
        """Return one byte for each row: 1 if the worker is in one of `states`, on `host`, and in `only_ids`."""
        mask = self._state.translate(bytes(state in states for state in _STATES).ljust(256, b"\0"))
        if host:
            mask = intersect_masks(
                mask, self._host.translate(bytes(code == self._host_codes.get(host) for code in range(256)))
            )
        if only_ids is not None:
            id_mask = bytearray(self.row_count)
            for actor_id in only_ids:
                id_mask[self._rows[actor_id]] = 1
            mask = intersect_masks(mask, id_mask)
        return mask

    def create_search_mask(self, search: str, *, ignore_case: bool = False) -> bytearray:
        """Return one byte for each row: 1 if the id contains `search`. The whole loop runs in C."""
        ids, search = (map(str.casefold, self._ids), search.casefold()) if ignore_case else (self._ids, search)
        return bytearray(map(contains, ids, repeat(search)))


def intersect_masks(first: bytearray, second: bytearray) -> bytearray:
    """Return the bitwise AND of two row masks."""
    return bytearray((int.from_bytes(first) & int.from_bytes(second)).to_bytes(len(first)))


def find_rows(column: bytearray, value: int, start: int = 0) -> Iterator[int]:
    """Yield the index of each byte of `column` that equals `value`. `column` may change between steps."""
    while (row := column.find(value, start)) >= 0:
        yield row
        start = row + 1
