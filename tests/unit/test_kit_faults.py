"""Single faults, injected into the real kit on two simulated hosts in virtual time."""

import asyncio
import json
import time
from datetime import UTC, datetime
from itertools import count
from unittest import mock

from dapr_keepalive.kit import Topic, Worker
from dapr_keepalive.kit.pubsub.manager import SubscriptionManager
from dapr_keepalive.sidecar.index import ENTER, LIST, get_index_type
from tests.rig.simulated_dapr import (
    LATENCY_SECONDS,
    SimulatedCluster,
    get_loop_time,
    sleep_until,
    with_simulated_cluster,
)

ACTOR = "TotalCounter", "a"


class TotalCounter(Worker):
    max_failed_messages = 60

    async def topics(self):
        return [Topic("pubsub", "events")]

    async def on_message(self, message):
        options = message.json()
        _, total = await self._state_manager.try_get_state("count")
        await self._state_manager.set_state("count", (total or 0) + 1)
        await asyncio.sleep(options.get("seconds", 0))
        if get_loop_time() < options.get("fails_until", 0):
            raise RuntimeError("as asked")


class CounterCluster(SimulatedCluster):
    _message_ids = count()

    def publish(self, message_count=1, attributes=None, **options):
        for _ in range(message_count):
            self.broker.publish("events", {"id": str(next(self._message_ids)), "data": options} | (attributes or {}))

    async def call(self, method):
        return json.loads(await self.call_actor(*ACTOR, method))

    def read_count(self):
        return int(self.store.values.get((*ACTOR, "count"), 0))

    def list_keys(self):
        return self.store.list_keys(ACTOR)


def with_cluster(store_type="state.postgresql"):
    """Run an async test in virtual time, and pass it a cluster whose worker has started."""

    async def create_cluster():
        cluster = CounterCluster(TotalCounter, store_type)
        await cluster.call("Start")
        return cluster

    return with_simulated_cluster(create_cluster)


@with_cluster()
async def test_a_streak_of_failures_drains_quickly(cluster):
    cluster.publish(50, fails_until=1e9)
    cluster.publish()
    await asyncio.sleep(25)
    assert (cluster.read_count(), (await cluster.call("Touch"))["failed"]) == (1, 50)


@with_cluster()
async def test_a_brief_fault_gets_its_retries_even_after_a_streak(cluster):
    cluster.publish(20, fails_until=1e9)
    await asyncio.sleep(60)
    cluster.publish(5, fails_until=get_loop_time() + 4)
    await asyncio.sleep(10)
    assert (cluster.read_count(), (await cluster.call("Touch"))["failed"]) == (5, 20)


@with_cluster()
async def test_at_its_limit_of_failed_messages_a_worker_waits_and_says_so(cluster):
    cluster.publish(70, fails_until=get_loop_time() + 50)
    await asyncio.sleep(60)
    reply = await cluster.call("Touch")
    assert (reply["failed"], reply["waiting"], reply["listening"]) == (60, 10, False)
    assert "60 failed messages" in reply["problem"]
    await cluster.call("KeepaliveRetry")
    await asyncio.sleep(10)
    assert cluster.read_count() == 70


@with_cluster()
async def test_a_message_is_counted_as_waiting_or_failed_in_every_reply(cluster):
    cluster.publish(3, fails_until=1e9)
    await asyncio.sleep(0.5)
    for _ in range(20_000):
        await asyncio.sleep(LATENCY_SECONDS)
        reply = await cluster.call("Touch")
        assert reply["waiting"] + reply["failed"] == 3
        if not reply["waiting"]:
            break
    assert reply["failed"] == 3


@with_cluster()
async def test_state_that_is_unsaved_when_the_sidecar_restarts_is_saved_by_a_retry(cluster):
    cluster.publish(seconds=1)
    await asyncio.sleep(0.5)
    cluster.owner.kill_sidecar()
    cluster.owner.is_up.set()
    await asyncio.sleep(10)
    assert cluster.read_count() == 1


@with_cluster()
async def test_a_start_on_a_host_that_kept_the_actor_object_uses_no_cached_state(cluster):
    cluster.publish()
    await asyncio.sleep(1)
    await cluster.call("Stop")
    cluster.owner.kill_sidecar()
    cluster.store.values[*ACTOR, "count"] = b"100"
    await asyncio.sleep(1)
    cluster.owner.is_up.set()
    await cluster.call("Start")
    cluster.publish()
    await asyncio.sleep(1)
    assert cluster.read_count() == 101


@with_cluster("state.redis")
async def test_a_write_that_a_frozen_sidecar_sends_late_is_fenced(cluster):
    cluster.owner.freeze_at_next_write_seconds = 20
    cluster.publish()
    await asyncio.sleep(1)
    await cluster.move_actors()
    await cluster.call("Touch")
    cluster.publish(9)
    await asyncio.sleep(30)
    assert cluster.read_count() == 10


async def store_backlog_and_restart(cluster):
    cluster.publish(3, seconds=5)
    await asyncio.sleep(1)
    await cluster.owner.kill_app()


@with_cluster()
async def test_a_stored_message_is_read_again_after_an_empty_read(cluster):
    await store_backlog_and_restart(cluster)
    cluster.store.empty_read_count = 3
    await cluster.call("Touch")
    await asyncio.sleep(20)
    assert (cluster.store.empty_read_count, cluster.read_count()) == (0, 3)


