"""Builds plain values from YAML's events, with every scalar kept as text: `007` and `no` are ids.

PyYAML's base loader would do that too, but it loses nulls and merges, lets a repeated key hide the
first, and recurses in C with no limit.
"""

import re
from typing import Any

import yaml

MAX_DEPTH = 100
MAX_ALIASED_ITEMS = 5_000_000

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_LIST_MARKER = re.compile(r"\s-\s")


def read_yaml(text: str) -> Any:
    """Return the document in `text`. Raise `ValueError`, with the line number, if it is invalid."""
    builder = _ValueBuilder()
    event: Any
    try:
        for event in yaml.parse(text, Loader=yaml.CBaseLoader):
            builder.add_event(event)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not YAML: {error.problem}") from error
    except yaml.reader.ReaderError as error:
        line = 1 + text.encode().count(b"\n", 0, error.position)
        raise ValueError(f"line {line} is not YAML: {error.reason}") from error
    except ValueError as error:
        raise ValueError(f"line {event.start_mark.line + 1} {error}") from error
    documents = [document for document in builder.items if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents; put all the workers in one list")
    return documents[0] if documents else None


class _ValueBuilder:
    def __init__(self) -> None:
        self.items: list[Any] = []
        """The children so far of the innermost open collection. For a mapping, keys and values alternate."""
        self._parent_stack: list[tuple[list[Any], str | None]] = []
        self._anchors: dict[str, Any] = {}
        self._aliased_item_count = 0

    def add_event(self, event: Any) -> None:
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            _check_scalar(event)
            value, anchor = None if event.implicit[0] and event.value in _NULLS else event.value, event.anchor
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._parent_stack) == MAX_DEPTH:
                raise ValueError(f"is nested past the limit of {MAX_DEPTH} levels")
            self._parent_stack.append((self.items, event.anchor))
            self.items = []
            return
        elif isinstance(event, yaml.CollectionEndEvent):
            value = _build_mapping(self.items) if isinstance(event, yaml.MappingEndEvent) else self.items
            self.items, anchor = self._parent_stack.pop()
        elif isinstance(event, yaml.AliasEvent):
            value, anchor = self._resolve_alias(event.anchor), None
        else:
            return
        self.items.append(value)
        if anchor:
            self._anchors[anchor] = value

    def _resolve_alias(self, anchor: Any) -> Any:
        if anchor not in self._anchors:
            raise ValueError(f"uses the alias *{anchor} before it is defined; put an id like that in quotes")
        value = self._anchors[anchor]
        # A merge copies one level of a mapping, or of each mapping in a list.
        parts = value if isinstance(value, list) else [value]
        self._aliased_item_count += sum(1 + len(part) if isinstance(part, dict) else 1 for part in parts)
        if self._aliased_item_count > MAX_ALIASED_ITEMS:
            raise ValueError(f"takes its aliases past the limit of {MAX_ALIASED_ITEMS:,} items")
        return value


def _check_scalar(event: Any) -> None:
    """Reject the typos that are valid YAML, but would lose an id or join two."""
    if not event.value:
        if event.tag and event.tag.startswith("!"):
            raise ValueError(f"has {event.tag}, which YAML reads as a tag; put it in quotes")
        if event.anchor and event.implicit[0]:
            raise ValueError(f"has &{event.anchor}, which YAML reads as an anchor; put it in quotes")
    elif event.implicit[0] and event.start_mark.line != event.end_mark.line and _LIST_MARKER.search(event.value):
        raise ValueError("has a value that runs on into a list entry below it; check the indent, or put it in quotes")


def _build_mapping(items: list[Any]) -> dict[str, Any]:
    keys = items[::2]
    if not all(isinstance(key, str) for key in keys):
        raise ValueError("ends a mapping with a key that is not text")
    mapping = dict(zip(keys, items[1::2], strict=True))
    if len(mapping) < len(keys):
        raise ValueError("ends a mapping that has a key twice; is a `-` missing?")
    if (merged := mapping.pop("<<", None)) is not None:
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise ValueError("ends a mapping that merges something other than a mapping")
            for key, value in other.items():
                mapping.setdefault(key, value)
    return mapping
