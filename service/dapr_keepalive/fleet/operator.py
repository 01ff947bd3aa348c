"""Provides the facade that the admin routes and the pages call."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from dapr_keepalive.core.errors import BusyError, UnknownWorkerError
from dapr_keepalive.core.model import Failure, Limits, Reason, WorkerId
from dapr_keepalive.core.names import find_name_problem
from dapr_keepalive.core.roster.classify import Rules
from dapr_keepalive.core.status.stopped import StoppedEntry
from dapr_keepalive.fleet.bulk import BulkJob, add_reply
from dapr_keepalive.fleet.details import WorkerInspector
from dapr_keepalive.fleet.index_watch import IndexWatch
from dapr_keepalive.fleet.pacer import Pacer
from dapr_keepalive.fleet.selection import WorkerSelector
from dapr_keepalive.fleet.values import Action, BulkReport, FailedListing, WorkerChange, WorkerMessages
from dapr_keepalive.fleet.worker_client import KitReply, WorkerClient, require_record
from dapr_keepalive.keeper import Keeper
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.kit_calls import ActorCallError

RELOAD_TIMEOUT_SECONDS = 1.0


class FleetOperator:
    """A command for one worker works on any shard. At most one bulk job at a time changes a given type."""

    def __init__(
        self, keeper: Keeper, sidecar: Sidecar, rules: Rules, limits: Limits, roster_types: Collection[str]
    ) -> None:
        self._keeper = keeper
        self.shard = limits.shard
        self._client = WorkerClient(sidecar, limits, keeper.find_host, self._record_change)
        self._pacer = Pacer(limits)
        self._running_actions: dict[str | None, Action] = {}
        """The action of each bulk job, by its type. None stands for every type."""
        self.index = IndexWatch(keeper, sidecar, rules, roster_types)
        self.inspector = WorkerInspector(keeper, self.index, self._client)
        self._selector = WorkerSelector(keeper, self.index)

    async def change_worker(
        self, worker: WorkerId, action: Action, config: bytes = b"", *, can_create: bool = False
    ) -> WorkerChange:
        """Start, stop or delete `worker`. It must exist, unless this is a Start with `can_create`."""
        await self._require_kit(worker)
        if action is Action.START:
            if not (can_create or await self._has_record(worker)):
                raise UnknownWorkerError(
                    f"{worker.actor_type}/{worker.id}: no such worker. To create it, give --create or create=true."
                )
            reply = await self._client.change_worker(worker, action, config=config)
            await self._reload_roster()
        else:
            reply = require_record(worker, await self._client.change_worker(worker, Action.STOP))
            if action is Action.DELETE:  # Its own reply does not say whether the worker existed.
                reply = await self._client.change_worker(worker, action)
        return WorkerChange(
            action,
            worker.actor_type,
            worker.id,
            reply.host,
            reply.running,
            reply.listening,
            reply.problem,
            reply.waiting,
            reply.failed,
        )

    async def list_worker_messages(
        self, worker: WorkerId, *, keys: Sequence[str] = (), offset: int = 0, timeout: float | None = None
    ) -> WorkerMessages:
        """Return the failed messages with `keys`, or else one page of them from `offset`."""
        await self._require_kit(worker)
        if keys:
            return await self._client.find_messages(worker, keys)
        return await self._client.list_messages(worker, offset, timeout)

    async def list_failed_messages(
        self, type_name: str | None, offset: int, limit: int, timeout: float | None = None
    ) -> FailedListing:
        """Return the first failed messages of `limit` workers. Only workers that have reported some are called."""
        workers, warnings = await self._selector.select_with_failed_messages(type_name)
        page, results = workers[offset : offset + limit], dict[WorkerId, WorkerMessages | Failure]()

        async def fetch_messages(worker: WorkerId) -> None:
            try:
                with suppress(UnknownWorkerError):  # It has just been deleted.
                    results[worker] = await self._client.list_messages(worker, timeout=timeout)
            except ActorCallError as error:
                results[worker] = Failure(worker.actor_type, worker.id, error.reason, error.detail)

        await self._pacer.run_for_each(page, fetch_messages)
        ordered = list(map(results.get, page))
        listed = [result for result in ordered if isinstance(result, WorkerMessages) and result.failed]
        failures = [result for result in ordered if isinstance(result, Failure)]
        return FailedListing(str(self.shard), len(workers), offset, listed, failures, warnings)

    async def change_worker_messages(self, worker: WorkerId, action: Action, keys: Sequence[str]) -> BulkReport:
        await self._require_kit(worker)
        report = BulkReport(action, str(self.shard), workers=1)
        add_reply(report, await self._client.change_messages(worker, action, keys))
        return report

    async def start_bulk_job(self, action: Action, type_name: str | None) -> BulkJob:
        """Apply `action` to this shard's workers of a type. For Retry and Discard, None selects every type."""
        for other_type, other_action in self._running_actions.items():
            if None in (type_name, other_type) or type_name == other_type:
                raise BusyError(f"{other_action} of {other_type or 'every type'} is in progress; wait for it to end")
        self._running_actions[type_name] = action
        try:
            workers, warnings = await self._selector.select_for_action(action, type_name)
        except BaseException:
            del self._running_actions[type_name]
            raise

        async def finish_job() -> None:
            if action in (Action.START, Action.RESUME):
                await self._reload_roster()

        report = BulkReport(action, str(self.shard), len(workers), warnings=warnings)
        job = BulkJob(report, workers, self._client, self._pacer, finish_job)
        job.task.add_done_callback(lambda _: self._running_actions.pop(type_name))
        return job

    async def _require_kit(self, worker: WorkerId) -> None:
        if problem := find_name_problem(worker.id):
            raise UnknownWorkerError(f"{worker.actor_type}/{worker.id}: no such worker. {problem}.")
        await self.index.require_kit(worker.actor_type)

    async def _has_record(self, worker: WorkerId) -> bool:
        """A worker that the service lists counts too, because a Start is what repairs a lost record."""
        if self._keeper.find_worker(worker):
            return True
        try:
            return not (await self._client.inspect_worker(worker, include_config=False, timeout=None)).is_missing
        except ActorCallError as error:
            if error.reason is Reason.ACTOR_ERROR:  # The self-heal has raised, as on a configuration that is invalid.
                return True
            raise

    async def _reload_roster(self) -> None:
        """A started worker is listed, and watched, only from the next load."""
        await self._keeper.reload_roster(RELOAD_TIMEOUT_SECONDS)

    def _record_change(self, worker: WorkerId, action: Action, reply: KitReply) -> None:
        keeper = self._keeper
        if not self.shard.owns_worker(worker.actor_type, worker.id):
            return
        if action in (Action.RETRY, Action.DISCARD):
            if entry := keeper.stopped.get_entries(worker.actor_type).get(worker.id):
                waiting_count = entry.waiting + (reply.retried or 0)
                keeper.stopped.set_entry(worker, replace(entry, waiting=waiting_count, failed=reply.failed))
            keeper.request_touch(worker)
        elif reply.running:
            keeper.record_start(worker)
        elif action is Action.DELETE:
            keeper.record_stop(worker, None)
        elif reply.is_missing:
            keeper.stopped.set_entry(worker, None)
        else:
            keeper.record_stop(worker, StoppedEntry(reply.state == "paused", reply.waiting, reply.failed))
