"""Logs one line for each sweep and each state change, with a rate limit for outages."""

import msgspec
import structlog

from dapr_keepalive.core.advice import ADVICE
from dapr_keepalive.core.ports import Source
from dapr_keepalive.core.roster.load import LoadSummary
from dapr_keepalive.core.schedule.events import (
    Event,
    SweepFinished,
    SweepOverran,
    TypeParked,
    TypeUnparked,
    WorkerChanged,
)
from dapr_keepalive.core.status.values import Incident
from dapr_keepalive.keeper.loader import explain_empty_roster
from dapr_keepalive.keeper.log_limiter import LogLimiter

log = structlog.get_logger()


class EventLog:
    """Keeps the last roster problems that it logged, so that it logs each one only when it changes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._worker_log, self._type_log, self._roster_log, self._incident_log = (LogLimiter() for _ in range(4))
        self._last_error: str | None = None
        self._last_empty_reason: str | None = None
        self._last_problems: list[str] = []
        self._had_mismatches = False

    def log_event(self, event: Event) -> None:
        match event:
            case SweepFinished(_, report):
                log.info(
                    "sweep finished", **{name: value for name, value in vars(report).items() if name != "failures"}
                )
            case SweepOverran(sweep):
                log.warning(
                    "a sweep has outlasted the interval",
                    trigger=sweep.trigger,
                    waiting=sweep.waiting_count,
                    advice="Raise the interval or the caps, or add shards.",
                )
            case TypeParked(actor_type, worker_count, outcome) if outcome.reason:
                self._type_log.write_line(
                    "warning",
                    "actor type parked",
                    actor_type=actor_type,
                    waiting=worker_count,
                    reason=outcome.reason.value,
                    detail=outcome.detail,
                    advice=ADVICE[outcome.reason],
                )
            case TypeUnparked(actor_type):
                self._type_log.write_line("info", "actor type answers again", actor_type=actor_type)
            case WorkerChanged(worker, outcome) if outcome.reason:
                self._worker_log.write_line(
                    "warning",
                    "worker failing",
                    actor_type=worker.actor_type,
                    id=worker.id,
                    reason=outcome.reason.value,
                    detail=outcome.detail,
                    advice=ADVICE[outcome.reason],
                )
            case WorkerChanged(worker, _):
                self._worker_log.write_line("info", "worker recovered", actor_type=worker.actor_type, id=worker.id)

    def log_incident(self, incident: Incident) -> None:
        self._incident_log.write_line("warning", "incident ended", **msgspec.to_builtins(incident))

    def log_load(self, summary: LoadSummary) -> None:
        if summary.error and summary.error != self._last_error:
            self._roster_log.write_line("warning", "roster not read whole; known workers are kept", error=summary.error)
        elif self._last_error and not summary.error:
            self._roster_log.write_line("info", "roster read whole again", workers=summary.workers)
        self._last_error = summary.error
        if summary.failed:
            return
        empty_reason = explain_empty_roster(summary, self._source)
        if empty_reason and empty_reason != self._last_empty_reason:
            self._roster_log.write_line("warning", "no workers", detail=empty_reason)
        if summary.problems and summary.problems != self._last_problems:
            self._roster_log.write_line("warning", "records skipped", first=summary.problems, skipped=summary.skipped)
        if summary.doubts and not self._had_mismatches:
            self._roster_log.write_line("warning", "the settings may not fit the records", doubts=summary.doubts)
        self._last_empty_reason, self._last_problems = empty_reason, summary.problems
        self._had_mismatches = bool(summary.doubts)
