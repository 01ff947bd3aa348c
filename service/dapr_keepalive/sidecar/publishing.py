"""Publishes messages through a sidecar."""

from collections.abc import Mapping
from urllib.parse import urlencode

from dapr_keepalive.sidecar.addresses import TopicAddress
from dapr_keepalive.sidecar.client import Sidecar, escape_segment

SHARED_QUEUE_BROKERS = ("pubsub.aws.snssqs", "pubsub.snssqs")
"""On these brokers an app has one queue for all its topics, so no worker can have its own subscription."""
_TIMEOUT_SECONDS = 30.0


async def publish_message(
    sidecar: Sidecar,
    topic: TopicAddress,
    body: bytes,
    content_type: str | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = _TIMEOUT_SECONDS,
) -> None:
    """Publish `body`, with no envelope if there is no `content_type`. Raise `SidecarError` on failure."""
    metadata = {**(metadata or {}), **({} if content_type else {"rawPayload": "true"})}
    query = urlencode({f"metadata.{name}": value for name, value in metadata.items()})
    path, content_type = f"publish/{_build_topic_path(topic)}?{query}".removesuffix("?"), content_type or "text/plain"
    await sidecar.call_api("POST", path, body, timeout=timeout, content_type=content_type, headers=headers)


def _build_topic_path(topic: TopicAddress) -> str:
    return f"{escape_segment(topic.pubsub)}/{escape_segment(topic.name)}"
