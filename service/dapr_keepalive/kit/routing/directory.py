"""Finds the routers of this host's app, and checks that a topic is not used both with and without one."""

from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec

from dapr_keepalive.core.errors import SidecarError, UnsafeError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.index_client import IndexClient
from dapr_keepalive.kit.actors.protocol import call_actor
from dapr_keepalive.kit.actors.router_protocol import (
    ROUTER_TYPE_PREFIX,
    SYNC_METHOD,
    SubscriberRequest,
    SyncAction,
    SyncReply,
    SyncRequest,
    get_router_id,
)
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.routing.client import CALL_TIMEOUT_SECONDS, RouterClient
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.index import compute_index_shard
from dapr_keepalive.sidecar.metadata import read_metadata

SHARED_TOPIC_ADVICE = (
    "An app has one consumer group, so the two would each get only a part of the messages. "
    "Use fanout or match for all of this topic's workers, or for none"
)


class RouterDirectory:
    def __init__(self, sidecar: Sidecar, index: IndexClient, host_name: str, tasks: BackgroundTasks) -> None:
        self._sidecar = sidecar
        self._index = index
        self._host_name = host_name
        self._tasks = tasks
        self._app_id: str | None = None
        self._clients: WeakValueDictionary[Topic, RouterClient] = WeakValueDictionary()

    async def get_router_type(self) -> str:
        """Raises `SidecarError`, or `UnsafeError` if the sidecar does not report its app id."""
        if self._app_id is None:
            self._app_id = metadata.id if (metadata := await read_metadata(self._sidecar)) else ""
        if not self._app_id:
            raise UnsafeError("fanout and match need the app id, so allow the sidecar's metadata API")
        return ROUTER_TYPE_PREFIX + self._app_id

    def get_client(self, topic: Topic) -> RouterClient:
        if not (client := self._clients.get(topic)):
            client = self._clients[topic] = RouterClient(topic, self._send_requests, self._tasks)
        return client

    def list_behind_ids(self, actor_type: str) -> list[str]:
        return [each.id for client in self._clients.values() for each in client.behind if each.actor_type == actor_type]

    async def check_topic_is_not_routed(self, worker_id: WorkerId, topic: Topic, own_token: str | None) -> None:
        """Raise `UnsafeError` if the router of `topic` has any subscriber other than `own_token`.

        If that cannot be checked now, the router reports the conflict later.
        """
        router = None
        with suppress(SidecarError, UnsafeError):
            if (router_type := await self.get_router_type()) != worker_id.actor_type:
                shard = compute_index_shard(get_router_id(topic))
                router = await self._index.find_reader(router_type, topic, shards=[shard])
        if router and own_token:
            request = SubscriberRequest(SyncAction.QUERY, own_token)
            status = await self.get_client(topic).send_request(request, CALL_TIMEOUT_SECONDS)
            if status and status.is_only_subscriber:
                return
        if router:
            raise UnsafeError(
                f"{topic.name!r} has subscribers with fanout or match, so it cannot also be used without them. "
                f"{SHARED_TOPIC_ADVICE}"
            )

    async def _send_requests(self, topic: Topic, requests: list[SubscriberRequest]) -> SyncReply:
        router = WorkerId(await self.get_router_type(), get_router_id(topic))
        body = msgspec.json.encode(SyncRequest(self._host_name, topic, requests))
        return await call_actor(self._sidecar, router, SYNC_METHOD, body, SyncReply)
