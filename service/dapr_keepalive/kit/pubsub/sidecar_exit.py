"""Ends a sidecar whose shutdown is stuck on its Redis streams. Dapr 1.18.5 to 1.19.3 need this.

At SIGTERM a sidecar ends its streams, and then stops their subscriptions one at a time. Those that wait keep reading
messages that they can no longer deliver, so each stop takes a whole `processingTimeout`. Its graceful timeout does not
apply meanwhile. A forced exit loses nothing, because Redis offers every unacknowledged message again.
"""

import asyncio
import logging
from contextlib import suppress

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.pubsub.brokers import get_capabilities
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.metadata import Metadata, read_metadata

log = logging.getLogger("dapr_keepalive.kit")

STOP_TIMEOUT_SECONDS = 0.25
"""A sidecar that is not stuck stops thousands of subscriptions in this time."""
_POLL_SECONDS = 0.05
_REQUEST_TIMEOUT_SECONDS = 1.0


async def end_stuck_sidecar(endpoint: Endpoint) -> None:
    """Call this last, because the app may need its sidecar until then. It ends only a sidecar that is shutting down."""
    async with Sidecar(endpoint) as sidecar:
        with suppress(SidecarError):  # The sidecar has usually exited by now.
            deadline = get_time() + STOP_TIMEOUT_SECONDS
            while await _is_shutting_down(sidecar) and (stream_count := await _count_blocking_streams(sidecar)):
                if get_time() >= deadline:
                    await _force_exit(sidecar, stream_count)
                    return
                await asyncio.sleep(_POLL_SECONDS)


async def _is_shutting_down(sidecar: Sidecar) -> bool:
    """A sidecar that has had streams reports its gRPC server as not ready only once it has begun to close it."""
    try:
        await sidecar.call_api("GET", "healthz", timeout=_REQUEST_TIMEOUT_SECONDS)
    except SidecarStatusError as error:
        return "grpc-api-server" in error.dapr_message
    return False


async def _count_blocking_streams(sidecar: Sidecar) -> int:
    metadata = await read_metadata(sidecar) or Metadata()
    names = {each.name for each in metadata.components if get_capabilities(each.type).blocks_sidecar_shutdown}
    return sum(each.type == "STREAMING" and each.pubsubname in names for each in metadata.subscriptions)


async def _force_exit(sidecar: Sidecar, stream_count: int) -> None:
    log.warning("the sidecar's shutdown is stuck on %d subscriptions, so the kit forces its exit", stream_count)
    try:
        headers = {"Dapr-Force-Shutdown": "true"}
        await sidecar.call_api("POST", "shutdown", headers=headers, timeout=_REQUEST_TIMEOUT_SECONDS)
    except SidecarError as error:
        log.warning("the forced shutdown request failed, so messages wait until the sidecar exits: %r", str(error))
