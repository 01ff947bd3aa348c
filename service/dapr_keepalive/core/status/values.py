"""Defines the values that describe the service. The page, the metrics and readiness read nothing else."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from dapr_keepalive.core.model import Backlog, Cause, Contact, Reason, Report, State
from dapr_keepalive.core.roster.load import LoadSummary


class Bound(StrEnum):
    AT_MOST = "at_most"
    AT_LEAST = "at_least"


@dataclass(frozen=True)
class Trouble:
    reason: Reason
    detail: str
    advice: str
    age_seconds: float
    """The time since the failure began."""
    bound: Bound | None = None
    """It is `at_least` if this process has seen no success, because the failure may then be older."""


@dataclass(frozen=True)
class HostStatus:
    name: str
    workers: int
    answered_age_seconds: float
    stalled: bool


@dataclass(frozen=True)
class StoppedTotals:
    """These cover the workers that the kit's index lists as stopped, and those that have replied so."""

    workers: int = 0
    paused: int = 0
    """How many of the stopped workers `resume` would start."""
    messages_waiting: int = 0
    messages_failed: int = 0
    problem: str | None = None
    """It says why the latest read of the index failed. The counts are then older."""


@dataclass(frozen=True)
class TypeStatus:
    actor_type: str
    workers: int
    states: dict[State, int]
    hosts: int
    parked: Trouble | None
    by_host: list[HostStatus] = field(default_factory=list)
    reasons: dict[Reason, int] = field(default_factory=dict)
    """The number of failing workers for each reason. It is empty while the type is parked."""
    healing: bool = False
    """Whether a hint has arrived whose sweep has not ended."""
    messages_waiting: int = 0
    """This field and the next cover only the running workers that are behind or have failed messages."""
    oldest_message_seconds: float = 0
    messages_failed: int = 0
    """It includes those of stopped workers."""
    unlisted_workers: int = 0
    """How many workers still run although their records have disappeared from the roster."""
    unlisted_ids: list[str] = field(default_factory=list)
    """The ids of the first few unlisted workers."""
    stopped_but_listed: bool = False
    """Whether the roster keeps saying running of workers that reply that they are stopped."""
    kit: bool = False
    """Whether a host has served the type with the kit, so that its workers can be operated."""
    stopped: StoppedTotals = field(default_factory=StoppedTotals)


@dataclass(frozen=True)
class Incident:
    actor_type: str
    cause: Cause
    hosts: list[str]
    """The hosts that were lost or unresponsive, where replies named them."""
    began: datetime
    ended: datetime | None
    workers: int
    healed_workers: int
    failing_workers: int
    deaf_seconds: float
    """The longest time for which any of the workers was deaf."""
    median_deaf_seconds: float | None
    slowest_heal_seconds: float | None
    """This field and the previous one cover only the healed workers. Both are None until one has healed."""
    bound: Bound | None
    """It is None if the durations are measured, and not bounds."""
    destination_hosts: list[str] = field(default_factory=list)
    """The hosts to which workers moved, where replies named them."""


@dataclass(frozen=True)
class Minute:
    failed: int
    healed: int


@dataclass(frozen=True)
class RosterStatus:
    source: str
    age_seconds: float | None
    """The time since the last load that did not fail as a whole, or None if there has been none."""
    errors: int
    last_load: LoadSummary | None
    slow: bool = False
    """Whether the running load has taken far longer than the recent ones."""


@dataclass(frozen=True)
class PastSweep:
    age_seconds: float
    report: Report


@dataclass(frozen=True)
class Counts:
    touches: dict[str, int]
    healed: int
    sweeps: dict[str, int]
    overruns: int


@dataclass(frozen=True)
class Status:
    shard: str
    interval_seconds: float
    started: datetime
    uptime_seconds: float
    """The status covers only the time since this process started."""
    roster: RosterStatus
    types: list[TypeStatus]
    open_touches: int
    overdue_touches: int
    open_sweeps: int
    oldest_touch_age_seconds: float
    """The longest that any worker has gone without a successful Touch."""
    sweeps: list[PastSweep]
    incidents: list[Incident]
    timeline: list[Minute]
    """One entry for each minute of the last hour, oldest first."""
    totals: Counts
    next_sweep_seconds: float | None = None
    contact: Contact = field(default_factory=Contact)
    signals: dict[str, str | None] = field(default_factory=dict)
    """The problem of each signal in use, or None for one that works."""
    blind_spot: str | None = None
    """It describes a loss that no signal in use can detect, and the setting that would detect it."""

    def count_workers(self, *states: State) -> int:
        return sum(actor_type.states[state] for actor_type in self.types for state in states)


@dataclass(frozen=True)
class WorkerStatus:
    actor_type: str
    id: str
    state: State
    host: str | None
    last_success_age_seconds: float | None
    trouble: Trouble | None
    backlog: Backlog | None
    paused: bool = False


@dataclass(frozen=True)
class PastFailure:
    reason: Reason
    detail: str
    age_seconds: float
    """The time since the failure began."""


@dataclass(frozen=True)
class WorkerQuery:
    state: State | None = None
    actor_type: str | None = None
    search: str = ""
    """The text that the id must contain."""
    offset: int = 0
    limit: int = 100
    reason: Reason | None = None
    host: str | None = None
    failed_messages: bool = False
    paused: bool = False
    ignore_case: bool = False
    hide_parked: bool = False


@dataclass(frozen=True)
class WorkerPage:
    total: int
    offset: int
    workers: list[WorkerStatus]
