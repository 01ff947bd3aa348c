"""What one actor type needs from one pub/sub component, apart from its workers' own streams."""

from collections.abc import Callable

from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.pubsub.brokers import BrokerCapabilities
from dapr_keepalive.kit.pubsub.heartbeat import BrokerHeartbeat
from dapr_keepalive.kit.pubsub.migration import ReturnedTopicMigration
from dapr_keepalive.kit.pubsub.opener import StreamOpener
from dapr_keepalive.kit.pubsub.retry_probe import RetryPolicyProbe
from dapr_keepalive.kit.pubsub.system_topics import SystemTopics
from dapr_keepalive.sidecar.client import Sidecar


class BrokerSession:
    def __init__(
        self,
        broker: BrokerCapabilities,
        topics: SystemTopics,
        sidecar: Sidecar,
        opener: StreamOpener,
        tasks: BackgroundTasks,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called whenever `outage` begins or ends."""
        self.broker = broker
        self.retry_probe = RetryPolicyProbe(topics, opener, tasks)
        self.migration = ReturnedTopicMigration(sidecar, topics, opener, tasks)
        self._pubsub = topics.probe.pubsub
        self._opener = opener
        self._tasks = tasks
        self._on_change = on_change
        self._is_started = False
        method = broker.heartbeat_method
        self._heartbeat = method and BrokerHeartbeat(method, topics, opener, self._handle_heartbeat_change)

    @property
    def outage(self) -> str:
        return self._heartbeat.problem if self._heartbeat else ""

    async def prepare_to_subscribe(self) -> None:
        """Raise `UnsafeError` if a subscription could lose messages, or `SidecarError` if that cannot be checked."""
        if self.broker.needs_retry_policy:
            await self.retry_probe.verify_policy()
        if not self._is_started and not self.broker.is_in_memory:
            self._is_started = True
            self._tasks.spawn_task(self.migration.migrate_shared_topic())
            if self._heartbeat:
                self._tasks.spawn_task(self._heartbeat.run())

    def _handle_heartbeat_change(self) -> None:
        if self._heartbeat and self._heartbeat.is_outage_confirmed and self.broker.resubscribes_unsafely:
            self._opener.suspend_streams(self._pubsub, self.outage)
        else:
            self._opener.resume_streams(self._pubsub)
        self._on_change()
