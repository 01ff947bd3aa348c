"""The body of a request to subscribe, and the worker that represents its actor."""

import codecs

import msgspec
from msgspec import Struct

from dapr_keepalive.core.errors import ConfigError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.core.names import MAX_NAME_LENGTH, find_name_problem
from dapr_keepalive.kit import Topic
from dapr_keepalive.kit.routing.plan import check_topics

WORKER_TYPE = "KeepaliveRouter"
MAX_BODY_BYTES = 48 << 10
_ID_SEPARATOR = ":"


class TopicRequest(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pubsub: str
    name: str
    match: dict[str, str | list[str]] | None = None
    metadata: dict[str, str] | None = None


class ActorSubscription(Struct, frozen=True, forbid_unknown_fields=True):
    method: str
    topics: list[TopicRequest]
    batch: bool = False

    def list_topics(self) -> list[Topic]:
        return [Topic(each.pubsub, each.name, each.metadata, fanout=True, match=each.match) for each in self.topics]


def parse_subscription(body: bytes) -> ActorSubscription:
    """Raises `ConfigError`."""
    try:
        subscription = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=ActorSubscription)
        topics = subscription.list_topics()
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the subscription is not valid: {error}") from None
    if not topics or not all(map(all, topics)):
        raise ConfigError("the subscription needs at least one topic, and each needs a pubsub and a name")
    _check_name("method", subscription.method)
    check_topics(topics)
    return subscription


def get_worker_id(actor: WorkerId) -> WorkerId:
    """Return the worker that represents `actor`. Raises `ConfigError`."""
    _check_name("actor type", actor.actor_type)
    _check_name("actor id", actor.id)
    if _ID_SEPARATOR in actor.actor_type:
        raise ConfigError(f"the actor type cannot contain {_ID_SEPARATOR!r}")
    _check_name("actor type and id together", worker_id := f"{actor.actor_type}{_ID_SEPARATOR}{actor.id}")
    return WorkerId(WORKER_TYPE, worker_id)


def get_represented_actor(worker_id: str) -> WorkerId:
    actor_type, _, actor_id = worker_id.partition(_ID_SEPARATOR)
    return WorkerId(actor_type, actor_id)


def _check_name(role: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ConfigError(f"the {role} must have 1 to {MAX_NAME_LENGTH} characters")
    if problem := find_name_problem(name):
        raise ConfigError(f"the {role} is not valid: {problem}")
