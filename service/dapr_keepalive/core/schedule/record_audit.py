"""Compares what the roster says about one type's workers with what the workers themselves reply."""

import math
from dataclasses import dataclass
from itertools import chain, islice

from dapr_keepalive.core.model import Outcome, Reason, RosterOrigin, State, create_failure
from dapr_keepalive.core.schedule.health import TypeHealth
from dapr_keepalive.core.schedule.table import WorkerTable, find_rows

MAX_RECHECKS_PER_LOAD = 1000
RETENTION_SECONDS = 600.0
"""How long an unlisted worker is kept if no reply shows that it should be running."""

_MISSING_RECORD = "the actor finds no record of a Start, a Stop or a Delete"
_LOST_RECORD = "its record has disappeared from the roster, and nothing shows that it was stopped"


@dataclass(slots=True)
class _UnlistedWorker:
    expires_at: float
    is_record_lost: bool
    """There is evidence of data loss, so a reply that merely is not running does not prove a Stop."""
    ran_before_last_load: bool = False
    has_run: bool = False
    """It has replied that it runs since it became unlisted."""


class RecordAudit:
    """An *unlisted* worker has left the roster with no record of a Stop. It stays in the table until a reply explains
    that, so it is still probed and healed.

    After each load, the workers on which the roster and the replies disagree are Touched again.
    """

    def __init__(self, table: WorkerTable, health: TypeHealth, origin: RosterOrigin) -> None:
        self._table = table
        self._health = health
        self._origin = origin
        self._unlisted: dict[str, _UnlistedWorker] = {}
        self.unlisted_ids = self._unlisted.keys()
        self._stopped_but_listed: set[str] = set()
        self._recheck_row = 0

    @property
    def running_unlisted_ids(self) -> list[str]:
        """The workers that still run although their records are lost."""
        failing = self._health.failing
        return [
            actor_id for actor_id, worker in self._unlisted.items() if worker.is_record_lost and actor_id not in failing
        ]

    @property
    def has_stopped_but_listed(self) -> bool:
        """Whether a persisted roster still says running of a worker that had already replied that it is stopped."""
        return bool(self._stopped_but_listed)

    def record_absence(self, row: int, now: float, *, is_record_lost: bool) -> bool:
        """Record that a complete load did not contain this worker. Return whether to keep it in the table."""
        if worker := self._unlisted.get(actor_id := self._table.get_id(row)):
            worker.ran_before_last_load = worker.has_run
            return now < worker.expires_at
        may_be_running = self._was_running(row) or self._table.get_state(row) is State.PENDING
        if self._origin is RosterOrigin.DECLARED or not (is_record_lost or may_be_running):
            return False
        self._unlisted[actor_id] = _UnlistedWorker(now + RETENTION_SECONDS, is_record_lost)
        return True

    def remove_worker(self, actor_id: str) -> None:
        """Call this when a worker is in the roster again, or is removed from the table."""
        self._unlisted.pop(actor_id, None)
        self._stopped_but_listed.discard(actor_id)

    def select_rechecks(self, load_started_at: float) -> list[str]:
        """Return the workers to Touch after a load. Past the limit, successive calls rotate through them."""
        table, failing = self._table, self._health.failing
        without_record = (actor_id for actor_id in failing if failing[actor_id].outcome.reason is Reason.NO_RECORD)
        mask = table.create_mask(State.STOPPED)
        for actor_id in chain(self._unlisted, without_record):
            if (row := table.find_row(actor_id)) is not None:
                mask[row] = 1
        rotation = chain(find_rows(mask, 1, self._recheck_row), find_rows(mask, 1))
        rows = list(islice(rotation, min(mask.count(1), MAX_RECHECKS_PER_LOAD)))
        self._recheck_row = rows[-1] + 1 if rows else 0
        if self._origin is not RosterOrigin.DECLARED:
            stopped_rows = (row for row in rows if table.get_state(row) is State.STOPPED)
            self._stopped_but_listed = {
                table.get_id(row) for row in stopped_rows if table.get_since(row) < load_started_at
            }
        return list(map(table.get_id, rows))

    def review_outcome(self, actor_id: str, outcome: Outcome) -> Outcome:
        """Return `outcome`, or a `no_record` failure if it shows that a running worker has lost its record."""
        if outcome.is_recorded is False and (row := self._table.find_row(actor_id)) is not None:
            if self._origin is RosterOrigin.KIT_INDEX or actor_id in self._unlisted or self._was_running(row):
                if worker := self._unlisted.get(actor_id):
                    worker.expires_at = math.inf
                return create_failure(Reason.NO_RECORD, _MISSING_RECORD, host=outcome.host)
        elif (worker := self._unlisted.get(actor_id)) and worker.is_record_lost:
            is_unexplained = outcome.state in (State.STOPPED, State.REACHED) and not outcome.is_recorded
            if is_unexplained and not outcome.is_running:
                return create_failure(Reason.NO_RECORD, _LOST_RECORD, host=outcome.host)
        return outcome

    def record_success(self, actor_id: str, outcome: Outcome) -> bool:
        """Record a successful Touch. Return whether to keep the worker in the table."""
        if outcome.state is not State.STOPPED:
            self._stopped_but_listed.discard(actor_id)
        if not (worker := self._unlisted.get(actor_id)):
            return True
        if outcome.state is State.STOPPED or not (outcome.is_running or worker.is_record_lost):
            return False
        # One reply is not enough, because the load may have run between the two steps of a Stop or a Start.
        worker.is_record_lost |= worker.ran_before_last_load
        worker.has_run, worker.expires_at = True, math.inf
        return True

    def _was_running(self, row: int) -> bool:
        failing = self._health.failing.get(self._table.get_id(row))
        return failing.was_running if failing else self._table.get_state(row) in (State.LISTENING, State.BEHIND)
