"""Classifies each record, from any source, as a worker or as skipped with a reason."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from itertools import repeat
from operator import countOf
from typing import Any

from msgspec import Struct

from dapr_keepalive.core.names import Shard
from dapr_keepalive.core.roster.records import (
    Batch,
    FieldReader,
    ParseFailure,
    ReadFailure,
    convert_to_name,
    unwrap_json_string,
)
from dapr_keepalive.core.text import truncate_text

MISSING = "missing"
_MAX_COUNTED_VALUES = 1024
_STATUS_FIELD_INDEX = 2


@dataclass(frozen=True)
class Rules:
    actor_type: str = "WorkerActor"
    id_field: str = "id"
    type_field: str = "actorType"
    status_field: str = "status"
    routing_field: str = "routing"
    running_values: frozenset[str] = frozenset({"running"})
    routed_values: frozenset[str] = frozenset({"runtime", MISSING})
    has_explicit_routed_values: bool = False
    only_types: frozenset[str] | None = None
    shard: Shard = Shard()  # noqa: RUF009 - a tuple is immutable, so it is safe to share


class SkipReason(StrEnum):
    NOT_RUNNING = "not_running"
    NOT_ROUTED = "not_routed"
    NO_RECORD = "no_record"
    MALFORMED = "malformed"
    DUPLICATE = "duplicate"
    OTHER_TYPE = "other_type"
    OTHER_SHARD = "other_shard"


class Skip(Struct, frozen=True, gc=False):
    reason: SkipReason
    problem: str = ""


Classification = tuple[str, str, Skip | ReadFailure | None]
"""It holds a record's type, its id, and why it is skipped. The type or the id is empty only if it is skipped."""


def normalize_value(value: Any) -> str:
    if type(value) is not str:
        value = MISSING if value is None else "(not a plain value)" if isinstance(value, dict | list) else str(value)
    return str.strip(value).casefold()


class Classifier:
    """Applies the rules during one load, and counts the status and routing values that it checks."""

    def __init__(self, rules: Rules) -> None:
        self.status_counts: Counter[str] = Counter()
        self.routing_counts: Counter[str] = Counter()
        self._rules = rules
        self._fields = FieldReader(rules.id_field, rules.type_field, rules.status_field, rules.routing_field)
        self._name_depth = max(rules.id_field.count("."), rules.type_field.count("."))

    def classify_batch(self, batch: Batch) -> list[Classification]:
        checked_values: list[tuple[str, str]] = []
        key_ids, key_types = batch.ids or repeat(""), batch.types or repeat(self._rules.actor_type)
        classifications = list(
            map(
                self._classify_record,
                batch.data,
                key_ids,
                key_types,
                repeat(batch.is_plain_list),
                repeat(checked_values),
            )
        )
        for (status, routing), record_count in Counter(checked_values).items():
            for counts, value in (
                (self.status_counts, truncate_text(status, 60)),
                (self.routing_counts, truncate_text(routing, 60)),
            ):
                if value in counts or len(counts) < _MAX_COUNTED_VALUES:
                    counts[value] += record_count
        return classifications

    def _classify_record(
        self, record: Any, key_id: str, key_type: str, is_plain_list: bool, checked_values: list[tuple[str, str]]
    ) -> Classification:
        rules = self._rules
        if type(record) is dict or type(record := unwrap_json_string(record)) is dict:
            record_id, record_type, status, routing = self._fields.get_values(record)
            if not (actor_id := convert_to_name(key_id if record_id is None else record_id)):
                return "", key_id, _create_malformed_skip(f"it has no usable id in the field {rules.id_field!r}")
            has_only_names = (
                is_plain_list
                and status is None
                and self._has_only_names(record, name_count=1 if record_type is None else 2)
            )
        elif is_plain_list and (actor_id := convert_to_name(key_id if record is True else record)):
            record_type, has_only_names = None, True
        else:
            return "", key_id, _classify_non_object(record, has_key=bool(key_id), is_plain_list=is_plain_list)

        actor_type = convert_to_name(key_type if record_type is None or record_type == "" else record_type).strip()
        if not actor_type:
            return "", actor_id, _create_malformed_skip(f"it has no usable type in the field {rules.type_field!r}")
        if rules.only_types and actor_type not in rules.only_types:
            return actor_type, actor_id, Skip(SkipReason.OTHER_TYPE)
        if not has_only_names:  # A list entry that has only an id and a type counts as running.
            checked_values.append(values := (normalize_value(status), normalize_value(routing)))
            if values[0] not in rules.running_values:
                return actor_type, actor_id, Skip(SkipReason.NOT_RUNNING)
            if values[1] not in rules.routed_values:
                return actor_type, actor_id, Skip(SkipReason.NOT_ROUTED)
        is_in_shard = rules.shard.shard_count == 1 or rules.shard.owns_worker(actor_type, actor_id)
        return actor_type, actor_id, None if is_in_shard else Skip(SkipReason.OTHER_SHARD)

    def _has_only_names(self, record: dict[str, Any], name_count: int) -> bool:
        return (
            not self._fields.has_field(record, _STATUS_FIELD_INDEX)
            and _count_values(record, self._name_depth) == name_count
        )


def _classify_non_object(record: Any, *, has_key: bool, is_plain_list: bool) -> Skip | ReadFailure:
    if type(record) is ReadFailure:
        return record
    if type(record) is ParseFailure:
        return _create_malformed_skip(record.problem)
    if record is None and has_key:
        return Skip(SkipReason.NO_RECORD, "there is no record under this key")
    return _create_malformed_skip("it is not an object or a usable id" if is_plain_list else "it is not an object")


def _count_values(record: dict[str, Any], depth: int) -> int:
    """Return the number of values in `record` that are not null, descending `depth` levels into objects."""
    count = len(record) - countOf(record.values(), None)
    if depth:
        count += sum(_count_values(value, depth - 1) - 1 for value in record.values() if isinstance(value, dict))
    return count


def _create_malformed_skip(problem: str) -> Skip:
    return Skip(SkipReason.MALFORMED, problem)
