"""A worker that hangs, fails or falls behind does not affect other workers, and loses none of its messages."""

import json
import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids, map_in_parallel
from tests.rig.traffic import Traffic


def count_pending(cluster, worker):
    return cluster.redis.client.xpending(f"to-{worker}", "myapp")["pending"]


def count_backlog(cluster, worker):
    return cluster.redis.client.xinfo_groups(f"to-{worker}")[0]["lag"] + count_pending(cluster, worker)


@pytest.mark.parametrize("component", ["shipped", "dapr init"])
def test_hung_failing_and_slow_workers_block_neither_other_workers_nor_acknowledgements(cluster_on_redis, component):
    if component == "dapr init":
        cluster_on_redis.use_components_of_dapr_init()
    cluster, faulty_workers = cluster_on_redis.start(1, APP_COMMAND), ["hung", "failing", "slow"]
    cluster.start_workers([*faulty_workers, *generate_ids(10)])
    map_in_parallel(lambda name: cluster.publish_message(name, 0), faulty_workers * 700, 4)
    with Traffic(cluster, generate_ids(10), 50) as traffic:
        time.sleep(1)
    assert not traffic.wait_until_handled()
    wait_until(
        lambda: not any(count_backlog(cluster, name) for name in faulty_workers),
        "every message to be acknowledged",
        120,
    )
    reply = cluster.get_reply("failing")
    assert reply["waiting"] + reply["failed"] >= 700 and reply["waiting_seconds"] > 0 and reply["listening"]


def test_a_backlog_drains_with_no_duplicate_and_leaves_no_message_in_the_store(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(["slow"])
    cluster.get_reply("slow", "Stop")
    with Traffic(cluster, ["slow"], 500) as before:
        wait_until(lambda: len(before.sent_at) >= 40, "a backlog")
    cluster.get_reply("slow", "Start")
    with Traffic(cluster, ["slow"], 3.5) as after:
        assert not before.wait_until_handled(60)
    assert not after.wait_until_handled() and before.count_duplicates() == after.count_duplicates() == 0
    expected_keys = {
        f"myapp||WorkerActor||slow||keepalive{suffix}".encode()
        for suffix in ("", "-fence", "-inbox", "-inbox-term-1", "-inbox-index-1")
    }
    wait_until(
        lambda: set(cluster.redis.client.keys("myapp||WorkerActor||*")) == expected_keys, "the inbox to be empty"
    )


def test_a_worker_with_no_backlog_writes_no_state(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(["a"])
    cluster.redis.client.config_resetstat()
    for number in range(20):
        cluster.publish_message("a", number)
        wait_until(lambda n=number: n in cluster.handled_log.list_values("a"), "the message to be handled")
    assert "cmdstat_eval" not in cluster.redis.client.info("commandstats")


def test_other_actor_calls_run_during_a_backlog_and_message_order_is_preserved(create_cluster):
    cluster = create_cluster(real=True).start()
    cluster.start_workers(["a"])
    cluster.set_fault_settings(handler_seconds={"a": 0.4})
    for number in range(30):
        cluster.publish_message("a", number)
    assert cluster.get_reply("a")["waiting"] > 10
    cluster.set_fault_settings(handler_seconds={})
    handled_values = wait_until(
        lambda: len(values := cluster.handled_log.list_values("a")) == 30 and values, "all 30 messages to be handled"
    )
    assert handled_values == list(range(30))


def test_max_inbox_bytes_pauses_a_worker(cluster_on_redis):
    cluster = cluster_on_redis.start(MAX_INBOX_BYTES=1_000_000)
    cluster.start_workers(["a"])
    cluster.set_fault_settings(handler_seconds={"a": 0.3})
    values = [[number, "x" * 200_000] for number in range(15)]
    for value in values:
        cluster.publish_message("a", value)
    wait_until(lambda: not cluster.count_streams(), "the worker to pause")
    wait_until(lambda: sorted(cluster.handled_log.list_values("a")) == values, "every message to be handled")


def test_in_memory_a_full_inbox_blocks_the_publisher_because_a_pause_would_lose_messages(create_cluster):
    cluster = create_cluster(real=True).start(MAX_INBOX_MESSAGES=3)
    cluster.start_workers(["a"])
    cluster.set_fault_settings(handler_seconds={"a": 0.3})
    for number in range(12):
        cluster.publish_message("a", number)
    assert cluster.get_reply("a")["waiting"] <= 3
    wait_until(lambda: cluster.handled_log.list_values("a") == list(range(12)), "every message to be handled")


def test_in_memory_each_worker_on_a_topic_gets_a_copy_whichever_stops_first(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.set_fault_settings(topics={name: ["to-all"] for name in "abc"})
    for name in "abc":
        cluster.get_reply(name, "Start")
    cluster.publish_message("all", 1)
    wait_until(
        lambda: all(cluster.handled_log.list_values(name) for name in "abc"), "each running worker to handle a copy"
    )
    cluster.get_reply("c", "Stop")
    cluster.publish_message("all", 2)
    wait_until(
        lambda: [cluster.handled_log.list_values(name) for name in "abc"] == [[1, 2], [1, 2], [1]],
        "each running worker to handle a copy",
    )


def test_any_touch_reply_lists_the_workers_on_its_host_that_need_attention(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(MAX_ATTEMPTS=1)
    deaf_workers = generate_ids(12, "deaf")
    cluster.set_fault_settings(pubsub=dict.fromkeys(deaf_workers, "nowhere"), fail_first={"failing": 1})
    cluster.start_workers(["well", "failing"])
    assert cluster.get_reply("well")["attention"] == []
    cluster.publish_message("failing", 1)
    wait_until(lambda: cluster.get_reply("well")["attention"] == ["failing"], "the reply to list the failing worker")
    wait_until(lambda: cluster.get_reply("failing")["failed"] == 1, "the message to fail")
    for name in deaf_workers:
        assert not json.loads(cluster.call_actor(name, "Start")[1])["listening"]
    first_ids, second_ids = cluster.get_reply("well")["attention"], cluster.get_reply("well")["attention"]
    assert len(first_ids) == 10 and {*first_ids, *second_ids} == set(deaf_workers)
