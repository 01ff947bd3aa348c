"""One topic's stream on this host, and the workers that read it."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Protocol

from dapr_keepalive.core.errors import SidecarError, UnsafeError
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.pubsub.brokers import BrokerCapabilities
from dapr_keepalive.kit.pubsub.closer import StreamCloser
from dapr_keepalive.kit.pubsub.cloudevents import parse_message
from dapr_keepalive.sidecar.streams import OPEN_TIMEOUT_SECONDS, Event, Stream

log = logging.getLogger("dapr_keepalive.kit")

OVERSIZED_REPORT_SECONDS = 30.0
_BACKPRESSURE_POLL_SECONDS = 0.02


class MessageReader(Protocol):
    @property
    def utilization(self) -> float:
        """It is 1 when the reader's queue is full."""

    @property
    def can_accept_messages(self) -> bool: ...

    @property
    def can_drain(self) -> bool:
        """Whether it still acknowledges the messages of a subscription that it has left promptly."""

    @property
    def bare_topics(self) -> Collection[Topic]: ...

    def receive_message(self, message: Message, byte_count: int, acknowledge: Callable[[], None]) -> None: ...

    def has_received(self, message: Message) -> bool: ...

    def handle_stream_end(self) -> None: ...

    def reschedule_tasks(self) -> None: ...


class Subscription:
    """Gives each message to one of its readers, and notifies them all when its stream ends. It never reopens itself."""

    def __init__(
        self,
        actor_type: str,
        topic: Topic,
        open_stream: Callable[[Subscription], Awaitable[tuple[Stream, BrokerCapabilities]]],
        closer: StreamCloser,
        tasks: BackgroundTasks,
    ) -> None:
        self.actor_type = actor_type
        self.topic = topic
        self.readers: deque[MessageReader] = deque()
        self.broker = BrokerCapabilities()
        self.needs_compression = False
        """Dapr applies its size limit after compression, which undoes the growth of a message in its envelope."""
        self._open_stream = open_stream
        self._closer = closer
        self._tasks = tasks
        self._stream: Stream | None = None
        self._last_reader: MessageReader | None = None
        self._open_error = ""
        self._open_task: asyncio.Task[None] | None = None
        self._close_task: asyncio.Task[None] | None = None
        self._oversized_at = -math.inf

    @property
    def is_open(self) -> bool:
        return self._stream is not None and self._stream.is_open

    @property
    def operation_count(self) -> int:
        return self._stream.operation_count if self._stream else 0

    @property
    def is_closing(self) -> bool:
        return self._close_task is not None and not self._close_task.done()

    @property
    def problem(self) -> str:
        if self.needs_compression and get_time() < self._oversized_at + OVERSIZED_REPORT_SECONDS:
            return f"a message on {self.topic.name!r} keeps ending the stream: raise the sidecar's --max-body-size"
        return ""

    async def open(self) -> str:
        """Return an empty string if the subscription is open, or else the cause.

        A slow open continues in the background. If it were cancelled, Dapr would still open the stream, and close it
        after the next one had opened, which on some brokers ends both.
        """
        if not self._open_task or self._open_task.done():
            self._open_task = self._tasks.spawn_task(self._open_or_record_error())
        await asyncio.wait([self._open_task], timeout=OPEN_TIMEOUT_SECONDS)
        if self.is_open:
            return ""
        return self._open_error or f"Dapr has not confirmed the subscription to {self.topic.name!r}"

    def remove_reader(self, reader: MessageReader) -> asyncio.Task[None] | None:
        self.readers.remove(reader)
        if self.readers:
            return None
        self._last_reader = reader
        if not self.is_closing:
            self._close_task = self._tasks.spawn_task(self._close_if_unused())
        return self._close_task

    async def _open_or_record_error(self) -> None:
        self._open_error = ""
        if self._stream and not self.is_open:
            await self._stream.close()
        try:
            if self.readers and not self.is_open:
                self._stream, self.broker = await self._open_stream(self)
                self._tasks.spawn_task(self._read_stream(self._stream))
        except (SidecarError, UnsafeError) as error:
            self._open_error = _explain_open_error(str(error))

    async def _close_if_unused(self) -> None:
        while not self.readers:
            if self._open_task and not self._open_task.done():
                await asyncio.wait([self._open_task])
            elif self._stream and self.is_open:
                await self._closer.close_stream(
                    self._stream, is_needed=lambda: bool(self.readers), is_draining=self._is_draining
                )
            else:
                break
        self._last_reader = None

    def _is_draining(self) -> bool:
        return self._last_reader is not None and self._last_reader.can_drain

    async def _read_stream(self, stream: Stream) -> None:
        try:
            async for event in stream:
                while self.broker.supports_backpressure and stream.is_open and self._is_full():  # noqa: ASYNC110
                    await asyncio.sleep(_BACKPRESSURE_POLL_SECONDS)
                self._deliver_event(stream, event)
        finally:
            stream.cancel()
        if stream.exceeded_size_limit:
            self._handle_oversized_message()
        if not self.is_open:
            for reader in self.readers:
                reader.handle_stream_end()

    def _handle_oversized_message(self) -> None:
        if self.needs_compression:
            self._oversized_at = get_time()
            log.error("%s", self.problem)
        self.needs_compression = True

    def _is_full(self) -> bool:
        are_full = [reader.utilization >= 1 for reader in self.readers]
        return any(are_full) and (self.broker.is_in_memory or all(are_full))

    def _deliver_event(self, stream: Stream, event: Event) -> None:
        message = parse_message(event.data, self.topic, event.id, _get_broker_metadata(event))
        acknowledge: Callable[[], None] = partial(stream.acknowledge, event.id)
        if not self.readers:
            if not (self._last_reader and self._last_reader.can_accept_messages):
                stream.abandon_event()
                return
            readers = [self._last_reader]
        elif self.broker.is_in_memory:
            readers, acknowledge = list(self.readers), _create_countdown(len(self.readers), acknowledge)
        else:
            readers = [self._choose_reader(message)]
        for reader in readers:
            reader.receive_message(message, len(event.data), acknowledge)

    def _choose_reader(self, message: Message) -> MessageReader:
        """A redelivery goes to the reader that had the original, and any other message to the least busy reader."""
        if len(self.readers) == 1:
            return self.readers[0]
        self.readers.rotate()
        return min(self.readers, key=lambda reader: (not reader.has_received(message), reader.utilization))


def _explain_open_error(error: str) -> str:
    if "subscriber is closed" in error:
        return (
            "the sidecar is shutting down and opens no subscription, but it still hosts this actor. "
            "Messages wait for as long as its --dapr-block-shutdown-duration, so remove that flag"
        )
    return error


def _get_broker_metadata(event: Event) -> dict[str, str]:
    """Dapr adds the topic and the component to the extensions, and the message already has both."""
    fields = event.extensions.fields
    return {name: fields[name].string_value for name in fields if name not in ("topic", "pubsubname")}


def _create_countdown(call_count: int, callback: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls `callback` when it has itself been called `call_count` times."""

    def count_down() -> None:
        nonlocal call_count
        if not (call_count := call_count - 1):
            callback()

    return count_down
