"""Calls one actor object's `on_start` and `on_stop`."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable

from dapr_keepalive.core.model import WorkerId

log = logging.getLogger("dapr_keepalive.kit")

STOP_TIMEOUT_SECONDS = 2.0

Hook = Callable[[], Awaitable[None] | None]


class WorkerHooks:
    """Each `on_start` that returns is followed by one `on_stop`."""

    def __init__(self, worker_id: WorkerId, on_start: Hook, on_stop: Hook) -> None:
        self.is_started = False
        self._worker_id = worker_id
        self._on_start, self._on_stop = on_start, on_stop

    async def run_start_hook(self) -> None:
        self.is_started = True  # The hook may itself stop the worker.
        try:
            await _call_hook(self._on_start)
        except BaseException:
            self.is_started = False
            raise

    async def run_stop_hook(self) -> None:
        """A failure is only logged, because it must not prevent a Stop or a move."""
        if not self.is_started:
            return
        self.is_started = False
        try:
            async with asyncio.timeout(STOP_TIMEOUT_SECONDS):
                await _call_hook(self._on_stop)
        except Exception:
            log.exception("%r: on_stop has raised, or has exceeded %g s", self._worker_id, STOP_TIMEOUT_SECONDS)


async def _call_hook(hook: Hook) -> None:
    if inspect.isawaitable(result := hook()):
        await result
