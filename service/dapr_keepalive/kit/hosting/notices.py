"""Tells the service that workers may have been lost: when this host starts, and when it deactivates any."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.sidecar.addresses import TopicAddress
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.metadata import read_metadata
from dapr_keepalive.sidecar.publishing import publish_message
from dapr_keepalive.supervisor import Supervisor

log = logging.getLogger("dapr_keepalive.kit")

DEBOUNCE_SECONDS = 0.1
MIN_INTERVAL_SECONDS = 0.5


async def publish_notices(
    sidecar: Sidecar, topic: TopicAddress, host_name: str, has_lost_workers: asyncio.Event
) -> None:
    """A rebalance deactivates many actors at once, and they share one notice."""
    cause = "started"

    async def publish_on_each_loss() -> AsyncGenerator[None]:
        nonlocal cause
        while True:
            await _wait_until_routable(sidecar)
            has_lost_workers.clear()
            await publish_message(
                sidecar, topic, json.dumps({"host": host_name, "cause": cause}).encode(), "application/json"
            )
            cause = "deactivated"
            yield
            await asyncio.sleep(MIN_INTERVAL_SECONDS)
            await has_lost_workers.wait()
            await asyncio.sleep(DEBOUNCE_SECONDS)

    def log_problem(problem: str | None) -> None:
        if problem:
            log.warning("cannot publish a notice to %s/%s: %r", *topic, problem)

    await Supervisor("notices", publish_on_each_loss, log_problem).run()


async def _wait_until_routable(sidecar: Sidecar) -> None:
    """A sweep has no effect until Dapr can route calls to this host."""
    while True:
        with suppress(SidecarError):
            metadata = await read_metadata(sidecar)
            if metadata is None or (metadata.is_connected and metadata.actor_runtime.host_ready):
                return
        await asyncio.sleep(DEBOUNCE_SECONDS)
