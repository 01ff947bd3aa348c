"""Parses and encodes CloudEvents. Dapr's own parser empties some payloads and rounds numbers."""

import base64
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.payloads import BYTES, JSON

_WILDCARDS = frozenset("*#+>")
_JSON_CONTENT_TYPES = (JSON, "application/cloudevents+json")
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode


def parse_message(body: bytes, topic: Topic, delivery_id: str, metadata: Mapping[str, str]) -> Message:
    """If `body` is not a well-formed CloudEvent, return a message whose data is `body`."""
    content_type = BYTES
    with suppress(ValueError, RecursionError):
        if event := _parse_event(body):
            attributes, data, content_type = event
            if _WILDCARDS.intersection(topic.name):
                topic = Topic(topic.pubsub, _get_string(attributes, "topic") or topic.name)
            message_id = _get_string(attributes, "id") or delivery_id
            source, event_type = _get_string(attributes, "source"), _get_string(attributes, "type")
            return Message(message_id, topic, data, content_type, source, event_type, attributes, dict(metadata))
    with suppress(ValueError, RecursionError):
        msgspec.json.decode(body, type=msgspec.Raw)
        content_type = JSON
    return Message(delivery_id, topic, body, content_type, "", "", {}, dict(metadata))


def encode_event(message: Message, **extensions: str) -> bytes:
    attributes = {"id": message.id, "source": message.source, "type": message.type} | message.attributes
    attributes.pop("expiration", None)
    content = {"specversion": "1.0", "datacontenttype": message.content_type, "data_base64": message.data}
    return msgspec.json.encode(attributes | content | extensions)


def encode_readable_event(message: Message) -> bytes:
    """Return the event with JSON or text in `data`, as an app's own subscription gets it. Other data is in base64."""
    attributes = {"specversion": "1.0", "id": message.id, "source": message.source, "type": message.type}
    attributes |= {"pubsubname": message.topic.pubsub, "topic": message.topic.name}
    content: dict[str, object] = {"data_base64": message.data}
    with suppress(ValueError, RecursionError):
        if (media_type := _get_media_type(message.content_type)) == JSON or media_type.endswith("+json"):
            content = {"data": msgspec.json.decode(message.data.decode(), type=msgspec.Raw)}
        elif media_type.startswith("text/") or media_type.endswith("xml"):
            content = {"data": message.data.decode()}
    return msgspec.json.encode(attributes | message.attributes | {"datacontenttype": message.content_type} | content)


def get_topic_attribute(message: Message) -> str:
    """Return the topic that the envelope names, or an empty string."""
    return _get_string(message.attributes, "topic")


def get_publish_time(message: Message) -> float | None:
    return _parse_time(message, "time")


def has_expired(message: Message) -> bool:
    """As in Dapr, an expiration that cannot be parsed is ignored."""
    expires_at = _parse_time(message, "expiration")
    return expires_at is not None and expires_at < time.time()


def _parse_time(message: Message, attribute: str) -> float | None:
    if text := _get_string(message.attributes, attribute):
        with suppress(ValueError):
            parsed = datetime.fromisoformat(text)
            return parsed.timestamp() if parsed.tzinfo else None
    return None


def _parse_event(body: bytes) -> tuple[dict[str, Any], bytes, str] | None:
    members = _decode_members(body)
    data, data_base64 = members.pop("data", None), members.pop("data_base64", None)
    has_data = data is not None or data_base64 is not None
    if "specversion" not in members and not (has_data and "datacontenttype" in members):
        return None
    attributes = {name: _decode(value) for name, value in members.items()}
    content_type = _get_string(attributes, "datacontenttype")
    if data_base64 is not None and (text := msgspec.json.decode(data_base64, type=str | None)) is not None:
        return attributes, base64.b64decode("".join(text.split()), validate=True), content_type
    if data is None:
        return attributes, b"", content_type
    content_type, raw_data = content_type or JSON, bytes(data)
    # Dapr puts a payload of any other type into a JSON string.
    if raw_data.startswith(b'"') and _get_media_type(content_type) not in _JSON_CONTENT_TYPES:
        return attributes, _decode(data).encode(), content_type
    return attributes, raw_data, content_type


def _get_media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _get_string(attributes: Mapping[str, Any], name: str) -> str:
    value = attributes.get(name)
    return value if isinstance(value, str) else ""
