"""On real Dapr, many kit workers share one topic through its router."""

import json
import time
from collections import Counter

import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.integration.messages.test_stalls import read_counter_total
from tests.rig.cluster import APP_COMMAND, generate_ids, pause_temporarily
from tests.rig.redis_server import RedisServer
from tests.rig.traffic import Traffic

FANOUT = {"to-shared": {"fanout": True}}


def wait_for_values(cluster, expected_by_worker):
    def get_values():
        return {worker: cluster.handled_log.list_values(worker) for worker in expected_by_worker}

    wait_until(
        lambda: all(len(values) >= len(expected_by_worker[name]) for name, values in get_values().items()), "messages"
    )
    assert get_values() == expected_by_worker


def test_thirty_workers_each_get_every_message_from_one_stream(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(1, APP_COMMAND)
    workers = cluster.start_subscribers(generate_ids(30), "shared")
    for number in range(10):
        cluster.publish_event("shared", number)
        wait_for_values(cluster, {name: list(range(number + 1)) for name in workers})
    assert cluster.count_streams() == {"shared": 1}


def test_two_types_in_one_app_each_get_every_message(cluster_on_redis):
    cluster = cluster_on_redis.start(2, APP_COMMAND, TWO_TYPES=1)
    for actor_type in ("WorkerActor", "OtherActor"):
        assert json.loads(cluster.call_actor(actor_type, "Start", FANOUT, actor_type)[1])["listening"]
    for number in range(10):
        cluster.publish_event("shared", number)
        wait_for_values(cluster, {name: list(range(number + 1)) for name in ("WorkerActor", "OtherActor")})


def test_a_topic_that_is_used_both_ways_is_refused_with_the_reason(cluster_on_redis):
    cluster = cluster_on_redis.start(2, APP_COMMAND, TWO_TYPES=1)
    assert cluster.call_actor("direct", "Start", {"to-shared": {}}, "OtherActor")[0] == 200
    status, body = cluster.call_actor("routed", "Start", FANOUT)
    assert status == 500 and b"OtherActor/direct subscribes to it without fanout" in body
    assert not cluster.redis.client.keys("*||routed||*")

    assert cluster.call_actor("direct", "Stop", actor_type="OtherActor")[0] == 200
    assert cluster.get_reply("routed", "Start", FANOUT)["listening"]
    status, body = cluster.call_actor("direct", "Start", actor_type="OtherActor")
    assert status == 500 and b"has subscribers with fanout or match" in body

    cluster.get_reply("routed", "Delete")
    assert cluster.call_actor("direct", "Start", actor_type="OtherActor")[0] == 200
    assert not cluster.redis.client.keys("*||KeepaliveRouter-myapp||*")


def test_a_stopped_subscriber_keeps_its_position_through_a_restart(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_subscribers(["on", "off"], "shared")
    service = cluster.start_service(KEEPALIVE_ROSTER="kit://WorkerActor").wait_for_sweep()
    cluster.get_reply("off", "Stop")
    for number in range(5):
        cluster.publish_event("shared", number)
        wait_for_values(cluster, {"on": list(range(number + 1)), "off": []})
    wait_until(lambda: not cluster.redis.client.xpending("to-shared", "myapp")["pending"], "the acknowledgements")
    cluster.kill_host(cluster.hosts[0])
    cluster.restart_host(cluster.hosts[0])
    wait_until(cluster.count_streams, "the service to revive the router through its subscriber")
    wait_until(lambda: service.get_status()["totals"]["healed"] == 1, "the subscriber to be reported as healed")
    assert cluster.get_reply("off")["waiting"] == 5
    cluster.get_reply("off", "Start")
    wait_for_values(cluster, {"off": list(range(5))})


def test_a_subscriber_is_not_healthy_while_its_router_is_deaf(cluster_on_redis):
    store = cluster_on_redis.enter_context(RedisServer(cluster_on_redis.work_directory))
    cluster_on_redis.edit_component("statestore", redisHost=f"127.0.0.1:{store.port}")
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_subscribers(generate_ids(3), "shared")
    service = cluster.start_service(KEEPALIVE_ROSTER="kit://WorkerActor").wait_for_sweep().wait_for_good_verdict()
    cluster.redis.process.kill()
    wait_until(lambda: service.count_workers("failing") == 3, "every subscriber to be reported", 30)
    assert "the router of 'to-shared' is not listening" in json.dumps(service.list_workers()["w0"])
    cluster.redis.start()
    service.wait_for_good_verdict(90)


def test_a_message_near_the_body_limit_is_delivered_and_stored(cluster_on_redis):
    cluster = cluster_on_redis.start(2, APP_COMMAND)
    cluster.start_subscribers(["on", "off"], "shared")
    cluster.get_reply("off", "Stop")
    value = "x" * ((4 << 20) - 1000)
    cluster.publish_event("shared", value)
    wait_until(
        lambda: cluster.handled_log.list_values("on") and cluster.redis.client.keys("*keepalive-log-*-0"), "a write"
    )
    cluster.get_reply("off", "Start")
    wait_for_values(cluster, {"on": [value], "off": [value]})


@pytest.mark.parametrize(
    "broker", ["redis", *(pytest.param(name, marks=pytest.mark.wide) for name in ("rabbitmq", "kafka"))]
)
def test_counters_are_exact_beside_a_hung_subscriber_through_a_stall_a_kill_and_a_deploy(create_cluster, broker):
    cluster = create_cluster(real=True, store="redis", broker=broker).start(2, APP_COMMAND)
    fanout_workers = cluster.start_subscribers(generate_ids(3, "counting-all"), "shared")
    keyed_workers = cluster.start_subscribers(generate_ids(8, "counting-one"), "shared", by_subject=True)
    cluster.start_subscribers(["hung", "failing"], "shared")
    cluster.start_service(KEEPALIVE_ROSTER="kit://WorkerActor").wait_for_sweep()
    with Traffic(cluster, keyed_workers, 20, "shared", has_subjects=True) as traffic:
        with pause_temporarily(cluster.hosts[0].app):
            time.sleep(5)
        time.sleep(2)
        cluster.kill_host(cluster.hosts[1])
        time.sleep(2)
        cluster.replace_hosts(APP_COMMAND, delay_seconds=2)
    assert not traffic.refused_count
    expected = Counter(traffic.pop_sent().values()) + Counter(dict.fromkeys(fanout_workers, len(traffic.sent_at)))

    def read_counters():
        return Counter({worker: read_counter_total(cluster.redis, [worker]) for worker in expected})

    wait_until(lambda: read_counters() >= expected, "the counters to reach the published messages", 90)
    time.sleep(4)  # A redelivery would arrive by now.
    assert read_counters() == expected


def test_the_app_serves_the_metrics_of_its_workers_and_routers(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(1, APP_COMMAND, METRICS_PATH="/metrics")
    cluster.start_subscribers(["a"], "shared", by_subject=True)
    for subject in "bba":
        cluster.publish_event("shared", 1, subject=subject)
    expected_lines = {
        'keepalive_kit_messages_total{actor_type="WorkerActor",outcome="handled"} 1.0',
        'keepalive_kit_messages_total{actor_type="KeepaliveRouter-myapp",outcome="unmatched"} 2.0',
        'keepalive_kit_messages_total{actor_type="KeepaliveRouter-myapp",outcome="routed"} 1.0',
    }

    def read_lines():
        return set(send_http_request(cluster.hosts[0].port, "GET", "/metrics")[1].decode().splitlines())

    wait_until(lambda: expected_lines <= read_lines(), "the metrics")
