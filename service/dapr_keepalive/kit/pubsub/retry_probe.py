"""Checks that a component has an inbound retry policy. Dapr 1.17 to 1.19.3 lose messages on Redis without one.

The sidecar does not expose its policies, so this observes the effect: it refuses one delivery, and only a retry policy
makes Dapr repeat that delivery under the same id.
"""

import asyncio
import math
from contextlib import suppress

from dapr_keepalive.core.errors import SidecarError, UnsafeError
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.pubsub.opener import StreamOpener
from dapr_keepalive.kit.pubsub.system_topics import SystemTopics
from dapr_keepalive.sidecar.streams import Stream

MAX_REFUSALS = 3
"""A stall can hide one retry. More refusals could trip a circuit breaker."""

RETRY_TIMEOUT_SECONDS = 1.0
MAX_PUBLISHES, PUBLISH_INTERVAL_SECONDS = 100, 0.05
"""Another host's stream can take a probe message, even for some time after it has closed."""

MISSING_POLICY_CACHE_SECONDS = 30.0


class RetryPolicyProbe:
    """Concurrent callers share one probe. A success is valid until `invalidate`."""

    def __init__(self, topics: SystemTopics, opener: StreamOpener, tasks: BackgroundTasks) -> None:
        self._topics = topics
        self._opener = opener
        self._tasks = tasks
        self._task: asyncio.Task[None] | None = None
        self._error: SidecarError | UnsafeError | None = None
        self._valid_until = -math.inf

    def invalidate(self) -> None:
        """Call this when the sidecar has restarted, as it does for each change of a policy."""
        self._valid_until = -math.inf

    async def verify_policy(self) -> None:
        """Raise `UnsafeError` if the policy is missing, or `SidecarError` if the probe cannot run."""
        if get_time() >= self._valid_until:
            if not self._task or self._task.done():
                self._task = self._tasks.spawn_task(self._record_result())
            await asyncio.wait([self._task])
        if self._error:
            raise type(self._error)(str(self._error))

    async def _record_result(self) -> None:
        try:
            has_policy = await self._probe_policy()
        except SidecarError as error:
            self._error = SidecarError(f"cannot check the retry policy of {self._topics.probe.pubsub!r}: {error}")
            return
        self._valid_until = math.inf if has_policy else get_time() + MISSING_POLICY_CACHE_SECONDS
        self._error = None if has_policy else self._create_missing_policy_error()

    async def _probe_policy(self) -> bool:
        stream = await self._opener.open_stream(self._topics.probe)
        reader = _ProbeReader(stream)
        self._tasks.spawn_task(reader.read_events())
        try:
            for _ in range(MAX_REFUSALS):
                await self._refuse_one_delivery(reader)
                if await _wait_for_event(reader.has_retried, RETRY_TIMEOUT_SECONDS):
                    return True
                if not stream.is_open:
                    raise SidecarError("the sidecar has ended the stream")
            return False
        finally:
            await stream.wait_until_idle(RETRY_TIMEOUT_SECONDS)
            await stream.close()

    async def _refuse_one_delivery(self, reader: _ProbeReader) -> None:
        reader.has_refused.clear()
        for _ in range(MAX_PUBLISHES):
            if await _wait_for_event(reader.has_refused, PUBLISH_INTERVAL_SECONDS):
                return
            await self._topics.publish_probe()
        raise SidecarError(f"no message has arrived on {self._topics.probe.name!r}")

    def _create_missing_policy_error(self) -> UnsafeError:
        return UnsafeError(
            f"the component {self._topics.probe.pubsub!r} does not retry deliveries, so Redis would lose the messages "
            "in flight whenever a worker stops or moves. Add components/redis/resiliency.yaml from dapr-keepalive to "
            "the sidecar's resources, with that component as its target."
        )


class _ProbeReader:
    """Refuses the next delivery while `has_refused` is clear, and acknowledges every other."""

    def __init__(self, stream: Stream) -> None:
        self.has_refused = asyncio.Event()
        self.has_retried = asyncio.Event()
        self._stream = stream

    async def read_events(self) -> None:
        refused_ids = set[str]()
        async for event in self._stream:
            if event.id in refused_ids:
                self.has_retried.set()
                self._stream.acknowledge(event.id)
            elif self.has_refused.is_set():
                self._stream.acknowledge(event.id)
            else:
                refused_ids.add(event.id)
                self._stream.request_retry(event.id)
            self.has_refused.set()


async def _wait_for_event(event: asyncio.Event, timeout: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
    return event.is_set()
