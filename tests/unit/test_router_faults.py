"""Single faults, injected into a real router and its subscribers on two simulated hosts in virtual time."""

import asyncio

import pytest

from dapr_keepalive.core.errors import UnsafeError
from dapr_keepalive.kit.actors.index_client import REPAIR_INTERVAL_SECONDS
from dapr_keepalive.kit.actors.router_protocol import SYNC_METHOD
from dapr_keepalive.kit.pubsub.manager import SubscriptionManager
from dapr_keepalive.kit.router import conflicts
from dapr_keepalive.kit.router import log as message_log
from dapr_keepalive.kit.routing.plan import MAX_ROUTED_TOPICS
from tests.rig.simulated_dapr import DaprError, SimulatedStreamClient, get_loop_time, sleep_until
from tests.rig.simulated_router import FANOUT, ROUTER, get_actor, match_subject, with_router_cluster

pytestmark = pytest.mark.usefixtures("fail_on_background_errors")

HUNG_SECONDS = 1e6
STOPPED_LIMIT = 100


async def publish_steadily(cluster, seconds, per_second=10, **options):
    numbers = []
    for _ in range(seconds * 10):
        numbers += cluster.publish(per_second // 10, **options)
        await asyncio.sleep(0.1)
    return numbers


async def restart_router(cluster):
    """The router gets a new process, and the subscribers keep theirs."""
    if cluster.get_host(ROUTER) is cluster.owner:
        await cluster.move_actor(ROUTER)
    await cluster.standby.kill_app()


# Delivery


@with_router_cluster()
async def test_each_subscriber_gets_its_messages_in_order_from_memory_and_from_the_store(cluster):
    await cluster.start("fast", "slow", "stopped")
    await cluster.start("even", topics=match_subject("even"))
    await cluster.call("stopped", "Stop")
    cluster.handler_seconds["slow"] = 0.3
    for index in range(80):
        cluster.publish(subject="odd" if index % 2 else "even")
        await asyncio.sleep(0.03)
    await asyncio.sleep(2)
    await restart_router(cluster)
    await cluster.start("stopped")
    await asyncio.sleep(40)
    expected = list(range(80))
    assert cluster.handled == {"fast": expected, "slow": expected, "stopped": expected, "even": expected[::2]}


@with_router_cluster()
async def test_nothing_is_written_while_every_subscriber_keeps_up(cluster):
    await cluster.start("a", "b", "c")
    await asyncio.sleep(1)
    write_count = cluster.store.write_count
    numbers = await publish_steadily(cluster, 20, per_second=50)
    await cluster.call("a", "Touch")
    await asyncio.sleep(1)
    assert cluster.handled == dict.fromkeys("abc", numbers) and not cluster.broker.due_times
    assert cluster.store.write_count == write_count


@with_router_cluster()
async def test_a_message_is_stored_once_however_many_lag_and_is_deleted_after_the_last(cluster):
    await cluster.start(*(names := "abcdefghij"))
    for name in names:
        await cluster.call(name, "Stop")
    idle_byte_count = cluster.count_router_bytes()
    numbers = cluster.publish(20, byte_count=30_000)
    await asyncio.sleep(2)
    assert not cluster.broker.due_times
    assert 1.33 < (cluster.count_router_bytes() - idle_byte_count) / (20 * 30_000) < 1.4, "base64 adds a third"
    await cluster.start(*names)
    await asyncio.sleep(5)
    assert cluster.handled == dict.fromkeys(names, numbers)
    assert cluster.count_router_bytes() < idle_byte_count + 100


@pytest.mark.parametrize("fault", ["slow", "hung", "failing", "stopped"])
@with_router_cluster()
async def test_a_faulty_subscriber_delays_no_other(cluster, fault):
    await cluster.start("healthy", *(names := [f"{fault}{index}" for index in range(40)]))
    for name in names:
        cluster.handler_seconds[name] = {"slow": 2, "hung": HUNG_SECONDS}.get(fault, 0)
        if fault == "failing":
            cluster.failing_names.add(name)
        elif fault == "stopped":
            await cluster.call(name, "Stop")
    for _ in range(30):
        [number] = cluster.publish()
        await asyncio.sleep(0.15)
        assert cluster.handled["healthy"][-1:] == [number]
    await asyncio.sleep(0.5)
    assert not cluster.broker.due_times


@with_router_cluster()
async def test_a_message_that_matches_nobody_is_acknowledged_and_counted(cluster):
    await cluster.start("a", topics={"events": {"match": {"data.device": "7"}}})
    cluster.publish(3)
    cluster.broker.publish("events", b"not JSON")
    await asyncio.sleep(1)
    reply = await cluster.touch_router()
    assert (reply["unmatched"], reply["subscribers"], cluster.broker.due_times) == (4, 1, {})
    assert not cluster.attempt_times


# Retries and failed messages


@with_router_cluster()
async def test_a_routed_message_is_retried_while_later_ones_wait(cluster):
    await cluster.start("a")
    cluster.failing_names.add("a")
    numbers = cluster.publish(3)
    await asyncio.sleep(2)
    cluster.failing_names.clear()
    await asyncio.sleep(5)
    assert (cluster.handled["a"], len(cluster.attempt_times["a"])) == (numbers, 5)
    assert (await cluster.call("a", "Touch"))["failed"] == 0


@with_router_cluster()
async def test_messages_from_two_routers_fail_at_once_and_are_retried_or_discarded(cluster):
    await cluster.start("a", "b", topics=FANOUT | {"others": {"fanout": True}})
    cluster.failing_names.add("a")
    numbers = cluster.publish() + cluster.publish(topic="others")
    await asyncio.sleep(12)
    failed = {each["topic"]: each for each in (await cluster.call("a", "KeepaliveFailed"))["messages"]}
    assert {topic: each["attempts"] for topic, each in failed.items()} == {"events": 4, "others": 4}
    assert len(cluster.attempt_times["a"]) == 8 and cluster.list_dead_numbers("a") == numbers
    cluster.failing_names.clear()
    reply = await cluster.call("a", "KeepaliveDiscard", {"keys": [failed["others"]["key"]]})
    assert reply == {"discarded": 1, "failed": 1}
    assert await cluster.call("a", "KeepaliveRetry") == {"retried": 1, "failed": 0}
    await asyncio.sleep(5)
    assert (cluster.handled["a"], sorted(cluster.handled["b"])) == (numbers[:1], numbers)
    assert (await cluster.call("a", "Touch"))["waiting"] == 0


@with_router_cluster()
async def test_a_message_that_fails_while_the_store_refuses_writes_is_kept_once(cluster):
    await cluster.start("a")
    cluster.failing_names.add("a")
    cluster.publish()
    await asyncio.sleep(2)
    cluster.store.write_faults = ["refused"] * 10**4
    await asyncio.sleep(20)
    cluster.store.write_faults = []
    await asyncio.sleep(10)
    reply = await cluster.call("a", "Touch")
    assert (reply["failed"], reply["waiting"], len(cluster.attempt_times["a"])) == (1, 0, 4)


# Limits


@with_router_cluster()
async def test_a_stopped_subscriber_loses_its_oldest_messages_only_to_the_dead_topic(cluster):
    await cluster.start("a")
    await cluster.call("a", "Stop")
    cluster.broker.refuses_publishes = True
    numbers = cluster.publish(STOPPED_LIMIT + 50)
    await asyncio.sleep(20)
    reply = await cluster.call("a", "Touch")
    assert (reply["waiting"], reply.get("dropped")) == (STOPPED_LIMIT + 50, None)
    cluster.broker.refuses_publishes = False
    await asyncio.sleep(10)
    assert cluster.list_dead_numbers("a") == numbers[:50]
    await restart_router(cluster)
    reply = await cluster.call("a", "Touch")
    assert (reply["waiting"], reply.get("dropped")) == (STOPPED_LIMIT, 50)
    await cluster.start("a")
    await asyncio.sleep(5)
    assert cluster.handled["a"] == numbers[50:]


@with_router_cluster()
async def test_a_copy_that_the_dead_topic_refuses_holds_back_no_other_subscribers_copies(cluster, monkeypatch):
    publish_dead_letter = SubscriptionManager.publish_dead_letter

    async def refuse_for_a(manager, worker_id, message):
        return worker_id.id != "a" and await publish_dead_letter(manager, worker_id, message)

    monkeypatch.setattr(SubscriptionManager, "publish_dead_letter", refuse_for_a)
    await cluster.start("a", "b")
    for name in "ab":
        await cluster.call(name, "Stop")
    numbers = cluster.publish(STOPPED_LIMIT + 200)
    await asyncio.sleep(10)
    assert cluster.list_dead_numbers("b") == numbers[:200]


@with_router_cluster()
async def test_a_full_log_holds_the_broker_back_for_a_subscriber_that_progresses(cluster, monkeypatch):
    monkeypatch.setattr(message_log, "MAX_LOG_BYTES", 100_000)
    await cluster.start("fast", "slow")
    cluster.handler_seconds["slow"] = 0.5
    numbers = cluster.publish(300, byte_count=1000)
    await asyncio.sleep(70)
    assert len(cluster.handled["slow"]) + 50 < len(cluster.handled["fast"]) < len(cluster.handled["slow"]) + 100
    await asyncio.sleep(130)
    assert cluster.handled == {"fast": numbers, "slow": numbers} and not cluster.broker.dead_letters


@with_router_cluster()
async def test_a_full_log_moves_a_hung_subscribers_messages_to_the_dead_topic(cluster, monkeypatch):
    monkeypatch.setattr(message_log, "MAX_LOG_BYTES", 100_000)
    await cluster.start("fast", "hung")
    cluster.handler_seconds["hung"] = 100
    numbers = await publish_steadily(cluster, 90, byte_count=1000)
    await asyncio.sleep(0.5)
    assert cluster.handled["fast"] == numbers and cluster.count_router_bytes() < 200_000
    del cluster.handler_seconds["hung"]
    await asyncio.sleep(30)
    assert {*cluster.list_dead_numbers("hung"), *cluster.handled["hung"]} == set(numbers)
    assert (await cluster.call("hung", "Touch"))["dropped"] == len(cluster.list_dead_numbers("hung"))


@with_router_cluster()
async def test_a_store_outage_does_not_make_a_subscriber_count_as_too_slow(cluster, monkeypatch):
    monkeypatch.setattr(message_log, "MAX_LOG_BYTES", 100_000)
    await cluster.start("fast", "slow")
    cluster.handler_seconds["slow"] = 0.5
    numbers = cluster.publish(200, byte_count=1000)
    await asyncio.sleep(10)
    cluster.store.write_faults = ["refused"] * 10**4
    await asyncio.sleep(100)
    cluster.store.write_faults = []
    await asyncio.sleep(150)
    assert not cluster.broker.dead_letters
    assert cluster.handled == {"fast": numbers, "slow": numbers}


# The store


@pytest.mark.parametrize("fault", ["stalled", "refused", "reply lost", "store full"])
@with_router_cluster()
async def test_a_message_stays_on_the_broker_until_the_store_confirms_it(cluster, fault):
    await cluster.start("running", "stopped")
    await cluster.call("stopped", "Stop")
    cluster.publish()
    await asyncio.sleep(1)
    cluster.store.stalled_until = get_loop_time() + 20 * (fault == "stalled")
    cluster.store.write_faults = [] if fault == "stalled" else [fault] * 10**4
    await publish_steadily(cluster, 5)
    await asyncio.sleep(10)
    assert len(cluster.broker.due_times) == 50 and (await cluster.call("running", "Touch"))["waiting_seconds"] > 10
    cluster.store.write_faults = []
    await asyncio.sleep(10)
    assert not cluster.broker.due_times
    await restart_router(cluster)
    await cluster.start("stopped")
    await asyncio.sleep(5)
    assert cluster.handled["running"] == cluster.handled["stopped"] == list(range(51))


def delete_router_keys(cluster, prefix):
    for key in cluster.store.list_keys(ROUTER):
        if key.startswith(prefix):
            del cluster.store.values[*ROUTER, key]


@with_router_cluster()
async def test_a_lost_table_is_restored_with_no_touch_and_no_loss(cluster):
    await cluster.start("fast", "slow")
    cluster.handler_seconds["slow"] = 1
    numbers = cluster.publish(10)
    await asyncio.sleep(2)
    await restart_router(cluster)
    delete_router_keys(cluster, "keepalive-subscribers")
    await cluster.standby.kill_app()
    numbers += cluster.publish(10)
    await asyncio.sleep(40)
    assert cluster.handled == {"fast": numbers, "slow": numbers}


@with_router_cluster()
async def test_a_router_whose_whole_state_is_lost_is_restored_by_its_subscribers_touches(cluster):
    await cluster.start("a", "b")
    await restart_router(cluster)
    delete_router_keys(cluster, "")
    await asyncio.sleep(5)
    assert all([(await cluster.call(name, "Touch"))["listening"] for name in "ab"])
    numbers = cluster.publish(3)
    await asyncio.sleep(1)
    assert cluster.handled == dict.fromkeys("ab", numbers)


@pytest.mark.parametrize("write_index", range(12))
@with_router_cluster("state.redis")
async def test_a_router_whose_start_has_failed_at_any_write_leaves_no_keys(cluster, write_index):
    cluster.store.write_faults = [None] * (3 + write_index) + ["refused"] * 10**4
    await asyncio.gather(cluster.call("a", "Start", FANOUT), return_exceptions=True)
    await cluster.call_actor(*ROUTER, "KeepaliveFailed")
    await cluster.owner.kill_app()
    cluster.store.write_faults = []
    await cluster.call("a", "Delete")
    assert cluster.store.list_keys(ROUTER) == []


@with_router_cluster()
async def test_a_segment_whose_write_fails_between_its_transactions_is_deleted(cluster):
    await cluster.start("a")
    await cluster.call("a", "Stop")
    await asyncio.sleep(1)
    cluster.store.write_faults = [None] + ["refused"] * 10**4
    cluster.publish(byte_count=1_000_000)
    await asyncio.sleep(1)
    assert cluster.count_router_bytes() > 500_000
    await cluster.owner.kill_app()
    cluster.store.write_faults = []
    await cluster.call("a", "Delete")
    assert cluster.store.list_keys(ROUTER) == []


# Late and repeated requests


@with_router_cluster()
async def test_a_late_request_does_not_undo_a_changed_match(cluster):
    bodies = cluster.record_sync_calls()
    await cluster.start("a", topics=match_subject("old"))
    late_bodies = list(bodies)
    await cluster.start("a", topics=match_subject("new"))
    for body in late_bodies * 2:
        await cluster.call_actor(*ROUTER, SYNC_METHOD, body)
    cluster.publish(subject="old")
    numbers = cluster.publish(subject="new")
    await asyncio.sleep(1)
    assert cluster.handled["a"] == numbers


@pytest.mark.parametrize("has_router_restarted", [False, True])
@with_router_cluster()
async def test_a_late_request_does_not_keep_a_deleted_subscribers_router(cluster, has_router_restarted):
    bodies = cluster.record_sync_calls()
    await cluster.start("a")
    late_body = bodies[-1]
    await cluster.call("a", "Delete")
    if has_router_restarted:
        await restart_router(cluster)
    await cluster.call_actor(*ROUTER, SYNC_METHOD, late_body)
    if has_router_restarted:  # Only a delivery can then show that the subscriber is gone.
        cluster.publish()
    await asyncio.sleep(4)
    assert not cluster.store.list_keys(ROUTER) and not cluster.store.list_keys(get_actor("a"))
    assert not cluster.attempt_times and not cluster.list_streams("events")


@with_router_cluster()
async def test_a_subscriber_that_leaves_while_the_table_is_saved_leaves_no_backlog(cluster):
    await cluster.start("a")
    bodies = cluster.record_sync_calls()
    await cluster.start("b", "c")
    late_bodies = list(bodies)
    for name in "bc":
        await cluster.call(name, "Delete")
    await restart_router(cluster)
    for body in late_bodies:
        await cluster.call_actor(*ROUTER, SYNC_METHOD, body)
    await asyncio.sleep(1)
    cluster.call_seconds[get_actor("c")] = 1.2
    cluster.standby.freeze_at_next_write_seconds = 1.5
    numbers = await publish_steadily(cluster, 5)
    await asyncio.sleep(5)
    assert sorted(cluster.handled["a"]) == numbers and (await cluster.touch_router())["subscribers"] == 1


@with_router_cluster()
async def test_a_start_that_removes_a_topic_drops_only_that_subscribers_messages(cluster):
    await cluster.start("a", "b")
    for name in "ab":
        await cluster.call(name, "Stop")
    numbers = cluster.publish(5)
    await asyncio.sleep(1)
    await cluster.start("a", topics={"own": {}})
    await cluster.start("a", "b")
    await asyncio.sleep(1)
    assert (cluster.handled["a"], cluster.handled["b"]) == ([], numbers)


@with_router_cluster("state.redis")
async def test_a_subscription_that_a_replaced_host_saves_late_gets_its_messages(cluster):
    await cluster.start("a")
    await cluster.move_actor(ROUTER)
    await asyncio.sleep(2)
    cluster.standby.freeze_at_next_write_seconds = 2
    start = asyncio.create_task(cluster.start("b"))
    await asyncio.sleep(0.5)
    cluster.evict_standby()
    await cluster.touch_router()
    await start
    await cluster.standby.deactivate_moved_actors()
    numbers = cluster.publish(4)
    await asyncio.sleep(10)
    assert sorted(cluster.handled["b"]) == numbers


@with_router_cluster("state.redis")
async def test_messages_that_a_replaced_host_stores_under_a_late_claim_are_delivered(cluster):
    await cluster.start("a")
    await cluster.move_actor(ROUTER)
    await asyncio.sleep(3)
    cluster.evict_standby()
    await asyncio.sleep(1.5)
    cluster.place_actor(ROUTER, cluster.standby)
    cluster.owner.frozen_until = get_loop_time() + 1.2  # The standby gets the messages, and cannot call "a".
    numbers = cluster.publish(5)
    await asyncio.sleep(1.21)
    assert not cluster.broker.due_times
    cluster.evict_standby()
    await cluster.standby.kill_app()
    await asyncio.sleep(5)
    assert sorted(cluster.handled["a"]) == numbers


@with_router_cluster("state.redis")
async def test_a_subscription_that_reaches_a_resumed_host_gets_its_messages(cluster):
    await cluster.start("a", "b", topics=match_subject("old"))
    await cluster.move_actor(ROUTER)
    await asyncio.sleep(15)
    (previous_host := cluster.standby).frozen_until = get_loop_time() + 20
    cluster.evict_standby()
    await sleep_until(previous_host.frozen_until)
    cluster.place_actor(ROUTER, previous_host)
    start = asyncio.create_task(cluster.start("b"))
    await asyncio.sleep(0.5)
    cluster.evict_standby()
    await previous_host.deactivate_moved_actors()
    await start
    numbers = cluster.publish(4)
    await asyncio.sleep(10)
    assert sorted(cluster.handled["b"]) == numbers


@with_router_cluster("state.redis")
async def test_a_call_to_a_frozen_host_is_cancelled_after_its_subscriber_has_moved(cluster):
    await cluster.start("a")
    await cluster.move_actor(get_actor("a"))
    await cluster.call("a", "Touch")
    cluster.handler_seconds["a"] = HUNG_SECONDS
    numbers = cluster.publish(3)
    await asyncio.sleep(1)
    cluster.standby.frozen_until = HUNG_SECONDS
    cluster.evict_standby()
    del cluster.handler_seconds["a"]
    await cluster.call("a", "Touch")
    await asyncio.sleep(6)
    assert cluster.handled["a"] == numbers


@with_router_cluster()
async def test_a_subscriber_that_is_deleted_elsewhere_stays_deleted_after_a_brief_disconnection(cluster):
    await cluster.start("a")
    (previous_host := cluster.owner).kill_sidecar()
    await cluster.move_actors()
    await asyncio.sleep(0.05)
    previous_host.is_up.set()
    await cluster.call("a", "Delete")
    await asyncio.sleep(1)
    await cluster.move_actors()
    assert not (await cluster.call("a", "Touch"))["running"]


# Status


@with_router_cluster()
async def test_a_subscriber_whose_router_is_deaf_says_so_and_has_current_counts(cluster, monkeypatch):
    await cluster.start("a", "b")
    with monkeypatch.context() as patch:

        async def refuse_stream(*_, **__):
            raise UnsafeError("the broker refuses")

        patch.setattr(SimulatedStreamClient, "open_stream", refuse_stream)
        await cluster.call("b", "Stop")
        cluster.publish(3)
        await asyncio.sleep(1)
        await restart_router(cluster)
        await asyncio.sleep(3)
        reply = await cluster.call("a", "Touch")
        assert not reply["listening"] and "the router of 'events' is not listening" in reply["problem"]
        reply = await cluster.call("b", "Touch")
        assert (reply["waiting"], reply["attention"]) == (3, ["a"])
    await asyncio.sleep(15)
    assert (await cluster.call("a", "Touch"))["listening"]


@with_router_cluster()
async def test_a_subscriber_whose_router_is_unreachable_says_so(cluster):
    await cluster.start("a", "b")
    await cluster.move_actor(ROUTER)
    cluster.standby.kill_sidecar()
    await asyncio.sleep(6)
    started_at, reply = get_loop_time(), await cluster.call("a", "Touch")
    assert not reply["listening"] and "the router of 'events' cannot be called" in reply["problem"]
    assert reply["attention"] == ["b"] and get_loop_time() < started_at + 0.1
    with pytest.raises(DaprError, match="call Delete again"):
        await cluster.call("b", "Delete")
    cluster.standby.is_up.set()
    numbers = cluster.publish(3)
    await asyncio.sleep(4)
    assert cluster.handled["a"] == numbers and not cluster.attempt_times["b"]
    assert (await cluster.call("a", "Touch"))["listening"] and (await cluster.touch_router())["subscribers"] == 1


@with_router_cluster()
async def test_starts_while_routers_are_unreachable_take_bounded_time_and_keep_a_bounded_record(cluster):
    def create_topics(prefix):
        return {f"{prefix}{number}": {"fanout": True} for number in range(MAX_ROUTED_TOPICS)}

    async def refuse_sync(actor_type, actor_id, method, body=b""):
        if method == SYNC_METHOD:
            raise DaprError("ERR_ACTOR_INVOKE_METHOD", "the host does not answer")
        return await call_actor(actor_type, actor_id, method, body)

    call_actor, cluster.call_actor = cluster.call_actor, refuse_sync
    for prefix in "ab":
        started_at = get_loop_time()
        assert not (await cluster.call("a", "Start", create_topics(prefix)))["listening"]
        assert get_loop_time() < started_at + 30
    with pytest.raises(DaprError, match="over 200 routes"):
        await cluster.call("a", "Start", FANOUT)
    cluster.call_actor = call_actor
    await cluster.start("a")
    numbers = cluster.publish(3)
    await asyncio.sleep(1)
    assert cluster.handled["a"] == numbers


@with_router_cluster()
async def test_a_subscriber_that_is_behind_says_so_and_is_named_by_the_others(cluster):
    await cluster.start("fast", "slow")
    cluster.handler_seconds["slow"] = 1
    cluster.publish(90)
    await asyncio.sleep(65)
    reply = await cluster.call("fast", "Touch")
    assert (reply["waiting"], reply["waiting_seconds"], reply["attention"]) == (0, 0, ["slow"])
    reply = await cluster.call("slow", "Touch")
    assert 20 < reply["waiting"] < 30 and 64 < reply["waiting_seconds"] < 68
    await asyncio.sleep(30)
    assert (await cluster.call("fast", "Touch"))["attention"] == []


@with_router_cluster()
async def test_a_router_that_cannot_start_says_why_and_lets_its_subscribers_leave(cluster, monkeypatch):
    async def refuse_topic(*_):
        raise UnsafeError("the policy is missing")

    cluster.default_topics = {"own": {}}
    await cluster.start("a", "b", topics=None)
    monkeypatch.setattr(SubscriptionManager, "validate_topic", refuse_topic)
    await deploy_topics(cluster, FANOUT, "ab")
    assert "the policy is missing" in (await cluster.call("a", "Touch"))["problem"]
    for name in "ab":
        await cluster.call(name, "Delete")
    assert cluster.store.list_keys(ROUTER) == []


# Deploys


async def deploy_topics(cluster, topics, touched_names):
    cluster.default_topics = topics
    await cluster.owner.kill_app()
    for name in touched_names:
        await cluster.call(name, "Touch")
    await asyncio.sleep(5)


@with_router_cluster()
async def test_a_deploy_changes_a_topic_from_direct_to_routed_and_back(cluster):
    cluster.default_topics = {"events": {}}
    await cluster.start("a", "b", topics=None)
    await deploy_topics(cluster, FANOUT, "ab")
    numbers = cluster.publish(4)
    await asyncio.sleep(1)
    assert cluster.handled == dict.fromkeys("ab", numbers) and (await cluster.call("a", "Touch"))["listening"]
    cluster.handled.clear()
    await deploy_topics(cluster, {"events": {}}, "ab")
    numbers = cluster.publish(4)
    await asyncio.sleep(1)
    assert sorted(cluster.handled["a"] + cluster.handled["b"]) == numbers and not cluster.store.list_keys(ROUTER)


@with_router_cluster()
async def test_a_deploy_that_uses_a_topic_both_ways_is_reported(cluster):
    cluster.default_topics = {"own": {}}
    await cluster.start("routed")
    await cluster.start("direct", topics=None)
    await deploy_topics(cluster, {"events": {}}, ["direct", "routed"])
    await asyncio.sleep(REPAIR_INTERVAL_SECONDS + conflicts.CHECK_INTERVAL_SECONDS)
    reply = await cluster.call("routed", "Touch")
    assert not reply["listening"] and "Recorder/direct subscribes to it without fanout" in reply["problem"]
    await cluster.call("direct", "Stop")
    await asyncio.sleep(6)
    assert (await cluster.call("routed", "Touch"))["listening"]
