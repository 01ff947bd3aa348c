"""Formats, escapes and redacts text for display."""

import json
import re
from collections.abc import Iterable

import msgspec

MAX_DETAIL_LENGTH = 400


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with control characters escaped so that a terminal does not interpret them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def is_utf8(text: str) -> bool:
    """Return False for an argument or a variable whose bytes were not UTF-8, which Python decodes to surrogates."""
    return not re.search("[\ud800-\udfff]", text)


def truncate_text(text: str, limit: int = MAX_DETAIL_LENGTH) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{value} ({count})" for value, count in counts.items()) or "none"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 or seconds == int(seconds) else f"{seconds:.2g} s"


def encode_json(value: object) -> str:
    """Return `value` as ASCII JSON, because JSON otherwise keeps some characters that terminals interpret."""
    return json.dumps(msgspec.to_builtins(value))


def format_json(value: object) -> str:
    """Return `value` as indented JSON. Each line must still be escaped for display."""
    return json.dumps(value, indent=2, ensure_ascii=False)


def describe_error(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


class Redactor:
    """Replaces known secrets in text with `***`."""

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        longest_first = sorted(filter(None, secrets), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def redact_text(self, text: str) -> str:
        return self._pattern.sub("***", text)
