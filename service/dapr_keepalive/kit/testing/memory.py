"""An in-memory sidecar, with as much of Dapr as one worker needs."""

import asyncio
import json
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

from dapr.actor import ActorId
from dapr.actor.runtime.context import ActorRuntimeContext
from dapr.actor.runtime.manager import ActorManager
from dapr.serializers import Serializer

from dapr_keepalive.core.text import Redactor
from dapr_keepalive.kit.actors.protocol import ArgumentSerializer
from dapr_keepalive.kit.actors.sdk import ActorTypeInformation
from dapr_keepalive.kit.actors.sdk_client import SdkActorClient
from dapr_keepalive.kit.actors.state import ActorStates
from dapr_keepalive.kit.hosting.registration import ActorRegistration
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.payloads import JSON
from dapr_keepalive.kit.pubsub.brokers import IN_MEMORY_BROKER, BrokerCapabilities, BrokerCatalog
from dapr_keepalive.sidecar.client import Reply, Sidecar
from dapr_keepalive.sidecar.streams import Event, Stream, StreamClient

_SYSTEM_TOPIC_PREFIX = "keepalive-"


class Published(NamedTuple):
    topic: Topic
    value: Any


class MemorySidecar(Sidecar):
    """An actor receives one call at a time. Timers and reminders are accepted, and never fire."""

    def __init__(self) -> None:
        self.redactor = Redactor()
        self.state: dict[tuple[str, str, str], bytes] = {}
        self.published: list[Published] = []
        self.managers: dict[str, ActorManager] = {}
        self._turn_locks: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    def register_actors(
        self, registrations: Iterable[ActorRegistration], states: ActorStates, state_serializer: Serializer
    ) -> None:
        for actor_class, create_actor in registrations:
            type_info, client = ActorTypeInformation.create(actor_class), SdkActorClient(states)
            context = ActorRuntimeContext(type_info, ArgumentSerializer(), state_serializer, client, create_actor)
            self.managers[type_info.type_name] = ActorManager(context)

    async def call_actor(self, actor_type: str, actor_id: str, method: str, body: bytes) -> bytes:
        async with self._turn_locks[actor_type, actor_id]:
            return await self.managers[actor_type].dispatch(ActorId(actor_id), method, body)

    async def send_request(self, method: str, path: str, body: bytes | None = None, **options: Any) -> Reply:
        match method, *map(unquote, path.partition("?")[0].split("/")):
            case "GET", "metadata":
                return Reply(HTTPStatus.OK, b'{"id": "test"}')
            case _, "actors", actor_type, actor_id, "method", name:
                return Reply(HTTPStatus.OK, await self.call_actor(actor_type, actor_id, name, body or b""))
            case "GET", "actors", actor_type, actor_id, "state", key:
                return Reply(HTTPStatus.OK, self.state.get((actor_type, actor_id, key), b""))
            case _, "actors", actor_type, actor_id, "state":
                for operation in json.loads(body or b"[]"):
                    self.state.pop(full_key := (actor_type, actor_id, operation["request"]["key"]), None)
                    if operation["operation"] == "upsert":
                        self.state[full_key] = json.dumps(operation["request"].get("value")).encode()
            case _, "publish", pubsub, topic if not topic.startswith(_SYSTEM_TOPIC_PREFIX):
                value = json.loads(body or b"") if options["content_type"] == JSON else body
                self.published.append(Published(Topic(pubsub, topic), value))
        return Reply(HTTPStatus.NO_CONTENT, b"")


class MemoryBrokerCatalog(BrokerCatalog):
    async def find_broker(self, pubsub: str) -> BrokerCapabilities:
        return IN_MEMORY_BROKER._replace(has_exclusive_topics=False)


class MemoryStream(Stream):
    def __init__(self) -> None:
        self.exceeded_size_limit = self._is_closed = False
        self.responded_at, self.operation_count = -math.inf, 0
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._is_acknowledged = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self._is_closed

    @property
    def is_idle(self) -> bool:
        return True

    async def deliver(self, body: bytes) -> None:
        """Return once the event has been acknowledged."""
        self._is_acknowledged.clear()
        self._events.put_nowait(Event(data=body))
        await self._is_acknowledged.wait()

    async def __aiter__(self) -> AsyncIterator[Event]:
        while (event := await self._events.get()) is not None:
            yield event

    def acknowledge(self, event_id: str) -> None:
        self._is_acknowledged.set()

    def abandon_event(self) -> None:
        pass

    async def close(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        self._is_closed = True
        self._events.put_nowait(None)


class MemoryStreamClient(StreamClient):
    def __init__(self) -> None:
        self._opened: list[tuple[Topic, MemoryStream]] = []

    def list_open_streams(self) -> list[tuple[Topic, MemoryStream]]:
        return [(topic, stream) for topic, stream in self._opened if stream.is_open]

    async def wait_until_connected(self) -> None:
        pass

    async def wait_until_disconnected(self) -> None:
        await asyncio.Event().wait()

    def cancel_streams(self) -> None:
        for _, stream in self._opened:
            stream.cancel()

    async def open_stream(self, pubsub: str, topic: str, **_: Any) -> Stream:
        self._opened.append((Topic(pubsub, topic), stream := MemoryStream()))
        return stream
