"""Defines the JSON replies of the routes. `/openapi.json` is generated from these classes, and shows their names."""

from dataclasses import dataclass

from dapr_keepalive.core.model import Report, State
from dapr_keepalive.core.status.values import Status
from dapr_keepalive.web.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class StatusReply(Status):
    verdict: Verdict
    ready: bool
    version: str


@dataclass(frozen=True)
class WorkerReport(Report):
    state: State


@dataclass(frozen=True)
class Accepted:
    accepted: bool
    shard: str


@dataclass(frozen=True)
class Liveness:
    alive: bool


@dataclass(frozen=True)
class Readiness:
    ready: bool
    reason: str | None


@dataclass(frozen=True)
class Refusal:
    detail: str
