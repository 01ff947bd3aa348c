"""Forwards messages to actors efficiently: with pooled clients, a task for each message, and unlimited retries."""

import asyncio
import json
import os
from contextlib import suppress

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar, build_actor_path
from dapr_keepalive.sidecar.streams import StreamClient


async def forward_messages(topic):
    """Forward each message on `topic`, which is a list, to the actor whose id is its first item.

    A message for `*` goes to each of the actors that FANOUT_IDS names.
    """
    fanout_ids = os.environ.get("FANOUT_IDS", "").split()
    ports = int(os.environ["DAPR_HTTP_PORT"]), int(os.environ["DAPR_GRPC_PORT"])
    endpoint = Endpoint.from_parts("127.0.0.1", *ports, None)

    async def call_actor(stream, actor_id, data):
        path = build_actor_path("ForwardedActor", actor_id, "method", "Handle")
        while stream.is_open:
            with suppress(SidecarError):
                return await sidecar.call_api("POST", path, data, timeout=None)
            await asyncio.sleep(0.1)
        return None

    async def forward_event(stream, event):
        if (actor_id := json.loads(event.data)[0]) == "*":
            await asyncio.gather(*(call_actor(stream, each, event.data) for each in fanout_ids))
        else:
            await call_actor(stream, actor_id, event.data)
        stream.acknowledge(event.id)

    async with Sidecar(endpoint) as sidecar, StreamClient(endpoint) as streams, asyncio.TaskGroup() as tasks:
        while True:
            with suppress(SidecarError):
                async for event in (stream := await streams.open_stream("pubsub", topic)):
                    tasks.create_task(forward_event(stream, event))
            await asyncio.sleep(0.1)
