"""Finds a worker that subscribes to a router's topic directly, and so competes with the router for its messages."""

import math
from collections.abc import Iterable
from contextlib import suppress

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.lifecycle.context import HostContext
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.routing.directory import SHARED_TOPIC_ADVICE

CHECK_INTERVAL_SECONDS, RECHECK_INTERVAL_SECONDS = 60.0, 3.0


class ConflictDetector:
    """A Start that would cause a conflict is refused. But a deploy can change a worker's topics with no Start."""

    def __init__(self, host: HostContext) -> None:
        self.problem = ""
        self._host = host
        self._due_at = -math.inf

    async def find_conflict(self, topic: Topic, actor_types: Iterable[str], excluded: WorkerId | None = None) -> str:
        """Return a description of one conflict, or an empty string. A type whose index cannot be read is skipped."""
        for actor_type in actor_types:
            excluded_ids = [excluded.id] if excluded and excluded.actor_type == actor_type else []
            with suppress(SidecarError):
                if reader := await self._host.index.find_reader(actor_type, topic, excluded_ids):
                    return (
                        f"the worker {actor_type}/{reader.id} subscribes to it without fanout or match. "
                        f"{SHARED_TOPIC_ADVICE}"
                    )
        return ""

    def check_if_due(self, topic: Topic, actor_types: Iterable[str]) -> None:
        """Update `problem` in the background."""

        async def update_problem() -> None:
            self.problem = await self.find_conflict(topic, actor_types)
            self._due_at = get_time() + (RECHECK_INTERVAL_SECONDS if self.problem else CHECK_INTERVAL_SECONDS)

        if get_time() >= self._due_at:
            self._due_at = math.inf
            self._host.tasks.spawn_task(update_problem())
