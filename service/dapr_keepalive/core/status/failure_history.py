"""Remembers when workers began to fail, so that a worker's page can show failures that have ended."""

from collections import deque

from dapr_keepalive.core.model import Outcome, WorkerId
from dapr_keepalive.core.status.values import PastFailure

MAX_FAILURES = 1000
MAX_FAILURES_PER_WORKER = 10


class FailureHistory:
    """It holds the latest `MAX_FAILURES` of all workers together."""

    def __init__(self) -> None:
        self._failures: deque[tuple[WorkerId, Outcome, float]] = deque(maxlen=MAX_FAILURES)

    def record_change(self, worker: WorkerId, outcome: Outcome, now: float) -> None:
        if outcome.reason:
            self._failures.appendleft((worker, outcome, now))

    def list_failures(self, worker: WorkerId, now: float) -> list[PastFailure]:
        """Return the worker's failures, newest first."""
        return [
            PastFailure(outcome.reason, outcome.detail, round(now - began_at, 3))
            for failed_worker, outcome, began_at in self._failures
            if failed_worker == worker and outcome.reason
        ][:MAX_FAILURES_PER_WORKER]
