"""Provides an event loop for code that uses no sockets. Its clock jumps to the next timer instead of waiting."""

import asyncio
import selectors


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *arguments):
        """The clock would jump while a thread ran, so the function runs on the loop."""
        future = self.create_future()
        self.call_soon(lambda: future.done() or future.set_result(function(*arguments)))
        return future
