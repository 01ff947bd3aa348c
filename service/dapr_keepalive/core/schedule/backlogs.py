"""Tracks the message backlogs that one type's workers report in their replies."""

import math
from collections import OrderedDict
from collections.abc import Mapping

from dapr_keepalive.core.model import Backlog, Outcome, State

RECHECK_SECONDS = 5.0
MAX_RECHECKS_PER_SECOND = 10


class Backlogs:
    """Holds only workers that are behind or have failed messages. A worker is rechecked for as long as it is behind."""

    def __init__(self) -> None:
        self._by_id: dict[str, Backlog] = {}
        self.by_id: Mapping[str, Backlog] = self._by_id
        self._recheck_at: OrderedDict[str, float] = OrderedDict()
        self._next_allowed_at = -math.inf

    def record_reply(self, actor_id: str, outcome: Outcome, now: float) -> None:
        """Update the worker's backlog. `outcome` must come from the worker's own reply."""
        if self._by_id:
            self.remove_worker(actor_id)
        if outcome.backlog:
            self._by_id[actor_id] = outcome.backlog
        if outcome.state is State.BEHIND:
            self._recheck_at[actor_id] = now + RECHECK_SECONDS

    def remove_worker(self, actor_id: str) -> None:
        self._by_id.pop(actor_id, None)
        self._recheck_at.pop(actor_id, None)

    def find_ids_with_failed(self) -> set[str]:
        return {actor_id for actor_id, backlog in self._by_id.items() if backlog.failed}

    @property
    def next_recheck_at(self) -> float:
        return max(next(iter(self._recheck_at.values()), math.inf), self._next_allowed_at)

    def pop_due_ids(self, now: float) -> list[str]:
        if now < self.next_recheck_at:
            return []
        self._next_allowed_at = now + 1 / MAX_RECHECKS_PER_SECOND
        return [self._recheck_at.popitem(last=False)[0]]
