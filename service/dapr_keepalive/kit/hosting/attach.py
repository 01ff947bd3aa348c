"""Attaches workers to a FastAPI app."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

from dapr.conf import settings
from dapr.serializers import DefaultJSONSerializer, Serializer
from fastapi import FastAPI

from dapr_keepalive.core import watchdog
from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.kit.hosting.keep_alive import extend_keep_alive_timeout
from dapr_keepalive.kit.hosting.notices import publish_notices
from dapr_keepalive.kit.hosting.registrar import ActorRegistrar
from dapr_keepalive.kit.hosting.registration import WorkerFactory
from dapr_keepalive.kit.hosting.routes import add_metrics_route, add_routes
from dapr_keepalive.kit.hosting.signals import observe_exit_signals
from dapr_keepalive.kit.hosting.startup_checks import check_limits, check_sdk, lock_actor_type
from dapr_keepalive.kit.lifecycle.context import HostContext
from dapr_keepalive.kit.lifecycle.registry import ControllerRegistry
from dapr_keepalive.kit.pubsub.brokers import BrokerCatalog
from dapr_keepalive.kit.pubsub.sidecar_exit import end_stuck_sidecar
from dapr_keepalive.kit.worker import Worker
from dapr_keepalive.sidecar.addresses import Endpoint, TopicAddress
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.contact import ContactWatch
from dapr_keepalive.sidecar.streams import StreamClient

log = logging.getLogger("dapr_keepalive.kit")


class _HostOptions(NamedTuple):
    worker_classes: tuple[type[Worker], ...]
    notices_topic: TopicAddress | None
    watchdog_seconds: float
    factory: WorkerFactory | None
    state_serializer: Serializer


def attach(
    app: FastAPI,
    *workers: type[Worker],
    notices: str | None = None,
    watchdog_seconds: float = 0,
    factory: WorkerFactory | None = None,
    state_serializer: Serializer | None = None,
    metrics_path: str | None = None,
) -> None:
    """Host `workers` in `app`, inside the app's own lifespan. It never waits for the sidecar.

    `notices` is the PUBSUB/TOPIC on which to announce lost workers. With `watchdog_seconds`, the process exits with
    status 3 once it has had no contact with Dapr for that long. `factory` receives a worker's class, the SDK's context
    and the actor id, and returns the worker. `state_serializer` encodes the workers' own state. With
    `metrics_path`, the app serves the default Prometheus registry there.
    """
    try:
        notices_topic = TopicAddress.parse(notices) if notices else None
    except ValueError as error:
        raise SettingError(f"notices: {error}, not {notices!r}") from error
    if metrics_path is not None and not metrics_path.startswith("/"):
        raise SettingError(f"metrics_path must begin with a slash, and {metrics_path!r} does not")
    check_sdk()
    for worker_class in workers:
        check_limits(worker_class)
    options = _HostOptions(
        workers, notices_topic, watchdog_seconds, factory, state_serializer or DefaultJSONSerializer()
    )
    registrar: ActorRegistrar | None = None
    add_routes(app, [worker_class.__name__ for worker_class in workers], lambda: registrar)
    if metrics_path:
        add_metrics_route(app, metrics_path)
    app_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def run_lifespan(app: FastAPI) -> AsyncIterator[Any]:
        nonlocal registrar
        extend_keep_alive_timeout()
        async with app_lifespan(app) as state, _run_host(options) as registrar:
            yield state
        await end_stuck_sidecar(get_sdk_endpoint())

    app.router.lifespan_context = run_lifespan


def get_sdk_endpoint() -> Endpoint:
    return Endpoint.from_parts(
        settings.DAPR_RUNTIME_HOST,
        http=settings.DAPR_HTTP_ENDPOINT or int(settings.DAPR_HTTP_PORT),
        grpc=settings.DAPR_GRPC_ENDPOINT or int(settings.DAPR_GRPC_PORT),
        token=settings.DAPR_API_TOKEN,
    )


@asynccontextmanager
async def _run_host(options: _HostOptions) -> AsyncIterator[ActorRegistrar]:
    endpoint = get_sdk_endpoint()
    async with AsyncExitStack() as stack:
        for worker_class in options.worker_classes:
            await stack.enter_async_context(lock_actor_type(endpoint.grpc, worker_class.__name__))
        sidecar = await stack.enter_async_context(Sidecar(endpoint))
        host = HostContext(sidecar, await stack.enter_async_context(StreamClient(endpoint)), BrokerCatalog(sidecar))
        has_lost_workers = asyncio.Event()
        registry = ControllerRegistry(host, has_lost_workers.set)
        stack.push_async_callback(registry.close)
        stack.enter_context(observe_exit_signals(registry.stop_handling))
        registrar = ActorRegistrar(options.worker_classes, registry, options.state_serializer)
        await registrar.register_workers(options.factory)
        if options.notices_topic:
            host.tasks.spawn_task(publish_notices(sidecar, options.notices_topic, host.name, has_lost_workers))
        if options.watchdog_seconds:
            host.tasks.spawn_task(_run_watchdog(sidecar, options.watchdog_seconds))
        yield registrar


async def _run_watchdog(sidecar: Sidecar, timeout_seconds: float) -> None:
    # A host's metadata lists every subscription, so it is read less often than the service's.
    await ContactWatch(sidecar).run_until_expired(timeout_seconds, period=min(10, timeout_seconds / 3))
    log.critical("watchdog: no contact with Dapr for %g s, so exiting", timeout_seconds)
    os._exit(watchdog.EXIT_STATUS)
