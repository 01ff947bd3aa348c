"""The actor types that one class of worker needs, in the form that the SDK registers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from dapr.actor import Actor, ActorId
from dapr.actor.runtime.context import ActorRuntimeContext

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.index_actor import IndexActor
from dapr_keepalive.kit.concurrency.locks import KeyedLocks
from dapr_keepalive.kit.lifecycle.activation import Activation
from dapr_keepalive.kit.lifecycle.context import WorkerLimits
from dapr_keepalive.kit.lifecycle.hooks import WorkerHooks
from dapr_keepalive.kit.lifecycle.registry import ControllerRegistry
from dapr_keepalive.kit.metrics import get_metrics
from dapr_keepalive.kit.router.actor import RouterActor, RouterEngines
from dapr_keepalive.kit.worker import Worker
from dapr_keepalive.sidecar.index import get_index_type

WorkerFactory = Callable[[type[Worker], ActorRuntimeContext, ActorId], Worker]


class ActorRegistration(NamedTuple):
    actor_class: type[Actor]
    """The SDK takes the name of the type and its actor methods from this class."""
    create_actor: Callable[[ActorRuntimeContext, ActorId], Actor]


def list_registrations(
    worker_class: type[Worker], registry: ControllerRegistry, factory: WorkerFactory | None
) -> list[ActorRegistration]:
    def create_worker(context: ActorRuntimeContext, actor_id: ActorId) -> Worker:
        worker = factory(worker_class, context, actor_id) if factory else worker_class(context, actor_id)
        worker_id = WorkerId(worker_class.__name__, actor_id.id)
        hooks = WorkerHooks(worker_id, worker.on_start, worker.on_stop)
        worker._keepalive = Activation(
            worker_id, registry, worker._state_manager, worker.topics, partial(_get_limits, worker), hooks
        )
        return worker

    get_metrics(worker_class.__name__)
    index_class = type(get_index_type(worker_class.__name__), (IndexActor,), {})
    return [
        ActorRegistration(worker_class, create_worker),
        ActorRegistration(index_class, partial(IndexActor, registry.host.states, KeyedLocks())),
    ]


def _get_limits(worker: Worker) -> WorkerLimits:
    return WorkerLimits(*(getattr(worker, name) for name in WorkerLimits._fields))


async def list_router_registrations(
    worker_classes: Iterable[type[Worker]], registry: ControllerRegistry
) -> list[ActorRegistration]:
    """Call this once for each registry. Raises `SidecarError` or `UnsafeError` if the app id cannot be read."""
    router_class = type(await registry.host.routers.get_router_type(), (RouterActor,), {})
    engines = RouterEngines([worker_class.__name__ for worker_class in worker_classes])
    registry.on_controller_closed = engines.close_engine
    return list_registrations(router_class, registry, lambda _, *arguments: RouterActor(engines, *arguments))
