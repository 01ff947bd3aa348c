"""Defines the results of an operator's commands. The admin API returns them as JSON."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from dapr_keepalive.core.model import Failure
from dapr_keepalive.core.status.values import PastFailure, WorkerStatus

MAX_LISTED_WORKERS = 100
"""One listing of failed messages calls at most this many workers."""


class Action(StrEnum):
    START = "start"
    STOP = "stop"
    DELETE = "delete"
    PAUSE = "pause"
    RESUME = "resume"
    RETRY = "retry"
    DISCARD = "discard"


@dataclass(frozen=True)
class TopicDetail:
    pubsub: str
    name: str
    fanout: bool = False
    match: dict[str, Any] | None = None

    def __str__(self) -> str:
        if self.match:
            return f"{self.pubsub}/{self.name}, where {json.dumps(self.match, ensure_ascii=False)}"
        return f"{self.pubsub}/{self.name}{', every message' if self.fanout else ''}"


@dataclass(frozen=True, kw_only=True)
class WorkerDetail(WorkerStatus):
    kit: bool
    recent_failures: list[PastFailure]
    """The latest failures of its Touches, newest first."""
    call_error: str | None = None
    """It says why the worker itself could not be inspected. The other fields then come from its Touches."""
    problem: str | None = None
    topics: list[TopicDetail] | None = None
    last_error: str | None = None
    """The last error of a handler on the worker's current host."""
    dropped: int = 0
    """How many of its messages a router has moved to the dead topic."""
    config: Any = None
    """It is null unless it was requested."""


@dataclass(frozen=True)
class WorkerChange:
    """The state of a worker after a Start, a Stop or a Delete."""

    action: Action
    actor_type: str
    id: str
    host: str | None
    running: bool
    listening: bool
    problem: str | None
    waiting: int
    failed: int


@dataclass(frozen=True)
class FailedMessage:
    key: str
    id: str
    pubsub: str
    topic: str
    content_type: str
    bytes: int
    preview: str
    error: str
    attempts: int
    failed_at: str


@dataclass(frozen=True)
class WorkerMessages:
    actor_type: str
    id: str
    failed: int
    """The number of its failed messages, which can exceed those listed."""
    messages: list[FailedMessage]


@dataclass(frozen=True)
class FailedListing:
    shard: str
    total: int
    """The number of selected workers that have failed messages."""
    offset: int
    workers: list[WorkerMessages]
    failures: list[Failure] = field(default_factory=list)
    """The workers on this page that could not be called."""
    warnings: list[str] = field(default_factory=list)
    """Each names workers that the selection may have missed."""


@dataclass(frozen=True)
class BulkProgress:
    workers: int
    done: int
    failures: list[Failure]
    """Those since the previous progress line."""


@dataclass
class BulkReport:
    action: Action
    shard: str
    workers: int
    """The number of selected workers."""
    done: int = 0
    """How many were called. It is less than `workers` only if the work was ended early."""
    changed: int = 0
    messages: int = 0
    """How many messages were retried or discarded."""
    messages_left: int = 0
    """How many failed messages the workers that replied still keep."""
    duration_seconds: float = 0
    failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return self.done == self.workers and not self.failures
