"""Runs a worker in a unit test. The kit and the SDK are the real ones, and only the sidecar is replaced."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from dapr.actor import ActorId
from dapr.actor.runtime.context import ActorRuntimeContext
from dapr.serializers import DefaultJSONSerializer, Serializer

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.hosting.registration import WorkerFactory, list_registrations, list_router_registrations
from dapr_keepalive.kit.lifecycle.context import HostContext
from dapr_keepalive.kit.lifecycle.handlers import make_async
from dapr_keepalive.kit.lifecycle.registry import ControllerRegistry
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.payloads import encode_payload
from dapr_keepalive.kit.pubsub.cloudevents import encode_event
from dapr_keepalive.kit.testing.memory import MemoryBrokerCatalog, MemorySidecar, MemoryStreamClient, Published
from dapr_keepalive.kit.worker import Worker

__all__ = ["Harness", "Published", "running"]


@asynccontextmanager
async def running(
    worker: type[Worker],
    actor_id: str = "test",
    *,
    config: Any = None,
    factory: WorkerFactory | None = None,
    state_serializer: Serializer | None = None,
) -> AsyncIterator[Harness]:
    """Start one worker, on a store and a broker that last as long as the block."""
    harness = Harness(worker, actor_id, factory, state_serializer or DefaultJSONSerializer())
    try:
        await harness.start_host()
        await harness.call("Start", config)
        yield harness
    finally:
        await harness.close()


class Harness:
    """Each method returns only when the worker has finished the resulting work."""

    def __init__(
        self, worker_class: type[Worker], actor_id: str, factory: WorkerFactory | None, state_serializer: Serializer
    ) -> None:
        self._worker_class, self._actor_id, self._factory = worker_class, actor_id, factory
        self._state_serializer = state_serializer
        self._sidecar = MemorySidecar()
        self._errors: list[Exception] = []

    @property
    def topics(self) -> list[Topic]:
        """The topics to which the worker is subscribed."""
        controller = self._registry.controllers.get(WorkerId(self._worker_class.__name__, self._actor_id))
        topics = controller.topics if controller else ()
        return [topic for topic, _ in self._streams.list_open_streams() if topic in topics]

    @property
    def published(self) -> list[Published]:
        return self._sidecar.published

    def state(self, key: str) -> Any:
        """Return the value that the actor has saved under `key`, or None."""
        return json.loads(self._sidecar.state.get((self._worker_class.__name__, self._actor_id, key), b"null"))

    async def call(self, method: str, value: Any = None) -> Any:
        """Call an actor method, such as Stop. Its exception is raised here."""
        body = b"" if value is None else json.dumps(value).encode()
        reply = await self._sidecar.call_actor(self._worker_class.__name__, self._actor_id, method, body)
        await asyncio.sleep(0.001)  # A subscription closes in the background.
        return json.loads(reply or b"null")

    async def send(self, value: Any, topic: Topic | None = None, **attributes: str) -> None:
        """Deliver one message, by default on the first topic. The handler's exception is raised here.

        `attributes` are those of the CloudEvent. A message that the topic's `match` rejects is not handled.
        """
        if (topic := topic or next(iter(self.topics), None)) is None or topic not in self.topics:
            raise LookupError(f"the worker is not subscribed to {topic or 'anything'}; it has {self.topics}")
        data, content_type = encode_payload(value)
        message = Message(str(uuid.uuid4()), topic, data, content_type, "test", "com.dapr.event.sent")
        await dict(self._streams.list_open_streams())[topic].deliver(
            encode_event(message, **{"topic": topic.name} | attributes)
        )
        while (reply := await self.call("Touch"))["waiting"] and reply["listening"]:
            pass
        if self._errors:
            raise self._errors.pop()

    async def restart(self) -> None:
        """Discard everything in memory, as a restart of the host would, and then send a Touch."""
        await self.close()
        await self.start_host()
        await self.call("Touch")

    async def close(self) -> None:
        await self._registry.close()

    async def start_host(self) -> None:
        self._streams = MemoryStreamClient()
        host = HostContext(self._sidecar, self._streams, MemoryBrokerCatalog(self._sidecar))
        self._registry = ControllerRegistry(host, lambda: None)
        registrations = list_registrations(self._worker_class, self._registry, self._create_worker)
        registrations += await list_router_registrations([self._worker_class], self._registry)
        self._sidecar.register_actors(registrations, host.states, self._state_serializer)

    def _create_worker(self, worker_class: type[Worker], context: ActorRuntimeContext, actor_id: ActorId) -> Worker:
        worker = self._factory(worker_class, context, actor_id) if self._factory else worker_class(context, actor_id)
        handler = make_async(worker.on_message)

        async def record_errors(message: Message) -> None:
            try:
                await handler(message)
            except Exception as error:
                self._errors.append(error)
                raise

        vars(worker).update(on_message=record_errors, max_attempts=1)  # A test should not wait for retries.
        return worker
