"""Parses durations as Go, and therefore Dapr, writes them."""

import re

_SECONDS_BY_UNIT = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(h|ms|m|s|[uµμn]s)")


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as `1m30s` or `1.5s`, or None if `text` is not one."""
    if not re.fullmatch(f"0|({_TERM.pattern})+", text):
        return None
    return sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in _TERM.findall(text))


def parse_duration_or_milliseconds(text: str) -> float | None:
    """Like `parse_duration`, but also accept a bare number of milliseconds, as most of Dapr's settings do."""
    return float(text) / 1000 if text.isascii() and text.isdecimal() else parse_duration(text)
