"""Provides an in-memory roster and in-memory actors, to drive the keeper in virtual time."""

import asyncio
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

from dapr_keepalive.core.model import Limits, Outcome, Reason, RosterOrigin, State, create_failure
from dapr_keepalive.core.roster.classify import Rules
from dapr_keepalive.core.roster.records import Batch
from dapr_keepalive.keeper import Keeper

REACHED = Outcome(State.REACHED)
RAISED = create_failure(Reason.ACTOR_ERROR, "it raised")
APP_DOWN = create_failure(Reason.NO_HOST, "connection refused")
UNSERVED = create_failure(Reason.NO_HOST, "did not find address for actor", is_unserved=True)


def get_loop_time():
    return asyncio.get_running_loop().time()


def create_running_records(*ids, actor_type=None, **fields):
    return [(name, {"id": name, "status": "running", "actorType": actor_type} | fields) for name in ids]


def create_keyed_batch(records):
    """Build a batch from `records`, each of which is a pair of the id in its key and its data."""
    ids = [name for name, _ in records]
    return Batch([data for _, data in records], ids, ids)


async def hang_forever(_worker=None):
    await asyncio.Event().wait()


class FakeSource:
    name, advice_when_empty = "the fake roster", ""

    def __init__(self, records, origin=RosterOrigin.DECLARED):
        self.records, self.origin = records, origin
        self.error = None
        """If it is set, it is raised after the records are yielded."""
        self.seconds = 0
        self.load_times = []

    async def read_batches(self):
        self.load_times.append(get_loop_time())
        records, error = list(self.records), self.error
        await asyncio.sleep(self.seconds)
        yield create_keyed_batch(records)
        if error:
            raise error


class FakeActors:
    """`handle_touch(worker)` is awaited for each Touch, and returns its outcome, or None for an empty reply."""

    def __init__(self):
        self.handle_touch = lambda worker: asyncio.sleep(0.01)
        self.start_times = defaultdict(list)
        self.open_counts = Counter()
        self.max_open = self.max_open_per_worker = 0
        self.cancellations = []

    @property
    def all_start_times(self):
        return sorted(time for times in self.start_times.values() for time in times)

    def set_outcomes(self, get_outcome, seconds=0.01):
        """`get_outcome(worker)` returns an outcome, None, or `hang_forever`."""

        async def handle_touch(worker):
            outcome = get_outcome(worker)
            return await (hang_forever() if outcome is hang_forever else asyncio.sleep(seconds, outcome))

        self.handle_touch = handle_touch

    async def touch_worker(self, worker):
        self.start_times[worker.id].append(get_loop_time())
        self.open_counts[worker] += 1
        self.max_open = max(self.max_open, len(self.open_counts))
        self.max_open_per_worker = max(self.max_open_per_worker, self.open_counts[worker])
        try:
            return await self.handle_touch(worker) or REACHED
        except asyncio.CancelledError:
            self.cancellations.append((worker.id, get_loop_time()))
            raise
        finally:
            self.open_counts[worker] -= 1
            if not self.open_counts[worker]:
                del self.open_counts[worker]


@asynccontextmanager
async def run_in_background(*coroutines):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
        yield
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def run_keeper(records, origin=RosterOrigin.DECLARED, **limits):
    source, actors = FakeSource(records, origin), FakeActors()
    keeper = Keeper(source, actors, Rules(), Limits(**{"refresh": 0} | limits))
    async with run_in_background(keeper.run()):
        yield keeper, source, actors
