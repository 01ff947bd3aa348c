"""Detects that the sidecar or this process has stalled for long enough that Dapr may have moved its actors."""

import asyncio
import math
from contextlib import suppress

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.sidecar.client import Sidecar

PING_INTERVAL_SECONDS = 1.0
STALL_SECONDS = 2.5
"""Placement takes longer than this to drop a host that does not answer."""


class StallDetector:
    """A sidecar that resumes after a stall routes calls by its old placement table until it learns the new one."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._replied_at = get_time()
        self._stall_ended_at = -math.inf

    def has_stalled_since(self, time: float) -> bool:
        return time < self._stall_ended_at or get_time() - max(time, self._replied_at) > STALL_SECONDS

    async def ping_periodically(self) -> None:
        while True:
            with suppress(SidecarError):
                await self._sidecar.send_request("GET", "healthz/outbound", timeout=None)
            if (now := get_time()) - self._replied_at > STALL_SECONDS:
                self._stall_ended_at = now
            self._replied_at = now
            await asyncio.sleep(PING_INTERVAL_SECONDS)
