"""The calls between a router and its subscribers."""

import re
import zlib
from enum import StrEnum, auto

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.index_client import compute_topic_hash
from dapr_keepalive.kit.messages import Message, Topic

SYNC_METHOD = "KeepaliveSync"
DELIVER_METHOD = "KeepaliveDeliver"

ROUTER_TYPE_PREFIX = "KeepaliveRouter-"
"""The app id follows it. An actor type is global in a namespace, and each app needs its own routers."""

MIN_COMPRESSED_BYTES = 1 << 20
"""A larger message is compressed, as its stream may have been, so that it fits the sidecar's body limit again."""


class SubscriberSpec(Struct, frozen=True, gc=False):
    worker_id: WorkerId
    revision: int
    filters: list[dict[str, tuple[str, ...]]]
    """The subscriber gets each message that matches any of them."""
    metadata: dict[str, str]
    max_messages: int
    max_bytes: int
    """The router keeps this many messages, and this many bytes, while the subscriber is stopped."""


class SyncAction(StrEnum):
    VALIDATE = auto()
    SUBSCRIBE = auto()
    QUERY = auto()
    UNSUBSCRIBE = auto()


class SubscriberRequest(Struct, frozen=True):
    """Each action is idempotent. `spec` is required to validate and to subscribe."""

    action: SyncAction
    token: str
    spec: SubscriberSpec | None = None


class SubscriberStatus(Struct, frozen=True, omit_defaults=True):
    refusal: str = ""
    waiting: int = 0
    waiting_seconds: float = 0
    dropped: int = 0
    is_only_subscriber: bool = False


class SyncRequest(Struct, frozen=True):
    host: str
    topic: Topic
    requests: list[SubscriberRequest]


class SyncReply(Struct, frozen=True):
    statuses: list[SubscriberStatus]
    """It has one status for each request."""
    problem: str
    behind: list[WorkerId]
    """A sample of the running subscribers that are behind."""
    needs_subscriptions: bool = False
    """The router has lost its table, so each running subscriber must subscribe again."""
    healed_seconds: float | None = None
    """The time since a self-heal subscribed the router, unless its previous host was still listening then."""


class DeliveryRequest(Struct, frozen=True):
    token: str
    payloads: list[bytes]
    """Each is from `encode_routed_message`."""


class SubscriberState(StrEnum):
    RUNNING = auto()
    STOPPED = auto()
    UNSUBSCRIBED = auto()


class DeliveryReply(Struct, frozen=True):
    host: str
    state: SubscriberState
    finished_count: int = 0
    """This many of the first messages are handled, or are stored as failed."""
    retry_seconds: float = 0
    """The next message is not due before this time has passed."""


class RoutedMessage(Struct, frozen=True, gc=False):
    message: Message
    digest: bytes | None
    received_at: float


_decode_fields = msgspec.msgpack.Decoder(tuple[bytes, bytes, bytes | None, float] | bytes).decode
_decode_header = msgspec.json.Decoder(Message).decode


def encode_routed_message(routed: RoutedMessage) -> bytes:
    """The header is JSON, because an attribute can be an integer that is too large for MessagePack."""
    header = msgspec.json.encode(replace(routed.message, data=b""))
    payload = msgspec.msgpack.encode((header, routed.message.data, routed.digest, routed.received_at))
    return payload if len(payload) < MIN_COMPRESSED_BYTES else msgspec.msgpack.encode(zlib.compress(payload, 1))


def decode_routed_message(payload: bytes) -> RoutedMessage:
    if isinstance(fields := _decode_fields(payload), bytes):
        return decode_routed_message(zlib.decompress(fields))
    header, data, digest, received_at = fields
    return RoutedMessage(replace(_decode_header(header), data=data), digest, received_at)


def get_router_id(topic: Topic) -> str:
    """The hash makes the id unique, since a topic's name can have characters that Dapr cannot address."""
    readable_name = re.sub(r"[^A-Za-z0-9_.-]", "_", ".".join(topic))[:100]
    return f"{readable_name}-{compute_topic_hash(topic):012x}"
