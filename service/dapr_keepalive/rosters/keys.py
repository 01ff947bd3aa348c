"""Parses key patterns such as `myapp||{type}||{id}||keepalive`. Only the two placeholders are not literal."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.core.roster.records import Batch

_GROUPS = {"{type}": "(?P<type>.+?)", "{id}": "(?P<id>.+)"}


class KeyPattern:
    def __init__(self, text: str) -> None:
        if text.count("{id}") != 1 or text.count("{type}") > 1:
            raise SettingError("KEEPALIVE_RECORD_KEY: it must hold {id} once, and {type} at most once")
        self.text = text
        self.has_type = "{type}" in text
        self._parts = re.split(r"(\{id\}|\{type\})", text)
        regex = "".join(_GROUPS.get(part) or re.escape(part) for part in self._parts)
        self._match_key = re.compile(regex, re.DOTALL).fullmatch
        self.advice_when_empty = (
            f"No key matches {text!r}. Dapr puts the app id first, so KEEPALIVE_RECORD_KEY looks like "
            "'myapp||worker:{id}', or 'myapp||{type}||{id}||keepalive' for an actor's own state."
        )

    def format_key(self, actor_id: str) -> str:
        return self.text.replace("{id}", actor_id)

    def to_glob(self) -> str:
        """Return the pattern for Redis's MATCH."""
        return self._render_pattern("*", lambda literal: re.sub(r"[\\*?\[\]]", r"\\\g<0>", literal))

    def to_like_pattern(self) -> str:
        """Return the pattern for SQL's LIKE, with `!` as the escape character."""
        return self._render_pattern("%", lambda literal: re.sub(r"[!%_]", r"!\g<0>", literal))

    def to_regex(self) -> str:
        """Return a regular expression for MongoDB, which can use its index for the literal prefix."""
        return "^" + self._render_pattern(
            r"[\s\S]+", lambda literal: re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", literal)
        )

    def create_batch(self, records: Iterable[tuple[str, Any]]) -> Batch:
        """Build a batch from pairs of key and data. Omit keys that do not match, because a store matches loosely."""
        data, keys, ids, types = [], [], [], []
        match_key, has_type = self._match_key, self.has_type
        for key, record in records:
            if match := match_key(key):
                data.append(record)
                keys.append(key)
                ids.append(match["id"])
                if has_type:
                    types.append(match["type"])
        return Batch(data, keys, ids, types)

    def _render_pattern(self, wildcard: str, escape: Callable[[str], str]) -> str:
        return "".join(wildcard if part in _GROUPS else escape(part) for part in self._parts)
