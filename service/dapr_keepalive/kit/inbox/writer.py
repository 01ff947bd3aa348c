"""Keeps a worker's inbox in step with its queue."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import batched

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.inbox.batch_writer import BatchWriter
from dapr_keepalive.kit.inbox.queue import READ_AHEAD_COUNT, MessageQueue
from dapr_keepalive.kit.inbox.records import AbsentRecord, WriteBatch
from dapr_keepalive.kit.inbox.store import InboxStore

log = logging.getLogger("dapr_keepalive.kit")


class InboxWriter(BatchWriter[WriteBatch]):
    """No two loads or writes of the inbox overlap."""

    def __init__(
        self,
        worker_id: WorkerId,
        queue: MessageQueue,
        store: InboxStore,
        tasks: BackgroundTasks,
        on_fenced: Callable[[], None],
    ) -> None:
        self.store = store
        self._queue = queue
        super().__init__(worker_id, queue, store.write_batch, tasks, on_fenced)

    async def load_index(self, *, force_reload: bool) -> None:
        """Without `force_reload`, the queue changes only if another host has changed the index."""
        async with self.lock:
            if await self.store.load_index() or force_reload:
                self._queue.restore_index(self.store.index)
        self.reschedule()

    async def detect_late_write(self) -> None:
        """A previous host may have stored and acknowledged messages, and then ended before it could report that."""
        with suppress(KeepaliveError):
            async with self.lock:
                if await self.store.has_changed():
                    self._on_fenced()

    async def read_ahead(self) -> None:
        keys = self._queue.list_keys_to_read()
        for key, record in zip(keys, await asyncio.gather(*map(self.store.read_record, keys)), strict=True):
            if record is AbsentRecord.MISSING and self._queue.is_stored(key):
                log.error("%r skips the message %s, which its inbox lists but the store lacks", self._worker_id, key)
            self._queue.restore_record(key, record)

    async def flush(self) -> None:
        """Return once everything that is unwritten now has been written. Raises `KeepaliveError`."""
        try:
            for _ in range(self._queue.max_batch_count):
                await self.write_due_batch(math.inf)
        finally:
            self.reschedule()

    async def erase(self) -> None:
        """Raises `KeepaliveError`."""
        async with self.lock:
            for keys in batched(self._queue.list_stored_keys(), READ_AHEAD_COUNT, strict=False):
                await asyncio.gather(*map(self.store.read_record, keys))  # This finds each record's parts.
            self._queue.discard_all()
        await self.flush()
        async with self.lock:
            await self.store.erase()
