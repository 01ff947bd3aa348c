"""Tells the kit that the server has been asked to exit. The lifespan ends only after every open request has."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType


@contextmanager
def observe_exit_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` on the event loop, in addition to each handler that the server has installed."""
    loop = asyncio.get_running_loop()

    def handle_signal(server_handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(on_signal)
        server_handler(number, frame)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    server_handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    for number, handler in server_handlers.items():
        signal.signal(number, partial(handle_signal, handler))
    try:
        yield
    finally:
        for number, handler in server_handlers.items():
            signal.signal(number, handler)
