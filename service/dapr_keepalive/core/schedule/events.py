"""Defines the scheduler's events: commands for its caller, and state changes to log."""

from msgspec import Struct

from dapr_keepalive.core.model import Outcome, Report, TouchResult, WorkerId
from dapr_keepalive.core.schedule.open_touches import OpenTouch
from dapr_keepalive.core.schedule.sweeps import Sweep


class CancelTouch(Struct, frozen=True):
    """Cancel this overdue Touch, then finish it with no outcome."""

    touch: OpenTouch


class ReloadRoster(Struct, frozen=True):
    """Load the roster, so that new workers get a Touch along with the sweep that a hint started."""


class TouchCompleted(Struct, frozen=True):
    worker: WorkerId
    result: TouchResult | None
    """It is None if the worker left the roster before its Touch."""


class SweepFinished(Struct, frozen=True):
    sweep: Sweep
    report: Report


class SweepOverran(Struct, frozen=True):
    sweep: Sweep


class TypeParked(Struct, frozen=True):
    actor_type: str
    worker_count: int
    outcome: Outcome


class TypeUnparked(Struct, frozen=True):
    actor_type: str


class WorkerChanged(Struct, frozen=True):
    """A worker began to fail, or to succeed again."""

    worker: WorkerId
    outcome: Outcome


Event = (
    CancelTouch
    | ReloadRoster
    | TouchCompleted
    | SweepFinished
    | SweepOverran
    | TypeParked
    | TypeUnparked
    | WorkerChanged
)
