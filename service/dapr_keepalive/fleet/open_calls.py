"""Applies timeouts to actor calls without cancelling them, because cancelling one can break Dapr's turn lock."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, NamedTuple

from dapr_keepalive.core.model import Reason, WorkerId
from dapr_keepalive.sidecar.kit_calls import ActorCallError


class CallSlot(NamedTuple):
    worker: WorkerId
    host: str | None
    """The host is part of the slot, so that a call that hangs on a frozen host does not block a worker that moved."""
    is_change: bool
    """A change has its own slot, so that a Stop can be sent while a page keeps reading a busy worker."""


class _OpenCall(NamedTuple):
    request: Hashable
    task: asyncio.Task[Any]


class OpenCalls:
    """Each slot has at most one open call, and all slots together have at most `max_count`."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._calls: dict[CallSlot, _OpenCall] = {}

    async def run_call[T](
        self, slot: CallSlot, request: Hashable, send: Callable[[], Coroutine[Any, Any, T]], timeout: float
    ) -> T:
        """Return the result of `send`, or of the open call with an equal `request`. Raise `ActorCallError`."""
        consequence = "An earlier call to it is still open, so this one was not sent."
        try:
            async with asyncio.timeout(timeout):
                while (call := self._calls.get(slot)) and call.request != request:
                    await asyncio.wait([call.task])
                task = call.task if call else self._start_call(slot, request, send)
                consequence = "The change may still take effect." if slot.is_change else ""
                await asyncio.wait([task])
        except TimeoutError:
            detail = f"no answer within {timeout:g} s; a handler may be holding its turn. {consequence}".strip()
            raise ActorCallError(slot.worker, Reason.TIMEOUT, detail) from None
        result: T = task.result()
        return result

    def _start_call(
        self, slot: CallSlot, request: Hashable, send: Callable[[], Coroutine[Any, Any, Any]]
    ) -> asyncio.Task[Any]:
        if len(self._calls) >= self._max_count:
            detail = f"{self._max_count} calls to workers are unanswered, so this one was not sent"
            raise ActorCallError(slot.worker, Reason.TIMEOUT, detail)

        def release_slot(task: asyncio.Task[Any]) -> None:
            del self._calls[slot]
            if not task.cancelled():
                task.exception()  # After a timeout no caller retrieves it.

        task = asyncio.create_task(send(), name="worker call")
        task.add_done_callback(release_slot)
        self._calls[slot] = _OpenCall(request, task)
        return task
