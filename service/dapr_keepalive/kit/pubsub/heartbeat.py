"""Detects that a broker is down. Dapr keeps the broker's streams open then, and reports nothing."""

import asyncio
import logging
from collections.abc import Callable

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError
from dapr_keepalive.kit.pubsub.brokers import HeartbeatMethod
from dapr_keepalive.kit.pubsub.opener import StreamOpener
from dapr_keepalive.kit.pubsub.system_topics import SystemTopics

log = logging.getLogger("dapr_keepalive.kit")

INTERVAL_SECONDS = 3.0


class BrokerHeartbeat:
    """`problem` is set from one error status, or two other failures in a row, until the next success.

    It reports nothing before its first success, because a broker that works may not allow its topic.
    """

    def __init__(
        self, method: HeartbeatMethod, topics: SystemTopics, opener: StreamOpener, on_change: Callable[[], None]
    ) -> None:
        self.problem = ""
        self.is_outage_confirmed = False
        """Whether Dapr has replied with an error. A timeout may only mean that this host is overloaded."""
        self._method = method
        self._topics = topics
        self._opener = opener
        self._on_change = on_change

    async def run(self) -> None:
        has_succeeded = False
        while True:
            error = await self._check_broker()
            if error and not isinstance(error, SidecarStatusError):
                error = await self._check_broker()
            if has_succeeded := has_succeeded or not error:
                self._record_result(error)
            await asyncio.sleep(INTERVAL_SECONDS)

    async def _check_broker(self) -> SidecarError | None:
        try:
            if self._method is HeartbeatMethod.PUBLISH:
                await self._topics.publish_probe()
            else:
                (await self._opener.open_stream(self._topics.heartbeat)).cancel()
        except SidecarError as error:
            return error
        return None

    def _record_result(self, error: SidecarError | None) -> None:
        previous = bool(self.problem), self.is_outage_confirmed
        broker = f"the broker of {self._topics.probe.pubsub!r}"
        self.problem = f"{broker} takes no messages: {error}" if error else ""
        self.is_outage_confirmed = bool(error) and (self.is_outage_confirmed or isinstance(error, SidecarStatusError))
        if (bool(self.problem), self.is_outage_confirmed) != previous:
            log.warning("%r", self.problem or f"{broker} takes messages again")
            self._on_change()
