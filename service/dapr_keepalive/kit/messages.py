"""What a worker subscribes to, and what it receives."""

import builtins
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self, overload

import msgspec

from dapr_keepalive.kit.filters import Filter, parse_filter
from dapr_keepalive.kit.payloads import decode_payload
from dapr_keepalive.sidecar import addresses


class Topic(addresses.TopicAddress):
    """Dapr receives `metadata` with the subscription. Equality compares only `pubsub` and `name`.

    With `fanout` the worker gets every message, and with `match` every message that matches, through a router.
    """

    metadata: Mapping[str, str] = frozendict()
    fanout: bool = False
    """It is also true if the topic has a `match`."""
    match: Filter = frozendict()

    def __new__(
        cls,
        pubsub: str,
        name: str,
        metadata: Mapping[str, str] | None = None,
        *,
        fanout: bool = False,
        match: Mapping[str, str | Sequence[str]] | None = None,
    ) -> Self:
        topic = super().__new__(cls, pubsub, name)
        if metadata:
            topic.metadata = dict(metadata)
        if not all(isinstance(text, str) for text in (*topic, *topic.metadata, *topic.metadata.values())):
            raise TypeError(f"a topic's names and metadata must all be strings, and those of {topic!r} are not")
        if fanout or match is not None:
            topic.fanout, topic.match = True, parse_filter({} if match is None else match)
        return topic


class Message(msgspec.Struct, frozen=True):
    id: str
    topic: Topic
    data: bytes
    content_type: str
    source: str
    type: str
    attributes: dict[str, Any] = {}
    """Every attribute and extension of the CloudEvent. It is empty if the message came with no envelope."""
    metadata: dict[str, str] = {}
    """The part of the broker's metadata that Dapr forwards."""

    @overload
    def json(self) -> Any: ...
    @overload
    def json[T](self, value_type: builtins.type[T]) -> T: ...
    def json(self, value_type: Any = None) -> Any:
        """Parse `data`, into `value_type` if it is given. Raises `ValueError` if `data` does not fit."""
        return json.loads(self.data) if value_type is None else decode_payload(self.data, value_type)

    def __hash__(self) -> int:
        return hash((self.id, self.topic))
