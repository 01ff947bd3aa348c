"""Finds the subscribers of a message, with one hash lookup for each distinct set of filter keys."""

from collections.abc import Iterable, Iterator
from itertools import product

from dapr_keepalive.kit.filters import Filter, extract_values
from dapr_keepalive.kit.messages import Message

MAX_KEY_SETS = 64

_Keys = tuple[str, ...]
_Values = tuple[str | None, ...]


class Matcher:
    def __init__(self) -> None:
        self._tokens: dict[_Keys, dict[_Values, dict[str, None]]] = {}
        """For each set of keys, it has the subscribers of each combination of values. No inner dict is empty."""
        self._all_keys: _Keys = ()

    def has_room_for(self, filters: Iterable[Filter]) -> bool:
        return len(self._tokens.keys() | map(tuple, filters)) <= MAX_KEY_SETS

    def add_subscriber(self, token: str, filters: Iterable[Filter]) -> None:
        for keys, values in _expand_filters(filters):
            if keys not in self._tokens:
                self._tokens[keys] = {}
                self._collect_keys()
            self._tokens[keys].setdefault(values, {})[token] = None

    def remove_subscriber(self, token: str, filters: Iterable[Filter]) -> None:
        for keys, values in set(_expand_filters(filters)):
            tokens_by_values = self._tokens[keys]
            del tokens_by_values[values][token]
            if not tokens_by_values[values]:
                del tokens_by_values[values]
            if not tokens_by_values:
                del self._tokens[keys]
                self._collect_keys()

    def find_subscribers(self, message: Message) -> tuple[str, ...]:
        """Return each matching subscriber's token once."""
        value_by_key, matches = extract_values(self._all_keys, message.attributes, message.data), dict[str, None]()
        for keys, tokens_by_values in self._tokens.items():
            matches |= tokens_by_values.get(tuple(map(value_by_key.__getitem__, keys)), {})
        return tuple(matches)

    def _collect_keys(self) -> None:
        self._all_keys = tuple({key for keys in self._tokens for key in keys})


def _expand_filters(filters: Iterable[Filter]) -> Iterator[tuple[_Keys, _Values]]:
    return ((tuple(each), values) for each in filters for values in product(*each.values()))
