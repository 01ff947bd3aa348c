"""A host's subscriptions. Workers on one topic share one, because some brokers serve only the last stream to open."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from itertools import chain

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError, UnsafeError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.concurrency.locks import KeyedLocks
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.pubsub.brokers import BrokerCapabilities, BrokerCatalog
from dapr_keepalive.kit.pubsub.closer import StreamCloser
from dapr_keepalive.kit.pubsub.opener import StreamOpener
from dapr_keepalive.kit.pubsub.session import BrokerSession
from dapr_keepalive.kit.pubsub.subscription import MessageReader, Subscription
from dapr_keepalive.kit.pubsub.system_topics import SystemTopics
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.streams import RAW_METADATA, Stream, StreamClient


class SubscriptionManager:
    """Holds one subscription for each topic and metadata, until it has no reader and its stream has closed."""

    def __init__(self, sidecar: Sidecar, client: StreamClient, catalog: BrokerCatalog, tasks: BackgroundTasks) -> None:
        self._sidecar = sidecar
        self.catalog = catalog
        self._tasks = tasks
        self._opener = StreamOpener(sidecar, client, catalog)
        self._closer = StreamCloser()
        self._sessions: dict[tuple[str, str], BrokerSession] = {}
        self._subscriptions_by_topic: dict[Topic, list[Subscription]] = {}
        self._topic_locks = KeyedLocks()

    def add_reader(self, reader: MessageReader, actor_type: str, topic: Topic) -> Subscription:
        subscriptions = self._subscriptions_by_topic.setdefault(topic, [])
        subscription = next((each for each in subscriptions if each.topic.metadata == topic.metadata), None)
        if not subscription:
            subscription = Subscription(actor_type, topic, self._open_stream, self._closer, self._tasks)
            subscriptions.append(subscription)
        subscription.readers.append(reader)
        return subscription

    def remove_reader(self, reader: MessageReader, subscription: Subscription) -> asyncio.Task[None] | None:
        """Return the task that closes the subscription if `reader` was its last. It receives messages until then."""
        if close_task := subscription.remove_reader(reader):
            close_task.add_done_callback(lambda _: self._remove_if_unused(subscription))
        return close_task

    async def validate_topic(self, actor_type: str, topic: Topic) -> None:
        """Raise `UnsafeError` if messages on `topic` could be lost."""
        with suppress(SidecarError):  # The subscription reports this, and checks again before it opens.
            await (await self._get_session(actor_type, topic.pubsub)).prepare_to_subscribe()

    def invalidate_policies(self) -> None:
        for session in self._sessions.values():
            session.retry_probe.invalidate()

    def get_outage(self, actor_type: str, pubsub: str) -> str:
        return session.outage if (session := self._sessions.get((actor_type, pubsub))) else ""

    def get_system_topics(self, actor_type: str, pubsub: str) -> SystemTopics:
        return SystemTopics(self._sidecar, actor_type, pubsub)

    async def publish_dead_letter(self, worker_id: WorkerId, message: Message) -> bool:
        """Return whether the broker has accepted the copy. A failure is logged."""
        topics = self.get_system_topics(worker_id.actor_type, message.topic.pubsub)
        return await topics.publish_dead_letter(
            message, keepalivetopic=message.topic.name, keepaliveworker=worker_id.id
        )

    async def check_broker(self, actor_type: str, pubsub: str) -> None:
        """Raise `SidecarError` if the broker is down. A topic that is not allowed is no evidence of that."""
        try:
            await self.get_system_topics(actor_type, pubsub).publish_probe()
        except SidecarStatusError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise

    async def _open_stream(self, subscription: Subscription) -> tuple[Stream, BrokerCapabilities]:
        topic = subscription.topic
        session = await self._get_session(subscription.actor_type, topic.pubsub)
        await session.prepare_to_subscribe()
        async with self._topic_locks.get_lock(topic):
            has_open_sibling = any(each.is_open for each in self._subscriptions_by_topic.get(topic, ()))
            if session.broker.has_exclusive_topics and has_open_sibling:
                raise UnsafeError(f"this broker cannot subscribe to {topic.name!r} twice, with different metadata")
            stream = await self._opener.open_stream(topic, timeout=None, is_compressed=subscription.needs_compression)
        is_bare = RAW_METADATA.items() <= topic.metadata.items() or any(
            topic in each.bare_topics for each in subscription.readers
        )
        if is_bare and session.broker.needs_retry_policy:
            self._tasks.spawn_task(session.migration.migrate_bare_topic(topic))
        return stream, session.broker

    async def _get_session(self, actor_type: str, pubsub: str) -> BrokerSession:
        if not (broker := await self.catalog.find_broker(pubsub)):
            raise SidecarError(f"the sidecar has no component called {pubsub!r}")
        if (actor_type, pubsub) not in self._sessions:
            topics = self.get_system_topics(actor_type, pubsub)
            session = BrokerSession(broker, topics, self._sidecar, self._opener, self._tasks, self._notify_readers)
            self._sessions[actor_type, pubsub] = session
        return self._sessions[actor_type, pubsub]

    def _notify_readers(self) -> None:
        for subscription in chain.from_iterable(self._subscriptions_by_topic.values()):
            for reader in subscription.readers:
                reader.reschedule_tasks()

    def _remove_if_unused(self, subscription: Subscription) -> None:
        subscriptions = self._subscriptions_by_topic.get(subscription.topic, [])
        if subscription in subscriptions and not subscription.readers and not subscription.is_closing:
            subscriptions.remove(subscription)
            if not subscriptions:
                del self._subscriptions_by_topic[subscription.topic]
