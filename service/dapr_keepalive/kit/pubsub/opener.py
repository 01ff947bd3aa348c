"""Opens the kit's streams. It has the workarounds that Dapr 1.17 to 1.19 need for Kafka, MQTT and RabbitMQ.

On Kafka and MQTT a sidecar keeps one handler for each topic, and removes it shortly after a stream has ended. If
another stream has opened on that topic by then, that stream stays open and receives nothing.
"""

import asyncio
from collections import defaultdict
from weakref import WeakSet

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.pubsub.brokers import BrokerCatalog
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.metadata import Metadata, read_metadata
from dapr_keepalive.sidecar.streams import OPEN_TIMEOUT_SECONDS, RAW_METADATA, Stream, StreamClient

HANDLER_REMOVAL_SECONDS = 0.1
"""The sidecar removes a stream's handler this soon after it stops listing the stream."""

EXCLUSIVE_TOPIC_TIMEOUT_SECONDS = OPEN_TIMEOUT_SECONDS / 2
"""It is short enough for the actor call that waits for the stream to report the cause."""


class StreamOpener:
    """On a broker with exclusive topics, it opens no stream while the sidecar lists another on that topic.

    Such streams open in batches, each after the previous one is confirmed. Otherwise a stream that waits in the sidecar
    behind an earlier one could open before the old handler is removed.
    """

    def __init__(self, sidecar: Sidecar, client: StreamClient, catalog: BrokerCatalog) -> None:
        self._sidecar = sidecar
        self._client = client
        self._catalog = catalog
        self._pending_opens: set[asyncio.Event] = set()
        self._metadata_lock = asyncio.Lock()
        self._metadata_read_count = 0
        self._subscribed_topics: set[Topic] = set()
        self._streams_by_pubsub: defaultdict[str, WeakSet[Stream]] = defaultdict(WeakSet)
        self._suspension_reasons: dict[str, str] = {}

    async def open_stream(
        self, topic: Topic, *, timeout: float | None = OPEN_TIMEOUT_SECONDS, is_compressed: bool = False
    ) -> Stream:
        """Return a raw stream once Dapr has confirmed it. Raises `SidecarError`."""
        if reason := self._suspension_reasons.get(topic.pubsub):
            raise SidecarError(reason)
        broker = await self._catalog.find_broker(topic.pubsub)
        if broker and broker.has_exclusive_topics and not broker.is_in_memory:
            await self._wait_until_unsubscribed(topic)
        self._pending_opens.add(is_finished := asyncio.Event())
        try:
            stream = await self._client.open_stream(
                *topic, metadata={**topic.metadata, **RAW_METADATA}, timeout=timeout, is_compressed=is_compressed
            )
        finally:
            self._pending_opens.remove(is_finished)
            is_finished.set()
        self._streams_by_pubsub[topic.pubsub].add(stream)
        return stream

    def suspend_streams(self, pubsub: str, reason: str) -> None:
        """End the component's streams, and open none until `resume_streams`. Their owners reopen them serially."""
        self._suspension_reasons[pubsub] = reason
        for stream in self._streams_by_pubsub.pop(pubsub, ()):
            stream.cancel()

    def resume_streams(self, pubsub: str) -> None:
        self._suspension_reasons.pop(pubsub, None)

    async def _wait_until_unsubscribed(self, topic: Topic) -> None:
        deadline = get_time() + EXCLUSIVE_TOPIC_TIMEOUT_SECONDS
        while topic in await self._read_subscribed_topics():
            if get_time() > deadline:
                raise SidecarError(f"the sidecar has another subscription to {topic.name!r}, and can serve only one")

    async def _read_subscribed_topics(self) -> set[Topic]:
        """Concurrent callers share one request."""
        read_count = self._metadata_read_count
        async with self._metadata_lock:
            if read_count == self._metadata_read_count:
                for is_finished in list(self._pending_opens):
                    await is_finished.wait()
                metadata = await read_metadata(self._sidecar) or Metadata()
                self._subscribed_topics = {Topic(each.pubsubname, each.topic) for each in metadata.subscriptions}
                await asyncio.sleep(HANDLER_REMOVAL_SECONDS)
                self._metadata_read_count += 1
            return self._subscribed_topics
