"""Applies one action to many workers, and reports its progress."""

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from itertools import takewhile

import structlog

from dapr_keepalive.core.model import Failure, WorkerId
from dapr_keepalive.fleet.pacer import Pacer
from dapr_keepalive.fleet.values import Action, BulkProgress, BulkReport
from dapr_keepalive.fleet.worker_client import KitReply, WorkerClient
from dapr_keepalive.sidecar.kit_calls import ActorCallError

log = structlog.get_logger()

MAX_FAILURES = 1000
"""After this many failures no further worker is called, so an outage ends the job and each failure is reported."""

PROGRESS_INTERVAL_SECONDS = 0.25


class BulkJob:
    """It starts when it is created. Each action is idempotent, so a job that ends early can be run again."""

    def __init__(
        self,
        report: BulkReport,
        workers: list[WorkerId],
        client: WorkerClient,
        pacer: Pacer,
        on_finish: Callable[[], Awaitable[None]],
    ) -> None:
        self._report = report
        self._client = client
        # In a fixed order, workers that always fail could keep every run from reaching the others.
        self.task = asyncio.create_task(
            self._run_job(random.sample(workers, len(workers)), pacer, on_finish), name="bulk"
        )

    async def wait_for_report(self) -> BulkReport:
        await asyncio.shield(self.task)
        return self._report

    async def iter_progress(self) -> AsyncGenerator[BulkProgress | BulkReport]:
        """Yield the progress periodically, and then the report. Closing the generator early ends the job."""
        report, reported_count = self._report, 0
        try:
            while not self.task.done():
                new_failures, reported_count = report.failures[reported_count:], len(report.failures)
                yield BulkProgress(report.workers, report.done, new_failures)
                await asyncio.wait([self.task], timeout=PROGRESS_INTERVAL_SECONDS)
            yield await self.wait_for_report()
        finally:
            self.task.cancel()

    async def _run_job(self, workers: list[WorkerId], pacer: Pacer, on_finish: Callable[[], Awaitable[None]]) -> None:
        report, clock = self._report, asyncio.get_running_loop().time
        started_at = clock()
        try:
            await pacer.run_for_each(
                takewhile(lambda _: len(report.failures) < MAX_FAILURES, workers), self._change_worker
            )
            await on_finish()
        finally:
            report.duration_seconds = round(clock() - started_at, 3)
            log.info("bulk change ended", **vars(report) | {"failures": len(report.failures)})

    async def _change_worker(self, worker: WorkerId) -> None:
        try:
            add_reply(self._report, await self._client.change_worker(worker, self._report.action))
        except ActorCallError as error:
            self._report.done += 1
            self._report.failures.append(Failure(worker.actor_type, worker.id, error.reason, error.detail))


def add_reply(report: BulkReport, reply: KitReply) -> None:
    report.done += 1
    report.changed += reply.is_changed
    if report.action in (Action.RETRY, Action.DISCARD):
        report.messages += reply.message_count
        report.messages_left += reply.failed
