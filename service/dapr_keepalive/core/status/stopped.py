"""Holds the stopped workers of each type that uses the kit. They are listed, and get no Touch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from dapr_keepalive.core.model import State, WorkerId
from dapr_keepalive.core.schedule.actor_type import ActorType


class StoppedEntry(Struct, frozen=True, gc=False):
    paused: bool = False
    waiting: int = 0
    failed: int = 0


@dataclass
class _KitType:
    has_answered: bool = False
    problem: str | None = None
    entries: dict[str, StoppedEntry] = field(default_factory=dict)
    changes_during_read: dict[str, StoppedEntry | None] | None = None


class StoppedWorkers:
    """It is a copy of the kit's index. A change that is recorded during a read overrides what that read returns."""

    def __init__(self) -> None:
        self._types: dict[str, _KitType] = {}

    def list_type_names(self) -> list[str]:
        """Return the types whose index has answered."""
        return [name for name, kit_type in self._types.items() if kit_type.has_answered]

    def has_kit(self, type_name: str) -> bool:
        """Return whether the type's index has ever answered."""
        return self._types.get(type_name, _KitType()).has_answered

    def get_problem(self, type_name: str) -> str | None:
        """Return why the latest read of the type's stopped workers failed, if it did."""
        return self._types.get(type_name, _KitType()).problem

    def get_entries(self, type_name: str) -> Mapping[str, StoppedEntry]:
        return self._types.get(type_name, _KitType()).entries

    def select_current_entries(self, type_name: str, actor_type: ActorType | None) -> Mapping[str, StoppedEntry]:
        """Return the entries except those that a Touch contradicts, because the copy can be some seconds old."""
        entries = self.get_entries(type_name)
        if not (actor_type and entries):
            return entries
        table, is_parked = actor_type.table, bool(actor_type.health.parked_outcome)
        contradicted_ids = {
            table.get_id(row)
            for row in table.find_rows_by_id(entries.keys())
            if is_parked or table.get_state(row) is not State.STOPPED
        }
        return (
            {name: entries[name] for name in entries if name not in contradicted_ids} if contradicted_ids else entries
        )

    def set_entry(self, worker: WorkerId, entry: StoppedEntry | None) -> None:
        """Record the result of an operator's command. None means that the worker is started or deleted."""
        if kit_type := self._types.get(worker.actor_type):
            _apply_change(kit_type.entries, worker.id, entry)
            if kit_type.changes_during_read is not None:
                kit_type.changes_during_read[worker.id] = entry

    def begin_read(self, type_name: str) -> None:
        self._types.setdefault(type_name, _KitType()).changes_during_read = {}

    def finish_read(self, type_name: str, new_entries: dict[str, StoppedEntry]) -> None:
        for actor_id, entry in (self._types[type_name].changes_during_read or {}).items():
            _apply_change(new_entries, actor_id, entry)
        self._types[type_name] = _KitType(has_answered=True, entries=new_entries)

    def fail_read(self, type_name: str, problem: str) -> None:
        """Keep the known entries."""
        if (previous := self._types.pop(type_name)).has_answered:
            self._types[type_name] = _KitType(has_answered=True, problem=problem, entries=previous.entries)


def _apply_change(entries: dict[str, StoppedEntry], actor_id: str, entry: StoppedEntry | None) -> None:
    if entry:
        entries[actor_id] = entry
    else:
        entries.pop(actor_id, None)
