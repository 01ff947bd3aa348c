"""Tracks which workers of one type are *dirty*, which means that they need a Touch.

Marking every worker dirty takes constant time: it starts a new *generation*. A worker is dirty until it has had an
attempt in the newest generation, and a *scan* of the table finds those workers. Only requested, requeued and suspect
workers are queued by id.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum, auto

from msgspec import Struct

from dapr_keepalive.core.model import State
from dapr_keepalive.core.schedule.table import WorkerTable

_MAX_ROWS_PER_CALL = 2000
"""After skipping this many rows, `dequeue_next` returns control to the caller, which must call it again."""


class TouchTrigger(IntEnum):
    REQUEST = auto()
    """A probe or a poke requested the Touch."""
    LOST_HOST = auto()
    SCAN = auto()
    REQUEUE = auto()
    """The Touch is a retry, or the worker became dirty while it was being processed."""
    SUSPECT = auto()
    """The Touch is likely to hang, so such Touches share a few slots."""
    TRIAL = auto()


class Ticket(Struct, frozen=True, gc=False):
    """A ticket permits one Touch of one worker."""

    id: str
    trigger: TouchTrigger
    generations: range
    """The generations in which this is the worker's first attempt."""
    is_requested: bool


class TouchQueue:
    """A worker is in `processing` from its ticket until `mark_done`, and gets no second ticket during that time.

    A worker that is enqueued several times gets one Touch. If it is being processed, that follows `mark_done`.
    """

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        self._generation = 0
        self._attempted_generations = array("I")
        """For each row, the newest generation in which the worker has had an attempt."""
        self._processing: set[str] = set()
        self.processing: Collection[str] = self._processing
        self._requested: OrderedDict[str, None] = OrderedDict()
        self._requeued: OrderedDict[str, None] = OrderedDict()
        self._suspects: OrderedDict[str, None] = OrderedDict()
        self._scans: deque[tuple[TouchTrigger, Iterator[int]]] = deque()
        self._was_last_requested = False

    def register_rows(self, rows: list[int]) -> None:
        """Exclude new workers from all existing generations. They are dirty because they are pending."""
        self._attempted_generations += array("I", [0]) * (self._table.row_count - len(self._attempted_generations))
        for row in rows:
            self._attempted_generations[row] = self._generation

    def enqueue_worker(self, actor_id: str, *, is_requested: bool = False) -> None:
        if is_requested:
            self._requested[actor_id] = None
        elif actor_id not in self._processing:
            self._requeued[actor_id] = None

    def enqueue_all(self, first_host: str | None = None) -> int:
        """Mark every worker dirty, and return the new generation."""
        self._generation += 1
        if 0 < self._table.host_sizes.get(first_host or "", 0) < len(self._table):
            self._scans.appendleft((TouchTrigger.LOST_HOST, self._table.iter_host_rows(first_host)))
        self.start_scan()
        return self._generation

    def start_scan(self) -> None:
        """Queue a scan. A running scan finishes first, so no worker waits for more than one."""
        if sum(trigger is TouchTrigger.SCAN for trigger, _ in self._scans) < 2:
            self._scans.append((TouchTrigger.SCAN, self._table.iter_scattered_rows()))

    def dequeue_next(self, is_suspect: Callable[[str], bool] | None, *, include_suspects: bool) -> Ticket | None:
        """Alternate between requested workers and the rest, so that under a rate limit neither group starves."""
        requested_id = self.peek_requested_id() if self._requested else None
        self._was_last_requested = requested_id is not None and not self._was_last_requested
        if requested_id and self._was_last_requested:
            return self.dequeue_worker(requested_id, TouchTrigger.REQUEST)
        for _ in range(_MAX_ROWS_PER_CALL):
            if self._scans:
                trigger, rows = self._scans[0]
                if (row := next(rows, None)) is None:
                    self._scans.popleft()
                actor_id = self._table.get_id(row) if row is not None and self.is_dirty(row) else ""
            elif self._requeued:
                actor_id, trigger = self._requeued.popitem(last=False)[0], TouchTrigger.REQUEUE
            else:
                break
            if actor_id and actor_id not in self._processing:
                if not (is_suspect and is_suspect(actor_id)):
                    return self.dequeue_worker(actor_id, trigger)
                self._suspects[actor_id] = None
        if include_suspects and self._suspects:
            return self.dequeue_worker(next(iter(self._suspects)), TouchTrigger.SUSPECT)
        return self.dequeue_worker(requested_id, TouchTrigger.REQUEST) if requested_id else None

    def dequeue_worker(self, actor_id: str, trigger: TouchTrigger) -> Ticket:
        self._processing.add(actor_id)
        return Ticket(actor_id, trigger, *self.mark_clean(actor_id))

    def mark_done(self, actor_id: str) -> None:
        self._processing.remove(actor_id)
        if (row := self._table.find_row(actor_id)) is not None and self.is_dirty(row):
            self.enqueue_worker(actor_id)

    def mark_clean(self, actor_id: str) -> tuple[range, bool]:
        """Return the generations that waited for the worker and whether it was requested, and clear both."""
        row, is_requested = self._table.find_row(actor_id), actor_id in self._requested
        assert row is not None
        if is_requested or self._requeued or self._suspects:
            for waiting_ids in (self._requested, self._requeued, self._suspects):
                waiting_ids.pop(actor_id, None)
        generations = range(self._attempted_generations[row] + 1, self._generation + 1)
        self._attempted_generations[row] = self._generation
        return generations, is_requested

    def clear_unrequested(self) -> None:
        for collection in (self._scans, self._requeued, self._suspects):
            collection.clear()

    def has_work(self, *, include_suspects: bool) -> bool:
        return bool(self._scans or self._requeued or self.peek_requested_id() or (include_suspects and self._suspects))

    def peek_requested_id(self) -> str | None:
        return next((actor_id for actor_id in self._requested if actor_id not in self._processing), None)

    def is_dirty(self, row: int) -> bool:
        state = self._table.get_state(row)
        return state is not None and (self._attempted_generations[row] < self._generation or state is State.PENDING)

    def iter_waiting_ids(self, generation: int) -> Iterator[str]:
        rows = (row for row, attempted in enumerate(self._attempted_generations) if attempted < generation)
        return filter(None, map(self._table.get_id, rows))