@with_cluster()
async def test_a_stored_message_that_the_store_has_lost_is_reported(cluster, caplog):
    await store_backlog_and_restart(cluster)
    [key] = [key for key in cluster.list_keys() if key.endswith("-2")]
    del cluster.store.values[*ACTOR, key]
    await cluster.call("Touch")
    await asyncio.sleep(20)
    assert cluster.read_count() == 2 and key.removeprefix("keepalive-inbox-") in caplog.text


@with_cluster()
async def test_a_handoff_after_a_delete_stores_nothing(cluster):
    cluster.store.write_faults = ["refused"] * 3
    cluster.publish(3, fails_until=1e9)
    await asyncio.sleep(0.3)
    assert len(cluster.broker.due_times) == 3
    cluster.store.write_faults = []
    await cluster.move_actors()
    await cluster.call("Delete")
    await asyncio.sleep(10)
    assert not cluster.list_keys()


@with_cluster()
async def test_a_failed_message_that_has_expired_is_handled_by_a_retry(cluster):
    expiration = datetime.fromtimestamp(time.time() + 1000, UTC).isoformat()
    cluster.publish(attributes={"expiration": expiration}, fails_until=get_loop_time() + 20)
    await asyncio.sleep(30)
    with mock.patch("time.time", return_value=time.time() + 2000):
        assert await cluster.call("KeepaliveRetry") == {"retried": 1, "failed": 0}
        await asyncio.sleep(1)
    assert cluster.read_count() == 1


@with_cluster("state.redis")
async def test_a_late_write_to_the_index_removes_no_worker(cluster):
    index = get_index_type("TotalCounter"), "0"

    async def add_id(actor_id):
        await cluster.call_actor(*index, ENTER, json.dumps({"ids": [actor_id], "at": 1}).encode())

    await add_id("first")
    cluster.owner.freeze_at_next_write_seconds = 5
    late_call = asyncio.create_task(add_id("late"))
    await asyncio.sleep(1)
    await cluster.move_actors()
    await add_id("second")
    await asyncio.gather(late_call, return_exceptions=True)
    assert set(json.loads(await cluster.call_actor(*index, LIST))["ids"]) - {"a"} == {"first", "second"}


@with_cluster()
async def test_a_method_whose_caller_hangs_up_saves_none_of_a_handlers_partial_state(cluster):
    cluster.store.stalled_until = get_loop_time() + 1
    call = asyncio.create_task(cluster.call("Start"))
    await asyncio.sleep(0.1)
    call.cancel()
    cluster.store.stalled_until = 0
    cluster.publish(seconds=3, fails_until=1e9)
    await asyncio.sleep(60)
    assert (cluster.read_count(), (await cluster.call("Touch"))["failed"]) == (0, 1)


@with_cluster()
async def test_a_host_whose_sidecar_resumes_with_its_old_placement_table_sees_a_stop(cluster):
    previous_host = cluster.owner
    previous_host.frozen_until = get_loop_time() + 5
    await cluster.move_actors()
    await cluster.call("Stop")
    await sleep_until(previous_host.frozen_until)
    cluster.owner = previous_host
    cluster.publish()
    await asyncio.sleep(5)
    assert cluster.read_count() == 0 and not (await cluster.call("Touch"))["running"]


@with_cluster()
async def test_a_handler_that_outlives_its_controller_does_not_overlap_the_next_one(cluster):
    cluster.publish(seconds=1.5)
    await asyncio.sleep(0.4)
    (previous_host := cluster.owner).kill_sidecar()
    await cluster.move_actors()
    previous_host.is_up.set()
    await asyncio.sleep(0.4)
    cluster.owner.kill_sidecar()
    await cluster.move_actors()
    await cluster.call("Touch")
    await asyncio.sleep(10)
    assert cluster.read_count() == 1


@with_cluster("state.redis")
async def test_a_message_that_a_replaced_host_stores_late_is_handled(cluster):
    cluster.publish(seconds=1)
    await asyncio.sleep(2)
    previous_host = cluster.owner
    cluster.publish(2, seconds=0.5)
    await asyncio.sleep(0.1)
    previous_host.freeze_at_next_write_seconds = 1
    await asyncio.sleep(0.3)
    await cluster.move_actors()
    await cluster.call("Touch")
    await sleep_until(previous_host.frozen_until + 0.1)
    await previous_host.deactivate_moved_actors()
    await asyncio.sleep(30)
    assert cluster.read_count() == 3


@with_cluster("state.redis")
async def test_a_message_that_a_replaced_host_stores_and_acknowledges_just_before_it_is_killed_is_handled(cluster):
    cluster.publish(seconds=1)
    await asyncio.sleep(2)
    previous_host = cluster.owner
    previous_host.freeze_at_next_write_seconds = 1
    cluster.publish(seconds=5)
    await asyncio.sleep(0.4)
    await cluster.move_actors()
    await cluster.call("Touch")
    await sleep_until(previous_host.frozen_until + 0.1)
    assert not cluster.broker.due_times
    await previous_host.kill_app()
    await asyncio.sleep(30)
    assert cluster.read_count() == 2


@with_cluster()
async def test_copies_to_a_dead_topic_that_hangs_are_limited_and_all_follow(cluster):
    started_ids, can_publish = [], asyncio.Event()

    async def publish_slowly(_manager, _worker_id, message):
        started_ids.append(message.id)
        await can_publish.wait()

    with mock.patch.object(SubscriptionManager, "publish_dead_letter", publish_slowly):
        cluster.publish(200, attributes={"expiration": "2000-01-01T00:00:00Z"})
        await asyncio.sleep(30)
        assert len(started_ids) == 64
        can_publish.set()
        await asyncio.sleep(30)
    assert len(set(started_ids)) == 200
