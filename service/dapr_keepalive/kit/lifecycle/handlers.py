"""Calls a user's handler, whether it is `async` or not."""

import inspect
import math
import threading
from collections.abc import Awaitable, Callable
from functools import partial

import anyio.to_thread

from dapr_keepalive.core.errors import OutageError
from dapr_keepalive.kit.messages import Message

Handler = Callable[[Message], Awaitable[None] | None]

MAX_ABANDONED_THREADS = 1000

_abandoned_calls: set[threading.Lock] = set()
"""Each lock is held until its handler returns."""


class HandlerPendingError(Exception):
    """A handler raises it to release the turn while its work continues. It is called again, and no attempt is used."""


def make_async(handler: Handler) -> Callable[[Message], Awaitable[None]]:
    return handler if inspect.iscoroutinefunction(handler) else partial(_call_in_thread, handler)


async def _call_in_thread(handler: Handler, message: Message) -> None:
    """Cancellation abandons the thread, since none can be stopped."""
    _abandoned_calls.difference_update([call for call in _abandoned_calls if not call.locked()])
    if len(_abandoned_calls) >= MAX_ABANDONED_THREADS:
        raise OutageError(
            f"{MAX_ABANDONED_THREADS} cancelled handlers still run in threads: end them, or restart the app"
        )
    is_running = threading.Lock()

    def run_handler() -> Awaitable[None] | None:
        with is_running:
            return handler(message)

    # A worker runs one handler at a time. With the default limiter, hung handlers would block the app's own routes.
    limiter = anyio.CapacityLimiter(math.inf)
    try:
        result = await anyio.to_thread.run_sync(run_handler, abandon_on_cancel=True, limiter=limiter)
    finally:
        if is_running.locked():
            _abandoned_calls.add(is_running)
    if inspect.isawaitable(result):
        await result
