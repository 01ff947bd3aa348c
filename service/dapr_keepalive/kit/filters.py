"""Validates a topic's `match`, and extracts the values that it is compared with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

MAX_KEYS, MAX_COMBINATIONS, MAX_BYTES = 8, 1000, 16 << 10
DATA_PREFIX = "data."

Filter = Mapping[str, tuple[str, ...]]
"""The alternatives for each key, with the keys in sorted order. An empty filter matches every message."""

_decode_data = msgspec.json.Decoder(float_hook=str).decode


def parse_filter(match: Mapping[str, str | Sequence[str]]) -> Filter:
    """Raises `ValueError`."""
    if not isinstance(match, Mapping):
        raise ValueError(f"match must be a mapping of keys to text, not {type(match).__name__}")
    if len(match) > MAX_KEYS:
        raise ValueError(f"match has {len(match)} keys, and the limit is {MAX_KEYS}")
    parsed = {_parse_key(key): _parse_alternatives(key, value) for key, value in match.items()}
    if (combination_count := math.prod(map(len, parsed.values()))) > MAX_COMBINATIONS:
        raise ValueError(f"match has {combination_count} combinations of values, and the limit is {MAX_COMBINATIONS}")
    if (byte_count := len(msgspec.json.encode(parsed))) > MAX_BYTES:
        raise ValueError(f"match has {byte_count} bytes as JSON, and the limit is {MAX_BYTES}")
    return dict(sorted(parsed.items()))


def extract_values(keys: Sequence[str], attributes: Mapping[str, Any], data: bytes) -> dict[str, str | None]:
    """Return each key's value as text, or None if the message has no string, number or boolean there."""
    document = _parse_data(data) if any(key.startswith(DATA_PREFIX) for key in keys) else None
    return {
        key: _format_scalar(_follow_path(document, key) if key.startswith(DATA_PREFIX) else attributes.get(key))
        for key in keys
    }


def _parse_key(key: object) -> str:
    if (
        isinstance(key, str)
        and key != "data"
        and all(key.split("."))
        and ("." not in key or key.startswith(DATA_PREFIX))
    ):
        return key
    raise ValueError(f"a key of match must be the name of a CloudEvent attribute or data.PATH, not {key!r:.100}")


def _parse_alternatives(key: str, value: object) -> tuple[str, ...]:
    alternatives = [value] if isinstance(value, str) else value
    if isinstance(alternatives, list | tuple) and alternatives and all(isinstance(each, str) for each in alternatives):
        return tuple(dict.fromkeys(alternatives))
    raise ValueError(f"the value of {key!r:.100} in match must be text or a non-empty list of text, not {value!r:.100}")


def _parse_data(data: bytes) -> object:
    try:
        return _decode_data(data)
    except ValueError, RecursionError:
        return None


def _follow_path(document: object, key: str) -> object:
    for name in key.removeprefix(DATA_PREFIX).split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def _format_scalar(value: object) -> str | None:
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else None
