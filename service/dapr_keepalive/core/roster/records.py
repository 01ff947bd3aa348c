"""Defines the records that a source yields, and reads their fields."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, final

import msgspec
from msgspec import Struct

from dapr_keepalive.core.names import MAX_NAME_LENGTH
from dapr_keepalive.core.text import describe_error

MAX_RECORD_BYTES = 4 * 1024 * 1024

# A float stays as it was written, so the id `1.10` is not read as `1.1`.
_decode_json = msgspec.json.Decoder(float_hook=str).decode


class Batch(Struct):
    """Holds records as columns of equal length, because one object for each record would cost more than parsing it."""

    data: Sequence[Any]
    """Each item is parsed JSON, a row, a `ParseFailure` or a `ReadFailure`. It is None for a key that has no value, and
    True for a key that needs none.
    """
    origins: Sequence[str | int]
    """The key of each record, or its number in a list."""
    ids: Sequence[str] = ()
    types: Sequence[str] = ()
    """The ids and the types in the keys. Each is empty if the keys hold none."""
    is_plain_list: bool = False
    """Whether the records are from a file or a query, where a bare id counts as a running worker."""

    def __len__(self) -> int:
        return len(self.data)


@final
class ReadFailure(Struct, frozen=True):
    """Represents a record that could not be read. Its worker keeps its last known state."""

    problem: str


@final
class ParseFailure(Struct):
    """Represents a record that was read, but could not be parsed."""

    problem: str


_NON_NAME_TYPES = frozenset({type(None), bool, dict, list, bytes, ParseFailure, ReadFailure})


def parse_record(raw: bytes | str | msgspec.Raw) -> Any:
    """Return the JSON value in `raw`, or a `ParseFailure`."""
    if len(raw) > MAX_RECORD_BYTES:
        return ParseFailure(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB for a record")
    try:
        return _decode_json(raw)
    except RecursionError:
        return ParseFailure("it is nested too deeply")
    except UnicodeError:
        return ParseFailure("it is not UTF-8")
    except ValueError as error:
        return ParseFailure(f"it is not JSON ({describe_error(error)})")


def unwrap_json_string(data: Any) -> Any:
    """Return the object in `data` if it is a string of JSON, as Python apps often save. Otherwise return `data`."""
    is_json = "{" in data if type(data) is str else type(data) is bytes
    return inner if is_json and isinstance(inner := parse_record(data), dict) else data


def convert_to_name(value: Any) -> str:
    """Return `value` as the exact text of an id or a type, or an empty string if it cannot be one."""
    text = value if type(value) is str else "" if type(value) in _NON_NAME_TYPES else str(value)
    return text if len(text) <= MAX_NAME_LENGTH else ""


def normalize_name(name: str) -> str:
    return name.strip().replace("_", "").replace("-", "").casefold()


class FieldReader:
    """Reads the values at dotted `paths`, ignoring case, `_` and `-`. An exact match wins, then the first match."""

    def __init__(self, *paths: str) -> None:
        split_paths = [path.partition(".") for path in paths]
        self._names = [name for name, _, _ in split_paths]
        self._nested_readers = [(index, FieldReader(rest)) for index, (_, _, rest) in enumerate(split_paths) if rest]
        self._get_spellings = lru_cache(maxsize=256)(self._match_spellings)  # Most records have the same fields.

    def get_values(self, record: dict[str, Any]) -> list[Any]:
        values = [*map(record.get, self._get_spellings(*record))]
        for index, nested_reader in self._nested_readers:
            values[index] = (
                nested_reader.get_values(inner)[0] if type(inner := unwrap_json_string(values[index])) is dict else None
            )
        return values

    def has_field(self, record: dict[str, Any], index: int) -> bool:
        """Return whether `record` has the field at path number `index`, even if its value is null."""
        name, nested_reader = self._get_spellings(*record)[index], dict(self._nested_readers).get(index)
        if name in record and nested_reader:
            return type(inner := unwrap_json_string(record[name])) is dict and nested_reader.has_field(inner, 0)
        return name in record

    def _match_spellings(self, *record_names: str) -> list[str]:
        by_normalized_name = {normalize_name(name): name for name in reversed(record_names)}
        return [
            name if name in record_names else by_normalized_name.get(normalize_name(name), name) for name in self._names
        ]
