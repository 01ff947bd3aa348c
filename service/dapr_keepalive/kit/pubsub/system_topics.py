"""The kit's own topics, and what it publishes to them."""

import logging

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.pubsub.cloudevents import encode_event
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.publishing import publish_message

log = logging.getLogger("dapr_keepalive.kit")

PROBE_BODY = b'{"keepalivepulse":1}'
PROBE_TIMEOUT_SECONDS = 8.0
"""Dapr retries a publish to RabbitMQ for 6 s before it fails."""


class SystemTopics:
    """The topics of one actor type on one pub/sub component."""

    def __init__(self, sidecar: Sidecar, actor_type: str, pubsub: str) -> None:
        self.dead = Topic(pubsub, f"keepalive-dead-{actor_type}")
        self.probe = Topic(pubsub, f"keepalive-probe-{actor_type}")
        self.heartbeat = Topic(pubsub, f"keepalive-heartbeat-{actor_type}")
        self.returned = Topic(pubsub, f"keepalive-returned-{actor_type}")
        self._sidecar = sidecar

    async def publish_probe(self) -> None:
        """Raises `SidecarError`."""
        await publish_message(self._sidecar, self.probe, PROBE_BODY, timeout=PROBE_TIMEOUT_SECONDS)

    async def publish_dead_letter(self, message: Message, **extensions: str) -> bool:
        """Return whether the broker has accepted it. A failure is logged."""
        try:
            await publish_message(
                self._sidecar, self.dead, encode_event(message, **extensions), "application/cloudevents+json"
            )
        except SidecarError as error:
            log.warning("cannot copy the message %r to %r: %r", message.id, self.dead.name, str(error))
            return False
        return True
