"""Provides the facade that the timer, the signals and the routes call."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from dapr_keepalive.core.errors import RosterError, TooManySweepsError, UnknownWorkerError
from dapr_keepalive.core.model import Hint, Limits, Outcome, Probe, Reason, Report, TouchResult, WorkerId
from dapr_keepalive.core.ports import Source, Toucher
from dapr_keepalive.core.roster.classify import Rules, SkipReason
from dapr_keepalive.core.roster.load import LoadSummary
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.events import (
    Event,
    ReloadRoster,
    SweepFinished,
    SweepOverran,
    TouchCompleted,
    WorkerChanged,
)
from dapr_keepalive.core.schedule.open_touches import OpenTouch
from dapr_keepalive.core.schedule.probes import ProbeRotation
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.schedule.sweeps import create_poke_report
from dapr_keepalive.core.status.failure_history import FailureHistory
from dapr_keepalive.core.status.incidents import IncidentTracker
from dapr_keepalive.core.status.search import query_workers
from dapr_keepalive.core.status.stopped import StoppedEntry, StoppedWorkers
from dapr_keepalive.core.status.totals import Totals
from dapr_keepalive.core.status.values import PastFailure, RosterStatus, Status, WorkerPage, WorkerQuery, WorkerStatus
from dapr_keepalive.core.status.views import build_status, find_worker_status
from dapr_keepalive.keeper.dispatcher import TouchDispatcher
from dapr_keepalive.keeper.event_log import EventLog
from dapr_keepalive.keeper.histograms import Histograms
from dapr_keepalive.keeper.loader import LoadRequest, RosterLoader

MAX_OPEN_SWEEPS = 100
LOOKUP_TIMEOUT_SECONDS = 0.1
UNLIMITED_RELOAD_SECONDS = 0.1
"""A load that takes longer is not repeated for each of an operator's commands."""


