"""Defines the values that every layer shares."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from msgspec import Struct

from dapr_keepalive.core.names import Shard


class WorkerId(Struct, frozen=True, gc=False):
    actor_type: str
    id: str


class Reason(StrEnum):
    """Why a Touch failed."""

    NO_HOST = "no_host"
    TIMEOUT = "timeout"
    ACTOR_ERROR = "actor_error"
    NOT_LISTENING = "not_listening"
    BAD_ID = "bad_id"
    SIDECAR = "sidecar"
    NO_RECORD = "no_record"
    RESILIENCY = "resiliency"
    DAPR_ERROR = "dapr_error"


class State(StrEnum):
    """What is known of a worker, most urgent first."""

    FAILING = "failing"
    BEHIND = "behind"
    PENDING = "pending"
    REACHED = "reached"
    LISTENING = "listening"
    STOPPED = "stopped"


class Cause(StrEnum):
    """What was observed when workers were lost. An incident names the first one for which it has evidence."""

    CONTACT_LOST = "contact_lost"
    LEADER_CHANGED = "leader_changed"
    HOST_LOST = "host_lost"
    HOST_JOINED = "host_joined"
    REBALANCED = "rebalanced"
    HOST_UNRESPONSIVE = "host_unresponsive"
    MOVED = "moved"
    NOTICE = "notice"
    DEACTIVATED = "deactivated"
    FOUND_DEAF = "found_deaf"


class RosterOrigin(Enum):
    """The origin says what writes a roster, and so what a worker's presence in it, or absence from it, proves."""

    DECLARED = auto()
    """A person or a query lists the workers, so every removal is deliberate."""
    APP_LIST = auto()
    """The app keeps a list. Stop may remove a worker from it, and so does data loss."""
    KIT_INDEX = auto()
    """This is like `APP_LIST`, and each entry also proves that the actor has saved a record."""
    STORE_KEYS = auto()
    """Each worker has a key. Stop normally keeps it, so only Delete or data loss removes a worker."""


@dataclass(frozen=True, slots=True)
class Backlog:
    """A worker's messages that are not handled, as its reply says."""

    waiting: int
    waiting_seconds: float
    failed: int


class Outcome(Struct, frozen=True, gc=False):
    """An outcome describes how one Touch ended."""

    state: State
    reason: Reason | None = None
    detail: str = ""
    host: str | None = None
    healed: bool = False
    healed_seconds: float = 0
    """The time since the self-heal, if the worker healed itself before this Touch."""
    is_unserved: bool = False
    """Whether placement knows no host for the whole actor type."""
    backlog: Backlog | None = None
    """It is set only if the worker is behind, or has failed messages."""
    attention_ids: tuple[str, ...] = ()
    """The other workers of the same type for which the host reports a problem."""
    is_running: bool = False
    """Whether the reply has `running: true`."""
    is_recorded: bool | None = None
    """For a stopped worker, whether the store has evidence of a Stop or a Delete. None if the reply does not say."""
    resembles_kit: bool = False
    """Whether the reply has the optional fields that the kit always sends."""


def create_failure(reason: Reason, detail: str, *, host: str | None = None, is_unserved: bool = False) -> Outcome:
    return Outcome(State.FAILING, reason, detail, host, is_unserved=is_unserved)


class Hint(Struct, frozen=True):
    """A hint is evidence that workers may be lost. It only makes workers in the roster get their Touch earlier."""

    signal: str
    actor_type: str | None = None
    """None stands for every type."""
    host: str | None = None
    """The host that lost workers, by its name in Touch replies. Its workers are Touched first."""
    is_departure: bool = False
    """Whether some host of the type has left placement."""
    seen_at: float | None = None
    """The time at which the evidence began. A sweep that started later already covers it."""
    cause: Cause | None = None
    """It is None if the hint must not open an incident."""
    healthy_at: float | None = None
    """The last time at which the signal saw the workers healthy."""


class TouchResult(Struct, frozen=True):
    """This is the result of a Touch that was requested for one worker."""

    outcome: Outcome
    started: float
    seconds: float


class Probe(Struct, frozen=True):
    """A probe names the worker to Touch, with the host and the speed of its last Touch."""

    worker: WorkerId
    host: str | None = None
    was_fast: bool = False


@dataclass(frozen=True)
class Limits:
    interval: float = 600.0
    refresh: float = 10.0
    max_in_flight: int = 64
    max_per_second: float | None = None
    touch_timeout: float = 10.0
    shard: Shard = Shard()  # noqa: RUF009 - a tuple is immutable, so it is safe to share


@dataclass(frozen=True)
class Contact:
    """Whether the sidecar answers and is connected to placement."""

    ok: bool = False
    detail: str = "the sidecar has not been asked yet"
    app_port: int | None = None
    dapr_version: str = ""
    sidecar_answered: bool = False


@dataclass(frozen=True)
class Failure:
    actor_type: str
    id: str
    reason: Reason
    detail: str


@dataclass(frozen=True)
class Report:
    """How a sweep ended."""

    workers: int
    touched: int
    failed: int
    healed: int
    roster_fresh: bool
    duration_seconds: float
    overran: bool
    trigger: str
    shard: str
    failures: list[Failure]

    @property
    def is_clean(self) -> bool:
        return self.roster_fresh and not self.failed


SLOW_SECONDS = 0.95
"""Dapr retries a lost host once a second, so a Touch during an outage takes at least this long."""

BEHIND_SECONDS = 60.0
"""A worker is behind once its oldest message has waited longer."""

MAX_ATTENTION_IDS = 10

UNREACHABLE_REASONS = frozenset({Reason.NO_HOST, Reason.SIDECAR})
"""These reasons concern the route to a worker, and not the worker itself."""

PERMANENT_REASONS = frozenset({Reason.BAD_ID, Reason.NO_RECORD})
"""These reasons concern one worker, and no retry can clear them."""
