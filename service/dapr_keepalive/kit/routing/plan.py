"""Derives a worker's routes, and what it asks of their routers, from its topics."""

import secrets
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from dapr_keepalive.core.errors import ConfigError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit import filters
from dapr_keepalive.kit.actors.record import StoredRoute
from dapr_keepalive.kit.actors.router_protocol import SubscriberSpec
from dapr_keepalive.kit.messages import Topic

MAX_ROUTED_TOPICS = 100
MAX_STORED_ROUTES = 2 * MAX_ROUTED_TOPICS
"""It includes the removed routes that their routers have not confirmed."""


def check_topics(topics: Collection[Topic]) -> None:
    """Raise `ConfigError` unless one worker can have all of `topics`."""
    direct_topics, routed_topics = {each for each in topics if not each.fanout}, _group_routed_topics(topics)
    if len(routed_topics) > MAX_ROUTED_TOPICS:
        raise ConfigError(f"{len(routed_topics)} topics have fanout or match, and the limit is {MAX_ROUTED_TOPICS}")
    for topic, variants in routed_topics.items():
        if topic in direct_topics:
            raise ConfigError(f"{topic.name!r} is listed both with and without fanout or match: choose one")
        if any(each.metadata != topic.metadata for each in variants):
            raise ConfigError(f"{topic.name!r} is listed with different metadata, but its router has one subscription")
        encoded = msgspec.json.encode([dict(topic.metadata), *(each.match for each in variants)])
        if len(encoded) > filters.MAX_BYTES + len("[{},]"):
            raise ConfigError(f"the matches and the metadata of {topic.name!r} are over {filters.MAX_BYTES} bytes")


def plan_routes(routes: Iterable[StoredRoute], topics: Iterable[Topic], *, is_start: bool) -> tuple[StoredRoute, ...]:
    """Return `routes`, with one added for each new routed topic, and with those that have no topic marked removed."""
    new_topics, planned = _group_routed_topics(topics), []
    for route in routes:
        if not route.is_removed and (topic := Topic(route.pubsub, route.name)) in new_topics:
            del new_topics[topic]
            planned.append(replace(route, revision=route.revision + is_start))
        else:
            planned.append(replace(route, is_removed=True))
    if is_start and new_topics and len(planned) + len(new_topics) > MAX_STORED_ROUTES:
        raise ConfigError(
            f"this worker would have over {MAX_STORED_ROUTES} routes, because routers have not confirmed the removal "
            "of its earlier topics: call Start again once they answer"
        )
    return (*planned, *(StoredRoute(*topic, secrets.token_hex(6)) for topic in new_topics))


def create_spec(
    worker_id: WorkerId, route: StoredRoute, topics: Iterable[Topic], limits: tuple[int, int]
) -> SubscriberSpec:
    variants = [each for each in topics if each.fanout and each == (route.pubsub, route.name)]
    matches = [dict(each.match) for each in variants]
    return SubscriberSpec(worker_id, route.revision, matches, dict(variants[0].metadata), *limits)


def _group_routed_topics(topics: Iterable[Topic]) -> dict[Topic, list[Topic]]:
    groups: dict[Topic, list[Topic]] = {}
    for topic in topics:
        if topic.fanout:
            groups.setdefault(topic, []).append(topic)
    return groups
