"""Implements an in-memory broker with streaming subscriptions. Each stream gets its own copy of a message."""

import asyncio
import base64
import json
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import grpc
from dapr.proto import api_service_v1, api_v1, appcallback_v1

_Response = api_v1.SubscribeTopicEventsResponseAlpha1
CloudEvent = dict[str, Any]


class Broker(api_service_v1.DaprServicer):
    def __init__(self, component_names: set[str]) -> None:
        self.component_names = component_names
        self._token: str | None = None
        self._queues: defaultdict[tuple[str, str], set[asyncio.Queue[CloudEvent]]] = defaultdict(set)

    async def start_server(self, address: str, token: str | None) -> grpc.aio.Server:
        self._token = token
        server = grpc.aio.server()
        api_service_v1.add_DaprServicer_to_server(self, server)
        server.add_insecure_port(address)
        await server.start()
        return server

    @property
    def subscriptions(self) -> list[dict[str, str]]:
        return [
            {"pubsubname": pubsub, "topic": topic} for (pubsub, topic), queues in self._queues.items() for _ in queues
        ]

    def publish_message(self, pubsub: str, topic: str, body: bytes, content_type: str) -> None:
        event = {
            "id": str(uuid.uuid4()),
            "datacontenttype": content_type,
            "data_base64": base64.b64encode(body).decode(),
        }
        if content_type == "application/cloudevents+json":
            event = {"id": event["id"], **json.loads(body)}
        self._enqueue_event(pubsub, topic, event | {"topic": topic})

    def _enqueue_event(self, pubsub: str, topic: str, event: CloudEvent) -> None:
        for queue in self._queues.get((pubsub, topic), ()):
            queue.put_nowait(event)

    async def GetMetadata(self, request: Any, context: Any) -> Any:  # noqa: N802
        """The JavaScript SDK waits for this call to succeed before it subscribes."""
        return api_v1.GetMetadataResponse()

    async def SubscribeTopicEventsAlpha1(self, request_iterator: Any, context: Any) -> AsyncIterator[Any]:  # noqa: N802
        if self._token and ("dapr-api-token", self._token) not in context.invocation_metadata():
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "missing or wrong api token")
        request = (await anext(request_iterator)).initial_request
        if request.pubsub_name not in self.component_names:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"pubsub {request.pubsub_name} is not found")
        queue: asyncio.Queue[CloudEvent] = asyncio.Queue()
        self._queues[request.pubsub_name, request.topic].add(queue)
        try:
            yield _Response(initial_response=api_v1.SubscribeTopicEventsResponseInitialAlpha1())
            while True:
                # With no event in flight, all that the client can do is to close the stream.
                read_task, event_task = (
                    asyncio.ensure_future(anext(request_iterator, None)),
                    asyncio.create_task(queue.get()),
                )
                try:
                    await asyncio.wait([read_task, event_task], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    event_task.cancel()
                if read_task.done():
                    return
                event = event_task.result()
                yield _Response(event_message=_create_event_request(event, is_raw="rawPayload" in request.metadata))
                if not (response := await read_task):
                    return
                if response.event_processed.status.status != appcallback_v1.TopicEventResponse.SUCCESS:
                    self._enqueue_event(request.pubsub_name, request.dead_letter_topic, event)
        finally:
            self._queues[request.pubsub_name, request.topic].discard(queue)


def _create_event_request(event: CloudEvent, *, is_raw: bool) -> appcallback_v1.TopicEventRequest:
    if is_raw:
        return appcallback_v1.TopicEventRequest(id=str(uuid.uuid4()), data=json.dumps(event).encode())
    data = base64.b64decode(event.get("data_base64", ""))
    return appcallback_v1.TopicEventRequest(
        id=event["id"], data=data, data_content_type=event.get("datacontenttype", "")
    )
