"""Runs a blocking roster reader in a thread."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue

from dapr_keepalive.core.errors import RosterError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.roster.records import Batch

BATCH_SIZE = 1000
"""This is large enough to amortize thread switches, and small enough for a batch to stay in the CPU cache."""
MAX_READERS = 4
"""A thread that is blocked in a system call cannot be stopped, so the number of threads is limited."""


class ThreadedSource:
    name: str
    advice_when_empty = ""
    origin = RosterOrigin.DECLARED

    def __init__(self) -> None:
        self._reader_slots = threading.BoundedSemaphore(MAX_READERS)

    def iter_batches(self) -> Generator[Batch]:
        raise NotImplementedError

    async def read_batches(self) -> AsyncGenerator[Batch]:
        """The thread reads a batch only on request, so only one is in memory, and the event loop is rarely delayed."""
        if not self._reader_slots.acquire(blocking=False):
            raise RosterError(f"{self.name} still has {MAX_READERS} earlier reads hanging; check the store")
        requests: SimpleQueue[Future[Batch | None] | None] = SimpleQueue()
        # A daemon thread, unlike a pool's thread, cannot delay the exit.
        threading.Thread(target=self._serve_requests, args=(requests,), name="roster", daemon=True).start()

        def request_batch() -> asyncio.Future[Batch | None]:
            # As a local of `read_batches`, a failed request would form a reference cycle with its error, and keep a
            # whole file in memory.
            requests.put(request := Future[Batch | None]())
            return asyncio.wrap_future(request)

        try:
            while (batch := await request_batch()) is not None:
                yield batch
        finally:
            requests.put(None)

    def _serve_requests(self, requests: SimpleQueue[Future[Batch | None] | None]) -> None:
        try:
            with closing(self.iter_batches()) as batches:
                while (request := requests.get()) and request.set_running_or_notify_cancel():
                    try:
                        request.set_result(next(batches, None))
                    except Exception as error:  # noqa: BLE001 - raised again on the loop
                        request.set_exception(error)
        finally:
            self._reader_slots.release()
