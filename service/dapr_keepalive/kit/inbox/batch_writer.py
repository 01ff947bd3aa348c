"""Writes batches to an actor's state whenever they are due. It never needs the actor's turn."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.client import is_actor_inactive
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks, ScheduledTask
from dapr_keepalive.kit.inbox.term_store import SupersededError
from dapr_keepalive.supervisor import SHORT_BACKOFF_SECONDS, Backoff

log = logging.getLogger("dapr_keepalive.kit")

MAX_BACKOFF_SECONDS = 1.0
FAILURES_BEFORE_REPORT = 7


class BatchSource[Batch](Protocol):
    @property
    def write_due_at(self) -> float | None:
        """It is None if there is nothing to write."""

    def prepare_batch(self, now: float) -> Batch: ...

    def confirm_batch(self, batch: Batch) -> None: ...


class BatchWriter[Batch]:
    """Writes hold `lock`, so that none overlap. A failed write is retried until the writer is closed."""

    def __init__(
        self,
        worker_id: WorkerId,
        source: BatchSource[Batch],
        write_batch: Callable[[Batch], Awaitable[None]],
        tasks: BackgroundTasks,
        on_fenced: Callable[[], None],
    ) -> None:
        """`on_fenced` is called whenever a write shows that the actor is, or has been, on another host."""
        self.lock = asyncio.Lock()
        self.is_closed = False
        self._worker_id = worker_id
        self._source = source
        self._write_batch = write_batch
        self._on_fenced = on_fenced
        self._backoff = Backoff(MAX_BACKOFF_SECONDS, SHORT_BACKOFF_SECONDS)
        self._last_error = ""
        self.reschedule = ScheduledTask(tasks, self._get_due_time, self._write_or_back_off).reschedule

    @property
    def problem(self) -> str:
        is_failing = self._backoff.failure_count >= FAILURES_BEFORE_REPORT and self._source.write_due_at is not None
        return f"its messages cannot be stored: {self._last_error}" if is_failing else ""

    async def write_due_batch(self, now: float) -> None:
        """Raises `KeepaliveError`."""
        async with self.lock:
            if (due_time := self._source.write_due_at) is not None and due_time <= now:
                batch = self._source.prepare_batch(now)
                await self._write_batch(batch)
                self._source.confirm_batch(batch)
                self._backoff.reset()

    def close(self) -> None:
        self.is_closed = True

    def _get_due_time(self) -> float | None:
        due_time = None if self.is_closed else self._source.write_due_at
        return None if due_time is None else max(due_time, self._backoff.ready_at)

    async def _write_or_back_off(self) -> None:
        try:
            await self.write_due_batch(get_time())
        except KeepaliveError as error:
            self._last_error = str(error)
            self._backoff.record_failure(get_time())
            if self._backoff.failure_count == FAILURES_BEFORE_REPORT:
                log.warning("%r cannot store messages, so they wait on the broker: %r", self._worker_id, str(error))
            if isinstance(error, SupersededError) or is_actor_inactive(error):
                self._on_fenced()
