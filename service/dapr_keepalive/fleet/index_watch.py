"""Finds the types that use the kit, and keeps the list of their stopped workers current."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from dapr_keepalive.core.errors import BusyError, UnknownTypeError, UnsupportedError
from dapr_keepalive.core.model import Reason
from dapr_keepalive.core.names import find_name_problem
from dapr_keepalive.core.pacing import MAX_BACKOFF_SECONDS, compute_backoff
from dapr_keepalive.core.roster.classify import Rules
from dapr_keepalive.core.status.stopped import StoppedEntry
from dapr_keepalive.keeper import Keeper
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.index import LIST, LIST_STOPPED, IndexPage, StoppedPage
from dapr_keepalive.sidecar.index_reader import iter_index_pages
from dapr_keepalive.sidecar.kit_calls import ActorCallError

POLL_SECONDS = 0.5
FIRST_READ_TIMEOUT_SECONDS = 2.0
MAX_PERIODIC_READS, MAX_READS = 4, 16
READ_DELAY_FACTOR = 10
"""A periodic read waits for this many read times, so that a large index is not read continuously."""

MAX_DISCOVERY_BACKOFF_SECONDS = 600.0
"""This applies to a type whose index has never answered, and which may not use the kit at all."""


@dataclass
class _ReadSchedule:
    load_number: int = -1
    """The number of the roster's load that preceded the latest successful read."""
    ready_at: float = -math.inf
    failure_count: int = 0


class IndexWatch:
    """It reads a type's index after each load of the roster. Each type has at most one read in progress."""

    def __init__(self, keeper: Keeper, sidecar: Sidecar, rules: Rules, roster_types: Collection[str]) -> None:
        """`roster_types` are those of a `kit://` roster."""
        self._keeper = keeper
        self._sidecar = sidecar
        self._rules = rules
        self._roster_types = set(roster_types)
        self._schedules: defaultdict[str, _ReadSchedule] = defaultdict(_ReadSchedule)
        self._reads: dict[str, asyncio.Task[ActorCallError | None]] = {}

    async def run(self) -> None:
        while True:
            self._start_due_reads()
            await asyncio.sleep(POLL_SECONDS)

    async def wait_for_first_reads(self) -> None:
        """Wait briefly for the index of each type that has just appeared, so that its workers are not omitted."""
        self._start_due_reads()
        first_reads = [task for name, task in self._reads.items() if self._schedules.get(name) == _ReadSchedule()]
        if first_reads:
            await asyncio.wait(first_reads, timeout=FIRST_READ_TIMEOUT_SECONDS)

    async def require_kit(self, type_name: str) -> None:
        """Raise if the type does not use the kit, or if that cannot be determined."""
        has_kit = self._keeper.stopped.has_kit
        if has_kit(type_name):
            return
        if not self._is_allowed(type_name):
            raise UnknownTypeError(f"{type_name}: no such actor type among those that this service keeps")
        if (error := await self.read_stopped(type_name)) and not has_kit(type_name):
            raise self._explain_missing_index(type_name, error)

    async def read_stopped(self, type_name: str) -> ActorCallError | None:
        """Read the type's stopped workers with a read that starts after this call. Return its error, if any."""
        if earlier_read := self._reads.get(type_name):
            await asyncio.wait([earlier_read])
        if type_name not in self._reads and len(self._reads) >= MAX_READS:
            raise BusyError(f"the indexes of {MAX_READS} actor types are being read; try again shortly")
        return await asyncio.shield(self._reads.get(type_name) or self._start_read(type_name))

    async def list_running_ids(self, type_name: str) -> set[str]:
        """Return this shard's running workers. The roster may know of some whose index entries were lost."""
        ids, shard = set(self._keeper.list_roster_ids(type_name)), self._rules.shard
        async for page in iter_index_pages(self._sidecar, type_name, LIST, IndexPage):
            ids.update(actor_id for actor_id in page.ids if shard.owns_worker(type_name, actor_id))
        return ids

    def _is_allowed(self, type_name: str) -> bool:
        only_types = self._rules.only_types
        return not find_name_problem(type_name) and (only_types is None or type_name in only_types)

    def _explain_missing_index(self, type_name: str, error: ActorCallError) -> Exception:
        evidence = self._keeper.get_kit_evidence()
        if type_name in self._roster_types or error.reason not in (Reason.NO_HOST, Reason.ACTOR_ERROR):
            return error
        if type_name not in evidence:
            return UnknownTypeError(
                f"{type_name}: no such actor type. It is not in the roster, and no host serves it with the kit."
            )
        if evidence[type_name] is False:
            return UnsupportedError(f"{type_name} does not use the kit, so its workers can only be poked")
        return error

    def _list_candidate_types(self) -> set[str]:
        """A type with only stopped records gives no replies that could show whether it uses the kit."""
        evidence, (_, stopped_type_names) = self._keeper.get_kit_evidence(), self._keeper.get_latest_load()
        names = self._roster_types.union(
            self._keeper.stopped.list_type_names(), filter(evidence.get, evidence), stopped_type_names - evidence.keys()
        )
        return set(filter(self._is_allowed, names))

    def _start_due_reads(self) -> None:
        now, (load_number, _) = asyncio.get_running_loop().time(), self._keeper.get_latest_load()
        candidates = self._list_candidate_types()
        for name in self._schedules.keys() - candidates - self._reads.keys():
            del self._schedules[name]
        for name in sorted(candidates - self._reads.keys(), key=lambda name: self._schedules[name].ready_at):
            schedule = self._schedules[name]
            is_due = schedule.ready_at <= now and (schedule.failure_count or schedule.load_number != load_number)
            if is_due and load_number and len(self._reads) < MAX_PERIODIC_READS:
                self._start_read(name)

    def _start_read(self, type_name: str) -> asyncio.Task[ActorCallError | None]:
        task = self._reads[type_name] = asyncio.create_task(self._read_and_reschedule(type_name), name="index read")
        task.add_done_callback(lambda _: self._reads.pop(type_name))
        return task

    async def _read_and_reschedule(self, type_name: str) -> ActorCallError | None:
        clock, stopped = asyncio.get_running_loop().time, self._keeper.stopped
        started_at, (load_number, _) = clock(), self._keeper.get_latest_load()
        stopped.begin_read(type_name)
        try:
            stopped.finish_read(type_name, await self._fetch_entries(type_name))
        except ActorCallError as error:
            stopped.fail_read(type_name, error.detail)
            has_kit = type_name in self._roster_types or stopped.has_kit(type_name)
            schedule = self._schedules[type_name]
            schedule.failure_count += 1
            max_seconds = MAX_BACKOFF_SECONDS if has_kit else MAX_DISCOVERY_BACKOFF_SECONDS
            schedule.ready_at = clock() + compute_backoff(schedule.failure_count, max_seconds)
            return error
        delay = READ_DELAY_FACTOR * (clock() - started_at) if stopped.get_entries(type_name) else 0
        self._schedules[type_name] = _ReadSchedule(load_number, clock() + delay)
        return None

    async def _fetch_entries(self, type_name: str) -> dict[str, StoppedEntry]:
        return {
            worker.id: StoppedEntry(worker.paused, worker.waiting, worker.failed)
            async for page in iter_index_pages(self._sidecar, type_name, LIST_STOPPED, StoppedPage)
            for worker in page.workers
            if self._rules.shard.owns_worker(type_name, worker.id)
        }
