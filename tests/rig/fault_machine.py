"""The faults, the traffic and the checks that the kit's state machines share. They run the real kit on two hosts."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from itertools import count
from unittest import mock

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from dapr_keepalive.kit import Topic, Worker
from dapr_keepalive.kit.concurrency import clock
from tests.rig.simulated_dapr import DaprError, SimulatedCluster, get_loop_time, sleep_until
from tests.rig.virtual_time import VirtualTimeLoop

TOUCH_INTERVAL_SECONDS, PUBLISH_INTERVAL_SECONDS = 3, 0.5
SETTINGS = settings(max_examples=100, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False)

durations = st.sampled_from([0, 0.01, 0.06, 0.3, 1, 4])
host_indexes = st.sampled_from([0, 0, 1])
"""0 is the cluster's owner."""
store_types = st.sampled_from(["state.redis", "state.postgresql"])


class MessageCounter(Worker):
    """It counts each message separately, so that one loss and one repeat cannot cancel out."""

    max_attempts = 1000

    async def topics(self):
        """`config` has the options of each topic by name."""
        return [Topic("pubsub", name, **options) for name, options in (self.config or {"events": {}}).items()]

    async def on_message(self, message):
        counts = (await self._state_manager.try_get_state("counts"))[1] or {}
        await self._state_manager.set_state("counts", counts | {message.id: counts.get(message.id, 0) + 1})
        await asyncio.sleep(message.json()["handler_seconds"])

    async def on_delete(self):
        await self._state_manager.try_remove_state("counts")


