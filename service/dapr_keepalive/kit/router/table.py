"""A router's subscribers."""

from collections import Counter
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from dapr_keepalive.kit.actors.operations import decode_value
from dapr_keepalive.kit.actors.paged_map import MapFormat, PagedMap
from dapr_keepalive.kit.actors.router_protocol import SubscriberSpec
from dapr_keepalive.kit.actors.state import ActorState
from dapr_keepalive.kit.router.matcher import MAX_KEY_SETS, Matcher

_FORMAT = MapFormat("keepalive-subscribers", str, versions=(11,))
"""Each value is JSON in a string, because MongoDB would interpret a key or a string that begins with `$`."""


class _StoredSubscriber(Struct, omit_defaults=True):
    spec: SubscriberSpec
    dropped: int = 0


@dataclass(slots=True)
class Subscriber:
    """Only `spec` and `dropped_count` are stored."""

    token: str
    spec: SubscriberSpec
    dropped_count: int = 0
    host: str = ""
    is_stopped: bool = False
    subscribe_count: int = 0
    """A reply that says stopped is out of date if this has changed during its call."""


class SubscriberTable:
    """The rules of `PagedMap` apply to `load`, `save` and `erase`."""

    def __init__(self, state: ActorState) -> None:
        self.subscribers: dict[str, Subscriber] = {}
        self.matcher = Matcher()
        self.counts_by_type: Counter[str] = Counter()
        self._stored = PagedMap[str](state, _FORMAT)
        self.save = self._stored.save
        self.erase = self._stored.erase

    @property
    def is_stored(self) -> bool:
        """It stays true after the last subscriber has left, until the table is erased and loaded again."""
        return self._stored.page_count > 0

    @property
    def is_dirty(self) -> bool:
        return self._stored.is_dirty

    @property
    def metadata(self) -> dict[str, str]:
        """Every subscriber has the same metadata for the topic."""
        return next((each.spec.metadata for each in self.subscribers.values()), {})

    async def load(self) -> bool:
        """Return whether the subscribers have been replaced."""
        if not await self._stored.load():
            return False
        self.subscribers, self.matcher, self.counts_by_type = {}, Matcher(), Counter()
        for token, text in self._stored.iter_items():
            stored = decode_value(_FORMAT.root_key, text.encode(), _StoredSubscriber)
            self._add_subscriber(Subscriber(token, stored.spec, stored.dropped))
        return True

    def is_only_subscriber(self, token: str) -> bool:
        return len(self.subscribers) == (token in self.subscribers)

    def find_refusal(self, token: str, spec: SubscriberSpec) -> str:
        """Return why the table cannot take `spec`, or an empty string."""
        if spec.metadata != self.metadata and not self.is_only_subscriber(token):
            return "its other subscribers have different metadata, and a router has one subscription"
        if not self.matcher.has_room_for(spec.filters):
            return f"its subscribers already match on {MAX_KEY_SETS} different sets of keys, which is the limit"
        return ""

    def put_subscriber(self, token: str, spec: SubscriberSpec) -> Subscriber:
        """A `spec` with an older revision changes nothing."""
        subscriber = self.subscribers.get(token)
        if subscriber and (spec == subscriber.spec or spec.revision < subscriber.spec.revision):
            return subscriber
        if subscriber:
            self._forget_subscriber(subscriber)
            subscriber.spec = spec
        self._add_subscriber(subscriber := subscriber or Subscriber(token, spec))
        self.mark_changed(subscriber)
        return subscriber

    def remove_subscriber(self, token: str) -> None:
        if subscriber := self.subscribers.get(token):
            self._forget_subscriber(subscriber)
            self._stored.remove(token)

    def mark_changed(self, subscriber: Subscriber) -> None:
        stored = _StoredSubscriber(subscriber.spec, subscriber.dropped_count)
        self._stored.put(subscriber.token, msgspec.json.encode(stored).decode())

    def _add_subscriber(self, subscriber: Subscriber) -> None:
        self.subscribers[subscriber.token] = subscriber
        self.matcher.add_subscriber(subscriber.token, subscriber.spec.filters)
        self.counts_by_type[subscriber.spec.worker_id.actor_type] += 1

    def _forget_subscriber(self, subscriber: Subscriber) -> None:
        del self.subscribers[subscriber.token]
        self.matcher.remove_subscriber(subscriber.token, subscriber.spec.filters)
        self.counts_by_type -= Counter([subscriber.spec.worker_id.actor_type])
