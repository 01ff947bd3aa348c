"""Provides streaming subscriptions on Dapr's gRPC API.

The SDK's subscription reconnects without telling its owner, and eventually stops trying. Here a stream that ends stays
ended, so that its owner can decide whether to open another.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any, Self
from weakref import WeakSet

import grpc
from dapr.conf.helpers import GrpcEndpoint
from dapr.proto import api_service_v1, api_v1, appcallback_v1

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.sidecar.addresses import Endpoint

OPEN_TIMEOUT_SECONDS = 8.0
RESPONSE_TIMEOUT_SECONDS = 1.0

RAW_METADATA = {"rawPayload": "true"}
"""With this metadata Dapr delivers the broker's bytes unchanged, under an id that is new for each delivery."""

_CHANNEL_OPTIONS = (
    # By default gRPC waits up to two minutes to reconnect to a sidecar that restarts within seconds.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),  # With no idle timeout, a disconnection always means a lost sidecar.
)
_Request = api_v1.SubscribeTopicEventsRequestAlpha1
_Initial = api_v1.SubscribeTopicEventsRequestInitialAlpha1
_Processed = api_v1.SubscribeTopicEventsRequestProcessedAlpha1
_Response = appcallback_v1.TopicEventResponse
_SUCCESS, _RETRY = _Response(status=_Response.SUCCESS), _Response(status=_Response.RETRY)
_STREAM_ERRORS = (grpc.aio.AioRpcError, asyncio.InvalidStateError)

Event = appcallback_v1.TopicEventRequest


class Stream:
    """Each event that it yields needs one response. Responses are sent in order, and never after the stream ends."""

    def __init__(self, call: Any) -> None:
        self.exceeded_size_limit = False
        """Whether Dapr ended the stream because of a message that is over the sidecar's size limit."""
        self.operation_count = 0
        """The number of events that have been read, plus the number of responses that have been sent."""
        self._call = call
        self._is_closing = False
        self._in_flight_count = 0
        self._idle_event = asyncio.Event()
        self._idle_event.set()
        self.responded_at = -math.inf
        """The event loop's time at the last response."""
        self._responses: deque[_Request] = deque()
        self._send_task: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return not self._is_closing and not self._call.done()

    @property
    def is_idle(self) -> bool:
        """Whether every event so far has been answered or abandoned."""
        return not self._in_flight_count

    async def __aiter__(self) -> AsyncIterator[Event]:
        try:
            while (response := await self._call.read()) is not grpc.aio.EOF:
                if not self._is_closing:
                    self._in_flight_count += 1
                    self.operation_count += 1
                    self._idle_event.clear()
                    yield response.event_message
        except grpc.aio.AioRpcError as error:
            self.exceeded_size_limit = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        except asyncio.CancelledError:
            if not self._call.cancelled() or _is_current_task_cancelled():
                raise

    def acknowledge(self, event_id: str) -> None:
        self._enqueue_response(event_id, _SUCCESS)

    def request_retry(self, event_id: str) -> None:
        self._enqueue_response(event_id, _RETRY)

    def abandon_event(self) -> None:
        """Count one event as finished without a response, so that the broker delivers it again."""
        self._in_flight_count -= 1
        if self.is_idle:
            self._idle_event.set()

    async def wait_until_idle(self, timeout: float) -> None:
        """Return when the stream is idle, or after `timeout` seconds."""
        if not self.is_idle and not self._call.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle_event.wait(), timeout)

    async def close(self) -> None:
        """Yield no more events, wait briefly for the outstanding responses, and return once Dapr has unsubscribed.

        Another task must keep iterating, because the end of the stream follows the events that are in transit.
        """
        self._is_closing = True
        try:
            await self.wait_until_idle(RESPONSE_TIMEOUT_SECONDS)
            with suppress(TimeoutError, *_STREAM_ERRORS):
                async with asyncio.timeout(OPEN_TIMEOUT_SECONDS):
                    while self._send_task:
                        await asyncio.wait([self._send_task])
                    await self._call.done_writing()
                    await self._call.code()
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._call.cancel()

    def _enqueue_response(self, event_id: str, response: _Response) -> None:
        if self._call.done():
            return
        self._responses.append(_Request(event_processed=_Processed(id=event_id, status=response)))
        if not self._send_task:
            self._send_task = asyncio.create_task(self._send_responses())

    async def _send_responses(self) -> None:
        """One task sends them all, because gRPC allows one write at a time."""
        try:
            with suppress(*_STREAM_ERRORS):
                while self._responses:
                    await self._call.write(self._responses.popleft())
                    self._in_flight_count -= 1
                    self.operation_count += 1
        finally:
            self._send_task, self.responded_at = None, asyncio.get_running_loop().time()
        if self.is_idle:
            self._idle_event.set()


def _is_current_task_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class StreamClient:
    """Opens streams on one gRPC channel."""

    def __init__(self, endpoint: Endpoint) -> None:
        target = GrpcEndpoint(endpoint.grpc)
        self._address = endpoint.grpc
        self._channel = (
            grpc.aio.secure_channel(target.endpoint, grpc.ssl_channel_credentials(), _CHANNEL_OPTIONS)
            if target.tls
            else grpc.aio.insecure_channel(target.endpoint, _CHANNEL_OPTIONS)
        )
        self._connect_lock = asyncio.Lock()
        self._stub = api_service_v1.DaprStub(self._channel)
        self._metadata = (("dapr-api-token", endpoint.token),) if endpoint.token else ()
        self._streams = WeakSet[Stream]()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    async def wait_until_connected(self) -> None:
        async with self._connect_lock:
            await self._channel.channel_ready()

    async def wait_until_disconnected(self) -> None:
        """Return when the connection has ended, or the sidecar has announced that it will end it."""
        await self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)

    def cancel_streams(self) -> None:
        for stream in self._streams:
            stream.cancel()

    async def open_stream(
        self,
        pubsub: str,
        topic: str,
        *,
        metadata: Mapping[str, str] | None = None,
        dead_letter_topic: str | None = None,
        is_compressed: bool = False,
        timeout: float | None = OPEN_TIMEOUT_SECONDS,
    ) -> Stream:
        """Return once Dapr has confirmed the subscription. Raises `SidecarError`."""
        compression = grpc.Compression.Gzip if is_compressed else None
        call = self._stub.SubscribeTopicEventsAlpha1(
            metadata=self._metadata, wait_for_ready=True, compression=compression
        )
        request = _Initial(pubsub_name=pubsub, topic=topic, metadata=metadata, dead_letter_topic=dead_letter_topic)
        is_confirmed = False
        try:
            async with asyncio.timeout(timeout):
                with suppress(*_STREAM_ERRORS):
                    await call.write(_Request(initial_request=request))
                    is_confirmed = await call.read() is not grpc.aio.EOF
                if is_confirmed:
                    self._streams.add(stream := Stream(call))
                    return stream
                cause = await call.details()
        except TimeoutError:
            cause = f"no answer from the sidecar's gRPC port at {self._address}"
        finally:
            if not is_confirmed:
                call.cancel()
        raise SidecarError(f"cannot subscribe to {pubsub}/{topic}: {cause}")
