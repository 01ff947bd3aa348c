"""Combines what the service knows about one worker with what the worker itself replies."""

from dataclasses import replace

from dapr_keepalive.core.errors import UnknownWorkerError
from dapr_keepalive.core.model import BEHIND_SECONDS, Backlog, State, WorkerId
from dapr_keepalive.core.names import find_name_problem
from dapr_keepalive.core.status.values import WorkerStatus
from dapr_keepalive.fleet.index_watch import IndexWatch
from dapr_keepalive.fleet.values import WorkerDetail
from dapr_keepalive.fleet.worker_client import KitReply, WorkerClient, require_record
from dapr_keepalive.keeper import Keeper
from dapr_keepalive.sidecar.kit_calls import ActorCallError

_NO_RECORD = "it is in the roster, but has no record of a Start"


class WorkerInspector:
    def __init__(self, keeper: Keeper, index: IndexWatch, client: WorkerClient) -> None:
        self._keeper = keeper
        self._index = index
        self._client = client

    async def inspect_worker(
        self, worker: WorkerId, *, include_config: bool = False, timeout: float | None = None
    ) -> WorkerDetail:
        """A worker that the service knows is described even if it does not answer, or does not use the kit."""
        has_kit = await self._detect_kit(worker)
        status, failures = self._keeper.find_worker(worker), self._keeper.list_past_failures(worker)
        if not status and not has_kit:
            raise UnknownWorkerError(f"{worker.actor_type}/{worker.id}: no such worker is in this shard's roster")
        known = status or WorkerStatus(worker.actor_type, worker.id, State.PENDING, None, None, None, None)
        detail = WorkerDetail(**vars(known), kit=has_kit, recent_failures=failures)
        if not has_kit:
            return detail
        try:
            reply = await self._client.inspect_worker(worker, include_config=include_config, timeout=timeout)
        except ActorCallError as error:
            if not status:
                raise
            return replace(detail, call_error=error.detail)
        if reply.is_missing and self._keeper.is_in_roster(worker):
            return replace(detail, problem=_NO_RECORD)
        return _apply_reply(detail, require_record(worker, reply))

    async def _detect_kit(self, worker: WorkerId) -> bool:
        """Dapr takes 5 s to say that no host has an index, so ask only if nothing is known about the type."""
        if find_name_problem(worker.id):
            return False
        await self._index.wait_for_first_reads()
        if worker.actor_type in self._keeper.get_kit_evidence():
            return self._keeper.stopped.has_kit(worker.actor_type)
        await self._index.require_kit(worker.actor_type)
        return True


def _apply_reply(detail: WorkerDetail, reply: KitReply) -> WorkerDetail:
    if not reply.running:
        state = State.STOPPED
    elif detail.trouble or not reply.listening:
        state = State.FAILING
    else:
        state = State.BEHIND if reply.waiting_seconds > BEHIND_SECONDS else State.LISTENING
    return replace(
        detail,
        state=state,
        paused=reply.state == "paused",
        host=reply.host,
        trouble=detail.trouble if reply.running else None,
        backlog=Backlog(reply.waiting, reply.waiting_seconds, reply.failed),
        problem=reply.problem,
        topics=reply.topics,
        last_error=reply.last_error,
        dropped=reply.dropped,
        config=reply.config,
    )
