"""Moves the messages that releases 0.1.0 and 0.2.0 left on their returned topics back to the original topics.

Those releases gave each stream a dead-letter topic. Nothing writes to those topics once their last host has gone.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from http import HTTPStatus

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.pubsub.cloudevents import get_topic_attribute, has_expired, parse_message
from dapr_keepalive.kit.pubsub.opener import StreamOpener
from dapr_keepalive.kit.pubsub.system_topics import PROBE_BODY, SystemTopics
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.publishing import publish_message
from dapr_keepalive.sidecar.streams import Event, Stream
from dapr_keepalive.supervisor import Supervisor

log = logging.getLogger("dapr_keepalive.kit")

BARE_TOPIC_READ_SECONDS = 20.0
RETRY_DELAY_SECONDS = 1.0


class ReturnedTopicMigration:
    """It publishes one message at a time, byte for byte, and acknowledges it only after the broker has accepted it."""

    def __init__(self, sidecar: Sidecar, topics: SystemTopics, opener: StreamOpener, tasks: BackgroundTasks) -> None:
        self._sidecar = sidecar
        self._topics = topics
        self._opener = opener
        self._tasks = tasks

    async def migrate_shared_topic(self) -> None:
        """This never returns, because hosts of an older release may run beside this one for any length of time."""

        async def read_topic() -> AsyncGenerator[None]:
            stream = await self._opener.open_stream(self._topics.returned)
            yield
            await self._migrate_events(stream, destination=None)

        def log_problem(problem: str | None) -> None:
            if problem:
                log.info(
                    "cannot read %r, where an older release left messages: %r", self._topics.returned.name, problem
                )

        await Supervisor(self._topics.returned.name, read_topic, log_problem).run()

    async def migrate_bare_topic(self, topic: Topic) -> None:
        """Messages that do not name their topic had two returned topics for each original one."""
        for number in (1, 2):
            with suppress(SidecarError):
                source = Topic(topic.pubsub, f"{self._topics.returned.name}-{topic.name}-{number}")
                stream = await self._opener.open_stream(source)
                self._tasks.spawn_task(self._migrate_events(stream, destination=topic))
                await asyncio.sleep(BARE_TOPIC_READ_SECONDS)
                await stream.close()

    async def _migrate_events(self, stream: Stream, destination: Topic | None) -> None:
        async for event in stream:
            if event.data == PROBE_BODY or await self._migrate_event(event, destination):
                stream.acknowledge(event.id)
            else:
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                stream.request_retry(event.id)

    async def _migrate_event(self, event: Event, destination: Topic | None) -> bool:
        message = parse_message(event.data, self._topics.returned, event.id, {})
        topic = destination or Topic(message.topic.pubsub, get_topic_attribute(message))
        if topic.name and not has_expired(message):
            try:
                await publish_message(self._sidecar, topic, event.data)
            except SidecarError as error:
                log.warning("cannot publish a returned message to %r: %r", topic.name, str(error))
                if not isinstance(error, SidecarStatusError) or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                    return False
            else:
                return True
        return await self._topics.publish_dead_letter(message, keepalivetopic=topic.name)
