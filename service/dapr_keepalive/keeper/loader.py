"""Loads the roster, and then starts the sweep that waited for it. Only one load runs at a time."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from dapr_keepalive.core.errors import RosterError
from dapr_keepalive.core.model import Report, WorkerId
from dapr_keepalive.core.ports import STALL_TIMEOUT_SECONDS, Source
from dapr_keepalive.core.roster.classify import Rules, SkipReason
from dapr_keepalive.core.roster.load import LoadSummary, RosterLoad
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.schedule.sweeps import Sweep
from dapr_keepalive.core.status.values import RosterStatus
from dapr_keepalive.core.text import describe_error, format_counts
from dapr_keepalive.supervisor import Backoff

EMPTY_RELOAD_SECONDS = 30.0
REFRESH_DELAY_FACTOR = 100
"""A refresh waits for this many load times, so that it takes at most 1% of the time."""

MAX_WATCHED_IDS = 32


@dataclass
class LoadRequest:
    """Merges all requests since the last load started, so that one load serves them."""

    trigger: str | None = None
    """None requests a load with no sweep."""
    tracked_workers: list[WorkerId] = field(default_factory=list)
    load_future: asyncio.Future[RosterLoad] = field(default_factory=asyncio.Future)
    report_future: asyncio.Future[Report | None] = field(default_factory=asyncio.Future)
    """Its result is None if no load has ever succeeded."""


async def run_load(load: RosterLoad, source: Source) -> LoadSummary:
    """Apply every batch of `source` to `load`. An error or a timeout is returned in the summary, not raised."""
    clock = asyncio.get_running_loop().time
    try:
        async with aclosing(source.read_batches()) as batches:
            while True:
                async with asyncio.timeout(STALL_TIMEOUT_SECONDS):
                    batch = await anext(batches, None)
                if batch is None:
                    break
                load.apply_batch(batch, clock())
                await asyncio.sleep(0)
    except TimeoutError:
        return load.finish_summary(
            f"{source.name} timed out after {STALL_TIMEOUT_SECONDS:g} s with no data; check the store"
        )
    except RosterError as error:
        return load.finish_summary(str(error))
    except Exception as error:  # noqa: BLE001 - no roster may crash the service
        return load.finish_summary(f"{source.name} could not be read: {describe_error(error)}")
    for _ in load.prune_absent_workers(clock()):
        await asyncio.sleep(0)
    return load.finish_summary()


def explain_empty_roster(summary: LoadSummary, source: Source) -> str | None:
    """Return why a successful load found no workers, or None if it found some or failed."""
    if summary.workers or summary.failed:
        return None
    if not summary.records:
        return f"{source.name} has no records. {source.advice_when_empty}".strip()
    return (
        f"none of the {summary.records} records is a running worker. Skipped: {format_counts(summary.skipped)}. "
        f"Status values: {format_counts(summary.status_values)}. "
        f"Routing values: {format_counts(summary.routing_values)}. "
        "Compare them with KEEPALIVE_RUNNING_VALUES, KEEPALIVE_ROUTED_VALUES and the _FIELD settings."
    )


class RosterLoader:
    """Each request is served by a load that starts after it. Between requests, the roster is refreshed periodically."""

    def __init__(
        self, scheduler: Scheduler, source: Source, rules: Rules, on_load: Callable[[LoadSummary], None]
    ) -> None:
        self._scheduler = scheduler
        self._source = source
        self._rules = rules
        self._on_load = on_load
        self._next_request: LoadRequest | None = None
        self._request_event = asyncio.Event()
        self._requests_by_sweep: dict[Sweep, LoadRequest] = {}
        self._summary: LoadSummary | None = None
        self._loaded_at: float | None = None
        self._error_count = 0
        self._load_started_at: float | None = None
        self._durations: deque[float] = deque(maxlen=5)
        """The durations of the last few loads. The shortest is the estimate, because the others may include stalls."""
        self._absence_futures: dict[str, asyncio.Future[SkipReason | None]] = {}
        self.load_count = 0
        self.stopped_type_names: set[str] = set()
        """The types that had records of stopped workers in the latest load."""

    @property
    def unfinished_sweep_count(self) -> int:
        return len(self._requests_by_sweep)

    @property
    def expected_seconds(self) -> float:
        return min(self._durations, default=0)

    @property
    def is_fast(self) -> bool:
        """Whether a load takes under a second."""
        return self.expected_seconds < 1

    def request_load(self, trigger: str | None = None, *tracked_workers: WorkerId) -> LoadRequest:
        request = self._next_request = self._next_request or LoadRequest()
        request.trigger = request.trigger or trigger
        request.tracked_workers += tracked_workers
        self._request_event.set()
        return request

    def resolve_sweep(self, sweep: Sweep, report: Report) -> None:
        if (request := self._requests_by_sweep.pop(sweep, None)) and not request.report_future.done():
            request.report_future.set_result(report)

    def get_status(self, now: float) -> RosterStatus:
        age = None if self._loaded_at is None else round(now - self._loaded_at, 3)
        is_slow = (
            age is not None
            and self._load_started_at is not None
            and now - self._load_started_at > 5 + 3 * min(self._durations)
        )
        return RosterStatus(self._source.name, age, self._error_count, self._summary, is_slow)

    def watch_absence(self, actor_id: str) -> asyncio.Future[SkipReason | None]:
        """Return a future of why the latest load skipped `actor_id`, if it did. Loads track the most recent ids."""
        self._absence_futures[actor_id] = (
            self._absence_futures.pop(actor_id) if actor_id in self._absence_futures else asyncio.Future()
        )
        if len(self._absence_futures) > MAX_WATCHED_IDS:
            del self._absence_futures[next(iter(self._absence_futures))]
        return self._absence_futures[actor_id]

    async def run(self) -> None:
        backoff, delay = Backoff(), None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._request_event.wait()
            request, self._next_request = self._next_request or LoadRequest(), None
            self._request_event.clear()
            summary = await self._serve_request(request)
            if summary.error:
                delay = backoff.record_failure(asyncio.get_running_loop().time())
            else:
                backoff.reset()
                delay = self._compute_refresh_delay(summary)

    def _compute_refresh_delay(self, summary: LoadSummary) -> float | None:
        refresh, seconds = self._scheduler.limits.refresh, min(self._durations)
        if len(self._durations) == 1 and self.is_fast:
            seconds = 0  # The first load includes connections and activations, which later loads do not repeat.
        delay = max(refresh, REFRESH_DELAY_FACTOR * seconds) if refresh else math.inf
        delay = delay if summary.workers else min(delay, EMPTY_RELOAD_SECONDS)
        return delay if delay < math.inf else None

    async def _serve_request(self, request: LoadRequest) -> LoadSummary:
        clock = asyncio.get_running_loop().time
        watched = [WorkerId("", actor_id) for actor_id in self._absence_futures]
        self._load_started_at = started_at = clock()
        load = RosterLoad(
            self._scheduler,
            self._rules,
            [*request.tracked_workers, *watched],
            follows_failure=bool(self._summary and self._summary.failed),
        )
        summary = self._summary = await run_load(load, self._source)
        now, is_first_load = clock(), self._loaded_at is None
        self._load_started_at = None
        for worker in watched:
            if future := self._absence_futures.get(worker.id):
                future = self._absence_futures[worker.id] = asyncio.Future() if future.done() else future
                future.set_result(load.find_skip_reason(worker))
        self.load_count, self.stopped_type_names = self.load_count + 1, load.stopped_type_names
        self._error_count += summary.error is not None
        if not summary.failed:
            self._loaded_at = now
            self._durations.append(now - started_at)

        self._scheduler.record_load(started_at, now, is_complete=summary.error is None)
        has_loaded = self._loaded_at is not None
        trigger = request.trigger or ("startup" if is_first_load and has_loaded else None)
        if trigger and (has_loaded or self._scheduler.types):  # A load that fails part-way can still add workers.
            self._requests_by_sweep[self._scheduler.start_sweep(trigger, started_at, now)] = request
        if not (trigger and has_loaded):
            request.report_future.set_result(None)
        request.load_future.set_result(load)
        self._on_load(summary)
        return summary
