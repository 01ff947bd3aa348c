"""Registers a host's actor types with the SDK."""

import asyncio
import logging
from collections.abc import Collection, Iterable

from dapr.actor import ActorRuntime
from dapr.serializers import Serializer

from dapr_keepalive.core.errors import SidecarError, UnsafeError
from dapr_keepalive.kit.actors.protocol import ArgumentSerializer
from dapr_keepalive.kit.actors.sdk_client import SdkActorClient
from dapr_keepalive.kit.hosting.registration import (
    ActorRegistration,
    WorkerFactory,
    list_registrations,
    list_router_registrations,
)
from dapr_keepalive.kit.lifecycle.registry import ControllerRegistry
from dapr_keepalive.kit.worker import Worker

log = logging.getLogger("dapr_keepalive.kit")


class ActorRegistrar:
    def __init__(
        self, worker_classes: Collection[type[Worker]], registry: ControllerRegistry, state_serializer: Serializer
    ) -> None:
        self._worker_classes = worker_classes
        self._registry = registry
        self._state_serializer = state_serializer
        self._has_routers = False
        self._lock = asyncio.Lock()

    async def register_workers(self, factory: WorkerFactory | None) -> None:
        for worker_class in self._worker_classes:
            await self._register_actors(list_registrations(worker_class, self._registry, factory))

    async def register_routers(self) -> None:
        """Call this before each request that needs their type. It has the app id, which only the sidecar knows."""
        if self._has_routers:
            return
        async with self._lock:
            try:
                if not self._has_routers:
                    await self._register_actors(await list_router_registrations(self._worker_classes, self._registry))
                    self._has_routers = True
            except SidecarError as error:
                log.warning("this host cannot have routers, because it cannot read its app id: %r", str(error))
            except UnsafeError:
                return  # A Start that needs a router reports this.

    async def _register_actors(self, registrations: Iterable[ActorRegistration]) -> None:
        for actor_class, create_actor in registrations:
            await ActorRuntime.register_actor(
                actor_class,
                message_serializer=ArgumentSerializer(),
                state_serializer=self._state_serializer,
                actor_client=SdkActorClient(self._registry.host.states),
                actor_factory=create_actor,
            )
