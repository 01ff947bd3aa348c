"""The replies that describe a worker."""

from typing import Any

from dapr_keepalive.kit.actors.record import RecordStatus
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.lifecycle.controller import WorkerController


def describe_status(controller: WorkerController) -> dict[str, Any]:
    """The waiting messages include those at the worker's routers, as of their last answers."""
    problem, routes, now = controller.problem, controller.routes.statuses, get_time()
    waiting_seconds = max([controller.queue.get_waiting_seconds(now), *(each.waiting_seconds for each in routes)])
    healed_at = controller.unreported.healed_at
    status: dict[str, Any] = {
        "host": controller.host.name,
        "running": controller.is_recorded_running,
        "listening": controller.is_recorded_running and not problem,
        "healed": healed_at is not None,
        "waiting": len(controller.queue) + sum(each.waiting for each in routes),
        "waiting_seconds": round(waiting_seconds, 1),
        "failed": controller.queue.failed_count,
    }
    if healed_at is not None:
        status["healed_seconds"] = round(now - healed_at, 1)
    if dropped_count := sum(each.dropped for each in routes):
        status["dropped"] = dropped_count
    return status | {"problem": problem} if problem else status


def describe_state(controller: WorkerController) -> dict[str, Any]:
    state = "paused" if controller.is_paused else (controller.record_status or RecordStatus.MISSING).name.lower()
    return describe_status(controller) | {"state": state}


def describe_details(controller: WorkerController, *, include_config: bool) -> dict[str, Any]:
    details = describe_state(controller)
    details["topics"] = [
        {"pubsub": topic.pubsub, "name": topic.name, "fanout": topic.fanout, "match": dict(topic.match) or None}
        for topic in controller.topics
    ]
    if controller.last_error:
        details["last_error"] = controller.last_error
    return details | {"config": controller.config} if include_config else details
