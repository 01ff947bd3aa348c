"""Applies one load of the roster batch by batch, so that two rosters are never in memory at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dapr_keepalive.core.model import RosterOrigin, State, WorkerId
from dapr_keepalive.core.roster.classify import MISSING, Classifier, Rules, Skip, SkipReason
from dapr_keepalive.core.roster.records import Batch, ReadFailure
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.schedule.table import find_rows
from dapr_keepalive.core.text import format_counts, truncate_text

MAX_TYPES = 1000
MAX_NAMED_PROBLEMS = 10
MIN_WORKERS_FOR_DATA_LOSS = 2

_TOO_MANY_TYPES = Skip(SkipReason.MALFORMED, f"the roster already has the limit of {MAX_TYPES} actor types")
_SEEN, _UNSEEN, _POSSIBLY_UNREAD = range(3)


@dataclass
class LoadSummary:
    records: int = 0
    workers: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    status_values: dict[str, int] = field(default_factory=dict)
    routing_values: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """The first few bad records, each with its key or number."""
    doubts: list[str] = field(default_factory=list)
    """Evidence that the settings do not fit the records, each with the setting to change."""
    error: str | None = None
    """It is set if any part of the load failed."""
    failed: bool = False
    """Whether the load failed as a whole."""


class SkippedRecord(NamedTuple):
    actor_type: str
    id: str
    """The type and the id are each empty if the record does not have one."""
    reason: SkipReason
    problem: str


class RosterLoad:
    """Removes a worker only if its record says so, or if the load ends without it and no record was unreadable."""

    def __init__(
        self,
        scheduler: Scheduler,
        rules: Rules,
        tracked_workers: Sequence[WorkerId] | None = (),
        *,
        follows_failure: bool = False,
    ) -> None:
        """The load records why any of `tracked_workers` was skipped. None tracks every worker.

        `follows_failure` says that the previous load failed, as it does while a store restarts.
        """
        self.summary = LoadSummary()
        self._scheduler = scheduler
        self._rules = rules
        self._may_show_data_loss = follows_failure or scheduler.origin is RosterOrigin.STORE_KEYS
        self._classifier = Classifier(rules)
        self._tracked_ids = None if tracked_workers is None else {worker.id for worker in tracked_workers}
        self.skipped_records: list[SkippedRecord] = []
        self.stopped_type_names: set[str] = set()
        """The types of the records that are skipped as not running."""
        self._row_marks = {actor_type: actor_type.table.create_mask(*State) for actor_type in scheduler.types.values()}
        """For each row, whether this load has contained its worker."""
        self._known_counts = Counter({actor_type: len(actor_type.table) for actor_type in self._row_marks})
        self._skip_counts: Counter[str] = Counter()
        self._unread_count = 0
        self._first_read_problem = ""
        self._has_unread_without_id = self._has_mismatched_keys = False

    def apply_batch(self, batch: Batch, now: float) -> None:
        running_ids: defaultdict[ActorType, list[str]] = defaultdict(list)
        skipped: list[tuple[str, str, Skip | ReadFailure, str | int]] = []
        types, key_ids = self._scheduler.types, batch.ids
        for index, (type_name, actor_id, skip) in enumerate(self._classifier.classify_batch(batch)):
            if not skip and (actor_type := types.get(type_name) or self._add_type(type_name)):
                running_ids[actor_type].append(actor_id)
                if key_ids and key_ids[index] != actor_id:
                    self._has_mismatched_keys = True
            else:
                skipped.append((type_name, actor_id, skip or _TOO_MANY_TYPES, batch.origins[index]))
        # Running workers are added first, so that a duplicate record that says stopped does not remove one.
        for actor_type, ids in running_ids.items():
            self._add_workers(actor_type, ids, now)
        for type_name, actor_id, skip, origin in skipped:
            if isinstance(skip, ReadFailure):
                self._record_read_failure(actor_id, skip)
            else:
                self._skip_record(WorkerId(type_name, actor_id), skip, origin, now)

    def prune_absent_workers(self, now: float) -> Iterator[None]:
        """After a complete load, report each worker that it did not contain to its type. Yield periodically."""
        if (
            self._is_all_malformed
            or self._has_unread_without_id
            or (self._unread_count and (self._has_mismatched_keys or not self.summary.records))
        ):
            return  # Any absent worker may belong to a record that could not be read.
        for actor_type, marks in self._row_marks.items():
            all_vanished = marks.count(_UNSEEN) == self._known_counts[actor_type] >= MIN_WORKERS_FOR_DATA_LOSS
            for count, row in enumerate(find_rows(marks, _UNSEEN), start=1):
                if actor_type.table.get_state(row):  # A Touch can remove an unlisted worker during the load.
                    actor_type.record_absence(row, now, is_record_lost=all_vanished and self._may_show_data_loss)
                if count % 5000 == 0:
                    yield

    def finish_summary(self, error: str | None = None) -> LoadSummary:
        """Return the summary of the load. `error` is the reason why the source failed, if it did."""
        summary = self.summary
        if error is None and self._is_all_malformed:
            error = f"none of the records can be understood; the first is {summary.problems[0]}"
        summary.failed = error is not None or bool(self._unread_count and not summary.records)
        if error is None and self._unread_count:
            error = f"{self._unread_count} of the records could not be read; the first: {self._first_read_problem}"
        summary.error = error
        summary.skipped = dict(self._skip_counts)
        summary.problems += self._find_case_conflicts()[:MAX_NAMED_PROBLEMS]
        summary.status_values = dict(self._classifier.status_counts.most_common(10))
        summary.routing_values = dict(self._classifier.routing_counts.most_common(10))
        summary.doubts = list(_find_setting_mismatches(summary, self._rules))
        return summary

    def find_skip_reason(self, worker: WorkerId) -> SkipReason | None:
        """Return why the record of a tracked worker was skipped. An empty `worker.actor_type` matches any type."""
        for type_name, actor_id, reason, _ in self.skipped_records:
            if actor_id == worker.id and (type_name == worker.actor_type or "" in (type_name, worker.actor_type)):
                return reason
        return None

    def explain_absence(self, worker: WorkerId) -> str:
        """Return why `worker` is not in the roster."""
        if reason := self.find_skip_reason(worker):
            return f"its record was skipped as {reason}"
        if not self._rules.shard.owns_worker(worker.actor_type, worker.id):
            return f"it belongs to another shard than {self._rules.shard}"
        return self.summary.error or "it is not in the roster"

    @property
    def _is_all_malformed(self) -> bool:
        """Whether every record is malformed, as when the source returns an error document instead of a roster."""
        return 0 < self.summary.records == self._skip_counts[SkipReason.MALFORMED]

    def _add_type(self, name: str) -> ActorType | None:
        if len(self._scheduler.types) >= MAX_TYPES:
            return None
        self._row_marks[actor_type := self._scheduler.add_type(name)] = bytearray()
        return actor_type

    def _add_workers(self, actor_type: ActorType, ids: list[str], now: float) -> None:
        find_row, marks = actor_type.table.find_row, self._row_marks[actor_type]
        new_ids: dict[str, None] = {}
        known_count = 0
        for actor_id in ids:
            if (row := find_row(actor_id)) is None and actor_id not in new_ids:
                new_ids[actor_id] = None
            elif row is not None and marks[row] != _SEEN:
                marks[row] = _SEEN
                known_count += 1
            else:
                self._skip_counts[SkipReason.DUPLICATE] += 1
                if self._tracked_ids is None:
                    self.skipped_records.append(SkippedRecord(actor_type.name, actor_id, SkipReason.DUPLICATE, ""))
        new_rows = actor_type.add_workers(list(new_ids), now)
        marks.extend(bytes(actor_type.table.row_count - len(marks)))
        for row in new_rows:
            marks[row] = _SEEN
        for actor_id in actor_type.audit.unlisted_ids & ids if actor_type.audit.unlisted_ids else ():
            actor_type.audit.remove_worker(actor_id)
        self.summary.records += len(ids)
        self.summary.workers += known_count + len(new_ids)

    def _record_read_failure(self, actor_id: str, read_failure: ReadFailure) -> None:
        self._unread_count += 1
        self._first_read_problem = self._first_read_problem or read_failure.problem
        self._has_unread_without_id |= not actor_id
        self._retain_worker(actor_id)

    def _retain_worker(self, actor_id: str) -> None:
        """The actor type is part of the record, so the id is retained under every type."""
        for actor_type, marks in self._row_marks.items():
            if (row := self._find_unseen_row(actor_type, actor_id)) is not None:
                marks[row] = _POSSIBLY_UNREAD

    def _skip_record(self, worker: WorkerId, skip: Skip, origin: str | int, now: float) -> None:
        self.summary.records += 1
        self._skip_counts[skip.reason] += 1
        if skip.reason is SkipReason.NOT_RUNNING and len(self.stopped_type_names) < MAX_TYPES:
            self.stopped_type_names.add(worker.actor_type)
        problem = ""
        if skip.problem:
            label = f"record {origin}" if isinstance(origin, int) else repr(origin)
            problem = f"{truncate_text(label, 120)}: {skip.problem}"
            if len(self.summary.problems) < MAX_NAMED_PROBLEMS:
                self.summary.problems.append(problem)
        if self._tracked_ids is None or worker.id in self._tracked_ids:
            self.skipped_records.append(SkippedRecord(worker.actor_type, worker.id, skip.reason, problem))
        if skip.reason is SkipReason.MALFORMED and worker.id:
            self._retain_worker(worker.id)  # A record that cannot be parsed is no evidence of a Stop.
            return
        # The worker is removed now, not in `prune_absent_workers`, so that the removal applies even if the load fails
        # later.
        actor_type = self._scheduler.types.get(worker.actor_type)
        if actor_type and (row := self._find_unseen_row(actor_type, worker.id)) is not None:
            self._row_marks[actor_type][row] = _SEEN
            actor_type.remove_worker(row, now)

    def _find_unseen_row(self, actor_type: ActorType, actor_id: str) -> int | None:
        row = actor_type.table.find_row(actor_id)
        return None if row is None or self._row_marks[actor_type][row] == _SEEN else row

    def _find_case_conflicts(self) -> list[str]:
        """Describe the types that differ only in case. Dapr treats them as distinct, but one is probably a typo."""
        spellings: dict[str, str] = {}
        return [
            f"the types {first_name!r} and {name!r} differ only in case, and to Dapr they are two types"
            for name, actor_type in self._scheduler.types.items()
            if actor_type.table and (first_name := spellings.setdefault(name.casefold(), name)) != name
        ]


def _find_setting_mismatches(summary: LoadSummary, rules: Rules) -> Iterator[str]:
    if summary.records and summary.skipped.get(SkipReason.NO_RECORD) == summary.records:
        yield "No id has a record under its key. Set KEEPALIVE_RECORD_KEY."
    if not summary.workers and list(summary.status_values) == [MISSING]:
        yield f"No record has the field {rules.status_field!r}. Set KEEPALIVE_STATUS_FIELD."
    routing_counts = summary.routing_values
    if (
        not rules.has_explicit_routed_values
        and MISSING in routing_counts
        and any(value.isdecimal() for value in routing_counts)
    ):
        yield (
            f"Routing looks like a numeric enum: {format_counts(routing_counts)}. "
            "A zero is often left out, and reads as `missing`. "
            "Set KEEPALIVE_ROUTED_VALUES to the value that means runtime, or the wrong workers may be Touched."
        )