class FaultMachine(RuleBasedStateMachine):
    """A subclass starts the cluster, and defines `change_record`, `publish_message` and `start_workers`."""

    def __init__(self, workers):
        super().__init__()
        self.workers = workers
        self.runner = asyncio.Runner(loop_factory=VirtualTimeLoop)
        self.clock_patch = mock.patch.object(clock, "_read_monotonic_clock", self.runner.get_loop().time)
        self.clock_patch.start()
        self.cluster = None
        self.message_ids = (f"m{number}" for number in count())
        self.expected_ids = defaultdict(set)
        """Each worker must count these once the faults end."""
        self.counted_ids = defaultdict(set)
        self.has_failed = False
        self.background_tasks = []

    @rule(message_count=st.sampled_from([1, 3, 8]), handler_seconds=st.sampled_from([0, 0.1, 0.7]), then=durations)
    def publish_burst(self, message_count, handler_seconds, then):
        for _ in range(message_count):
            self.publish_message(handler_seconds)
        self.advance_time(then)

    @rule(first_call=st.sampled_from([None, "Start", "Start", "Stop", "Delete"]), then=durations)
    def move_actor(self, first_call, then):
        async def move():
            await self.cluster.move_actors()
            if first_call:
                await self.change_record(first_call)

        self.runner.run(move())
        self.advance_time(then)

    @rule(method=st.sampled_from(["Start", "Start", "Stop", "Delete"]), then=durations)
    def call_method(self, method, then):
        self.runner.run(self.change_record(method))
        self.advance_time(then)

    @rule(index=host_indexes, then=durations)
    def kill_app(self, index, then):
        self.runner.run(self.get_host(index).kill_app())
        self.advance_time(then)

    @rule(index=host_indexes, seconds=durations, is_replaced=st.booleans(), then=durations)
    def restart_sidecar(self, index, seconds, is_replaced, then):
        async def restart():
            (host := self.get_host(index)).kill_sidecar()
            asyncio.get_running_loop().call_later(seconds, host.is_up.set)
            if is_replaced and host is self.cluster.owner:
                await self.cluster.move_actors()

        self.runner.run(restart())
        self.advance_time(then)

    @rule(first_call=st.sampled_from([None, "Start"]), then=durations)
    def return_to_a_host_that_kept_the_actor_object(self, first_call, then):
        self.restart_sidecar(index=0, seconds=0.3, is_replaced=True, then=2)
        self.move_actor(first_call, then)

    @rule(seconds=st.sampled_from([1, 6]), is_replaced=st.booleans(), then=durations)
    def freeze_sidecar(self, seconds, is_replaced, then):
        """Its pending writes are applied when it thaws, and then it learns where its actors are."""

        async def thaw(host):
            await sleep_until(host.frozen_until + 0.1)
            if host.is_available:
                await host.deactivate_moved_actors()

        async def freeze():
            host = self.cluster.owner
            host.freeze_at_next_write_seconds = seconds if self.cluster.allows_late_writes else 0
            await asyncio.sleep(0.6)
            host.freeze_at_next_write_seconds = 0
            host.frozen_until = max(host.frozen_until, get_loop_time() + seconds)
            self.spawn(thaw(host))
            if is_replaced:
                await self.cluster.move_actors()

        self.runner.run(freeze())
        self.advance_time(then)

    @rule(seconds=st.sampled_from([0.5, 5]), then=durations)
    def stall_store(self, seconds, then):
        self.cluster.store.stalled_until = max(
            self.cluster.store.stalled_until, self.runner.get_loop().time() + seconds
        )
        self.advance_time(then)

    @rule(
        write_faults=st.lists(st.sampled_from([None, "refused", "reply lost", "store full"]), max_size=6),
        empty_read_count=st.integers(0, 3),
    )
    def inject_store_faults(self, write_faults, empty_read_count):
        self.cluster.store.write_faults, self.cluster.store.empty_read_count = write_faults, empty_read_count

    @invariant()
    def each_saved_count_is_one_and_stays(self):
        for worker in self.workers:
            counts = self.read_counts(worker)
            undone_ids = self.counted_ids[worker] - counts.keys()
            self.check(set(counts.values()) <= {1}, f"{worker} counted a message twice: {counts}")
            self.check(not undone_ids, f"these counts of {worker} were undone: {undone_ids}")
            self.counted_ids[worker] = set(counts)

    def teardown(self):
        try:
            if self.cluster and not self.has_failed:
                self.cluster.store.write_faults = []
                self.runner.run(self.drain_messages())
                self.check_final_state()
        finally:
            if self.cluster:
                self.runner.run(self.cluster.close())
            self.runner.close()
            self.clock_patch.stop()

    def check_final_state(self):
        self.each_saved_count_is_one_and_stays()
        for worker in self.workers:
            lost_ids = self.expected_ids[worker] - self.read_counts(worker).keys()
            assert not lost_ids, f"these messages were not counted by {worker}: {sorted(lost_ids)}"

    def check(self, condition, description):
        self.has_failed |= not condition
        assert condition, description

    def get_host(self, index):
        return self.cluster.standby if index else self.cluster.owner

    def read_counts(self, worker):
        return json.loads(self.cluster.store.values.get((*worker, "counts"), b"{}"))

    def advance_time(self, seconds):
        self.runner.run(asyncio.sleep(seconds))

    def spawn(self, coroutine):
        self.background_tasks.append(asyncio.create_task(coroutine))

    async def start_traffic(self, store_type, touched_actors):
        self.cluster = SimulatedCluster(MessageCounter, store_type)
        await self.start_workers()
        self.spawn(self.cluster.broker.deliver_messages())
        for actor in touched_actors:
            self.spawn(self.touch_periodically(actor))
        self.publisher_task = asyncio.create_task(self.publish_periodically())

    async def wait_for_delayed_writes(self):
        """A write that is delayed past a Delete is beyond any fence, which the Delete erases."""
        await sleep_until(max(host.frozen_until for host in self.cluster.hosts) + 0.01)
        await sleep_until(self.cluster.store.stalled_until + 0.01)

    async def check_that_nothing_returns(self, *actors):
        """A previous host that returns can write what it holds, but then finds the Delete and erases it."""
        self.cluster.store.write_faults = []
        await asyncio.sleep(8)
        for actor in actors:
            await self.call_until_success(actor, "Touch")
            keys = self.cluster.store.list_keys(actor)
            # Only the worker's own state is fenced, so a late write can leave one of the kit's keys behind.
            self.check(not keys or self.cluster.has_late_writes, f"the deleted worker has the keys {keys}: {actor}")

    async def call_until_success(self, actor, method, body=b""):
        async with asyncio.timeout(120):
            while True:
                with suppress(DaprError):
                    return json.loads(await self.cluster.call_actor(*actor, method, body))
                await asyncio.sleep(0.2)

    async def publish_periodically(self):
        while True:
            self.publish_message(handler_seconds=0.2)
            await asyncio.sleep(PUBLISH_INTERVAL_SECONDS)

    async def touch_periodically(self, actor):
        while True:
            await asyncio.sleep(TOUCH_INTERVAL_SECONDS)
            with suppress(DaprError):
                await self.cluster.call_actor(*actor, "Touch")

    async def drain_messages(self):
        self.publisher_task.cancel()
        await asyncio.sleep(7)
        await self.start_workers()
        async with asyncio.timeout(600):
            while await self.has_waiting_messages():
                await asyncio.sleep(1)

    async def has_waiting_messages(self):
        has_unacknowledged = bool(self.cluster.broker.due_times)
        replies = [await self.call_until_success(worker, "Touch") for worker in self.workers]
        return has_unacknowledged or any(reply["waiting"] or reply["waiting_seconds"] for reply in replies)