class Keeper:
    """Every caller that waits for a sweep or a Touch gets a result, and every change wakes the dispatcher."""

    def __init__(
        self,
        source: Source,
        toucher: Toucher,
        rules: Rules,
        limits: Limits,
        is_sidecar_responsive: Callable[[float], bool] = lambda _: True,
    ) -> None:
        """`is_sidecar_responsive` says whether the service's own sidecar has answered promptly since a given time."""
        self.shard = str(limits.shard)
        self.histograms = Histograms()
        self.stopped = StoppedWorkers()
        self._failure_history = FailureHistory()
        self._totals = Totals(started_at=_get_loop_time())
        self._incidents = IncidentTracker(time.time() - _get_loop_time(), is_sidecar_responsive)
        self._scheduler = Scheduler(limits, self._on_outcome, source.origin)
        self._last_timer_sweep_at: float | None = None
        self._event_log = EventLog(source)
        self._rotation = ProbeRotation(self._scheduler)
        self._dispatcher = TouchDispatcher(self._scheduler, toucher, self._on_event)
        self._loader = RosterLoader(self._scheduler, source, rules, self._on_load)
        self._result_futures: dict[WorkerId, asyncio.Future[TouchResult | None]] = {}

    async def run(self) -> None:
        """Do the work that the other methods request, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._dispatcher.run(), name="dispatcher")
            group.create_task(self._loader.run(), name="loader")
            group.create_task(self._end_incidents(), name="incidents")

    def start_timer_sweep(self, trigger: str) -> None:
        """Start a sweep that is exempt from `MAX_OPEN_SWEEPS`."""
        self._last_timer_sweep_at = _get_loop_time()
        self._loader.request_load(trigger)

    def start_sweep(self, trigger: str) -> LoadRequest:
        if self._loader.unfinished_sweep_count >= MAX_OPEN_SWEEPS:
            raise TooManySweepsError(f"{MAX_OPEN_SWEEPS} sweeps are unfinished; wait for one to end")
        return self._loader.request_load(trigger)

    async def run_sweep(self, trigger: str) -> Report:
        """Run a sweep and return its report. Raise `RosterError` if no load has ever succeeded."""
        request = self.start_sweep(trigger)
        if report := await asyncio.shield(request.report_future):
            return report
        raise RosterError(request.load_future.result().summary.error)

    async def touch_worker(self, worker: WorkerId) -> TouchResult:
        """Touch `worker`, after a reload if it is unknown. Raise `UnknownWorkerError` if the roster lacks it."""
        reason = "it has just left the roster"
        if worker not in self._scheduler:
            reason = (await asyncio.shield(self._loader.request_load(None, worker).load_future)).explain_absence(worker)
        if result := await self.probe_worker(worker):
            return result
        raise UnknownWorkerError(f"{worker.actor_type}/{worker.id} was not Touched: {reason}")

    def create_report(self, worker: WorkerId, result: TouchResult) -> Report:
        """Return the result of one Touch in the form of a sweep's report."""
        summary = self.get_roster_status().last_load
        return create_poke_report(worker, result, self.shard, is_roster_fresh=bool(summary and not summary.error))

    async def probe_worker(self, worker: WorkerId) -> TouchResult | None:
        """Touch `worker` and return the result, or None if it is not in the roster."""
        if worker not in self._result_futures:
            self._result_futures[worker] = asyncio.Future()
        self.request_touch(worker)
        return await asyncio.shield(self._result_futures[worker])

    def select_probes(self) -> list[Probe]:
        return self._rotation.select_probes()

    def add_hint(self, hint: Hint) -> None:
        for actor_type in self._scheduler.add_hint(hint, _get_loop_time()):
            self._incidents.record_hint(actor_type, hint, _get_loop_time())
        self._dispatcher.wake_up()

    def defer_hints(self, seconds: float) -> None:
        self._scheduler.defer_hints(seconds, _get_loop_time())
        self._dispatcher.wake_up()

    def get_roster_status(self) -> RosterStatus:
        """Return the roster's part of the status, which takes constant time."""
        return self._loader.get_status(_get_loop_time())

    def get_status(self) -> Status:
        status = build_status(
            self._scheduler, self.stopped, self.get_roster_status(), self._totals, self._incidents, _get_loop_time()
        )
        if self._last_timer_sweep_at is None:
            return status
        return replace(
            status,
            next_sweep_seconds=round(max(0, self._last_timer_sweep_at + status.interval_seconds - _get_loop_time()), 3),
        )

    def list_workers(self, query: WorkerQuery) -> WorkerPage:
        return query_workers(self._scheduler, self.stopped, query, _get_loop_time())

    def find_worker(self, worker: WorkerId) -> WorkerStatus | None:
        return find_worker_status(self._scheduler, self.stopped, worker, _get_loop_time())

    def list_past_failures(self, worker: WorkerId) -> list[PastFailure]:
        return self._failure_history.list_failures(worker, _get_loop_time())

    def is_in_roster(self, worker: WorkerId) -> bool:
        return worker in self._scheduler

    def find_host(self, worker: WorkerId) -> str | None:
        actor_type = self._scheduler.types.get(worker.actor_type)
        return actor_type.table.find_host(worker.id) if actor_type else None

    def find_ids_with_failed_messages(self, type_name: str) -> set[str]:
        actor_type = self._scheduler.types.get(type_name)
        stopped_ids = {actor_id for actor_id, entry in self.stopped.get_entries(type_name).items() if entry.failed}
        return stopped_ids | (actor_type.backlogs.find_ids_with_failed() if actor_type else set())

    def list_roster_ids(self, type_name: str) -> list[str]:
        actor_type = self._scheduler.types.get(type_name)
        return list(actor_type.table) if actor_type else []

    def get_kit_evidence(self) -> dict[str, bool | None]:
        """Return whether the replies of each type in the roster resemble the kit's, or None if there has been none."""
        return {name: actor_type.resembles_kit for name, actor_type in self._scheduler.types.items()}

    def get_latest_load(self) -> tuple[int, set[str]]:
        """Return the number of the latest load, and the types that had records of stopped workers in it."""
        return self._loader.load_count, self._loader.stopped_type_names

    def record_stop(self, worker: WorkerId, entry: StoppedEntry | None) -> None:
        """An operator has stopped `worker`, or has deleted it if `entry` is None."""
        self.stopped.set_entry(worker, entry)
        self._scheduler.record_stop(worker, _get_loop_time())
        self._dispatcher.wake_up()

    def record_start(self, worker: WorkerId) -> None:
        """An operator has started `worker`. It is Touched once a load shows it."""
        self.stopped.set_entry(worker, None)
        self.request_touch(worker)

    def request_touch(self, worker: WorkerId) -> None:
        """Touch `worker` soon, if it is in the roster."""
        self._scheduler.request_touch(worker, _get_loop_time())
        self._dispatcher.wake_up()

    async def reload_roster(self, timeout: float) -> None:
        """Request a load, and wait up to `timeout` for it. A roster that is slow to load has a rate limit."""
        if self._loader.expected_seconds < UNLIMITED_RELOAD_SECONDS:
            await asyncio.wait([self._loader.request_load().load_future], timeout=timeout)
        else:
            self._scheduler.request_reload()
            self._dispatcher.wake_up()

    async def find_skip_reason(self, actor_id: str) -> SkipReason | None:
        """Return why the roster's record of `actor_id` is skipped. A large roster needs a second call for that."""
        if not (reason := self._loader.watch_absence(actor_id)).done():
            self._scheduler.request_reload()
            self._dispatcher.wake_up()
            if self._loader.is_fast:
                await asyncio.wait([reason], timeout=LOOKUP_TIMEOUT_SECONDS)
        return reason.result() if reason.done() else None

    async def _end_incidents(self) -> None:
        while True:
            await asyncio.sleep(1)
            for incident in self._incidents.pop_ended_incidents(_get_loop_time()):
                self._event_log.log_incident(incident)
                self.histograms.deaf_seconds.record_value(incident.deaf_seconds)

    def _on_outcome(self, actor_type: ActorType, touch: OpenTouch, outcome: Outcome, now: float) -> None:
        self._incidents.record_outcome(actor_type, touch, outcome, now)
        if not touch.is_overdue or outcome.reason is Reason.TIMEOUT:  # A late answer was counted when it timed out.
            self._totals.record_touch(outcome, now, was_failing=touch.worker.id in actor_type.health.failing)
            self.histograms.touch_seconds.record_value(now - touch.started)

    def _on_load(self, summary: LoadSummary) -> None:
        self._event_log.log_load(summary)
        self._dispatcher.wake_up()

    def _on_event(self, event: Event) -> None:
        self._event_log.log_event(event)
        match event:
            case ReloadRoster():
                self._loader.request_load()
            case SweepFinished(sweep, report):
                self._totals.record_sweep(report, _get_loop_time())
                self._loader.resolve_sweep(sweep, report)
            case SweepOverran():
                self._totals.record_overrun()
            case WorkerChanged(worker, outcome):
                self._failure_history.record_change(worker, outcome, _get_loop_time())
            case TouchCompleted(worker, result) if future := self._result_futures.pop(worker, None):
                future.set_result(result)


def _get_loop_time() -> float:
    return asyncio.get_running_loop().time()
