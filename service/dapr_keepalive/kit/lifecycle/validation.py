"""Checks a worker's topics at Start, before anything is changed."""

from collections.abc import Collection, Iterable

from dapr_keepalive.kit.actors.record import StoredRoute
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.routing.plan import check_topics


async def validate_topics(
    controller: WorkerController,
    topics: Collection[Topic],
    old_routes: Iterable[StoredRoute],
    routes: Iterable[StoredRoute],
) -> None:
    """Raise `ConfigError` or `UnsafeError` if the worker cannot have `topics`, for which it would get `routes`."""
    host, worker_id = controller.host, controller.worker_id
    check_topics(topics)
    tokens_by_topic = {(route.pubsub, route.name): route.token for route in old_routes}
    for topic in topics:
        actor_type = await host.routers.get_router_type() if topic.fanout else worker_id.actor_type
        await host.subscriptions.validate_topic(actor_type, topic)
        if not topic.fanout:
            await host.routers.check_topic_is_not_routed(worker_id, topic, tokens_by_topic.get(topic))
    await controller.routes.validate_routes(routes, topics)
