"""Requests a sweep for each message on the notices topic."""

from collections.abc import AsyncGenerator

from dapr_keepalive.core.errors import SidecarError, SignalError
from dapr_keepalive.core.model import Cause, Hint
from dapr_keepalive.sidecar.addresses import Endpoint, TopicAddress
from dapr_keepalive.sidecar.streams import RAW_METADATA, StreamClient


class NoticeSignal:
    name = "notice"

    def __init__(self, endpoint: Endpoint, topic: TopicAddress) -> None:
        self._endpoint = endpoint
        self._pubsub, self._topic = topic
        self._dead_letter_topic: str | None = None

    async def iter_hints(self) -> AsyncGenerator[Hint | None]:
        async with StreamClient(self._endpoint) as streams:
            try:
                # The subscription is raw, so that a message that is not a CloudEvent also counts.
                stream = await streams.open_stream(
                    self._pubsub, self._topic, metadata=RAW_METADATA, dead_letter_topic=self._dead_letter_topic
                )
            except SidecarError as error:
                raise SignalError(str(error)) from error
            yield None
            async for event in stream:
                stream.acknowledge(event.id)
                yield Hint(self.name, cause=Cause.NOTICE)
            if stream.exceeded_size_limit:  # An oversized message ends the stream, but still counts as a notice.
                self._dead_letter_topic = f"{self._topic}-too-large"  # Otherwise it would end every later stream.
                yield Hint(self.name, cause=Cause.NOTICE)
        raise SignalError(f"the sidecar ended the subscription to {self._pubsub}/{self._topic}")
