"""On real Dapr and Redis: no stall or kill lets a message change a worker's state twice."""

import json
import signal
import time

import pytest
import yaml

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids, pause_process, pause_temporarily
from tests.rig.redis_server import RedisServer
from tests.rig.traffic import Traffic

COUNTING_WORKERS = generate_ids(4, "counting-")


def read_counter_total(store, workers):
    return sum(int(store.client.hget(f"myapp||WorkerActor||{worker}||count", "data") or 0) for worker in workers)


def count_entries(cluster, workers):
    return sum(cluster.redis.client.xlen(f"to-{worker}") for worker in workers)


def wait_until_drained(cluster, workers):
    """Wait until the broker has nothing left to deliver, and no worker has anything left to handle."""

    def is_drained(worker):
        groups = cluster.redis.client.xinfo_groups(f"to-{worker}")
        return not (any(group["pending"] or group["lag"] for group in groups) or cluster.get_reply(worker)["waiting"])

    wait_until(lambda: time.sleep(0.3) or all(map(is_drained, workers)), "the messages to drain", 90)


def test_a_handler_that_blocks_the_event_loop_runs_once_and_its_topic_does_not_grow(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(["blocking"])
    cluster.publish_message("blocking", "once")
    time.sleep(12)
    assert (cluster.handled_log.list_values("blocking"), count_entries(cluster, ["blocking"])) == (["once"], 1)
    wait_until_drained(cluster, ["blocking"])


@pytest.mark.parametrize(
    ("stalled_process", "seconds"), [("app", 10), ("sidecar", 5), ("store", 30), ("store and broker", 10)]
)
def test_a_counter_is_exact_after_a_stall(cluster_on_redis, stalled_process, seconds):
    store = cluster_on_redis.redis
    if stalled_process == "store":
        store = cluster_on_redis.enter_context(RedisServer(cluster_on_redis.work_directory))
        cluster_on_redis.edit_component("statestore", redisHost=f"127.0.0.1:{store.port}")
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(COUNTING_WORKERS)
    cluster.start_service(**cluster.write_file_roster(COUNTING_WORKERS)).wait_for_sweep()
    process = {"app": cluster.hosts[0].app, "sidecar": cluster.hosts[0].sidecar.process}.get(
        stalled_process, store.process
    )
    with Traffic(cluster, COUNTING_WORKERS, 40) as traffic:
        time.sleep(1)
        with pause_temporarily(process):
            time.sleep(seconds)
        time.sleep(1)
    wait_until_drained(cluster, COUNTING_WORKERS)
    # A publish that times out while the broker is stalled can still be applied.
    assert (
        len(traffic.sent_at) <= count_entries(cluster, COUNTING_WORKERS) <= len(traffic.sent_at) + traffic.refused_count
    )
    assert read_counter_total(store, COUNTING_WORKERS) == count_entries(cluster, COUNTING_WORKERS)


@pytest.mark.parametrize("prefix", ["counting-", "selfsaving-"])
def test_a_counter_is_exact_when_acknowledgements_are_lost_and_the_workers_move(cluster_on_redis, prefix):
    cluster, workers = cluster_on_redis.start(1, APP_COMMAND), generate_ids(4, prefix)
    cluster.start_workers(workers)
    with Traffic(cluster, workers, 400) as traffic:
        wait_until(lambda: len(traffic.sent_at) > 1200, "several segments of digests")
    wait_until_drained(cluster, workers)
    cluster.kill_host(cluster.hosts[0])
    for worker in workers:
        cluster.redis.client.xgroup_setid(f"to-{worker}", "myapp", "0")  # The broker redelivers every message.
    cluster.add_host(APP_COMMAND)
    cluster.start_service(**cluster.kit_roster).wait_for_good_verdict()
    wait_until(lambda: cluster.count_streams().total() == len(workers), "the subscriptions")
    time.sleep(2)
    for worker in workers:
        cluster.publish_message(worker, "last")
    wait_until(
        lambda: all("last" in cluster.handled_log.list_values(worker) for worker in workers), "the last messages"
    )
    wait_until_drained(cluster, workers)
    assert read_counter_total(cluster.redis, workers) == len(traffic.sent_at) + len(workers)


def test_a_counter_is_exact_and_no_topic_grows_after_one_of_three_apps_stalls(cluster_on_redis):
    cluster = cluster_on_redis.start(3, APP_COMMAND)
    workers = cluster.start_workers(generate_ids(12, "counting-"))
    with Traffic(cluster, workers, 60) as traffic:
        with pause_temporarily(cluster.hosts[0].app):
            time.sleep(10)
        time.sleep(1)
    wait_until_drained(cluster, workers)
    assert read_counter_total(cluster.redis, workers) == count_entries(cluster, workers) == len(traffic.sent_at)
    assert not cluster.redis.client.xlen("keepalive-returned-WorkerActor")


def test_a_counter_is_exact_through_kills_of_the_app(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(COUNTING_WORKERS)
    with Traffic(cluster, COUNTING_WORKERS, 80) as traffic:
        for _ in range(3):
            time.sleep(1)
            cluster.hosts[0].app.restart()
            cluster.hosts[0].wait_until_ready()
            cluster.start_workers(COUNTING_WORKERS)
    wait_until_drained(cluster, COUNTING_WORKERS)
    assert read_counter_total(cluster.redis, COUNTING_WORKERS) == len(traffic.sent_at)


def test_each_of_many_consumer_groups_handles_each_message_once_through_a_stall(cluster_on_redis):
    workers, component = (
        generate_ids(30, "counting-"),
        yaml.safe_load((cluster_on_redis.components_directory / "pubsub.yaml").read_text()),
    )
    policy = yaml.safe_load((policy_path := cluster_on_redis.components_directory / "resiliency.yaml").read_text())
    targets = policy["spec"]["targets"]["components"]
    for worker in workers:
        (cluster_on_redis.components_directory / f"{worker}.yaml").write_text(
            yaml.safe_dump(component | {"metadata": {"name": worker}})
        )
        cluster_on_redis.edit_component(worker, consumerID=worker)
        targets[worker] = dict(targets["pubsub"])
    policy_path.write_text(json.dumps(policy))
    cluster = cluster_on_redis.start(2, APP_COMMAND)
    for worker in workers:
        assert cluster.get_reply(worker, "Start", [worker, "to-all"])["listening"]
    with Traffic(cluster, ["all"], 20) as traffic:
        time.sleep(1)
        with pause_temporarily(cluster.hosts[0].app):
            time.sleep(4)
        time.sleep(1)
    expected_total = len(traffic.sent_at) * len(workers)
    wait_until(
        lambda: read_counter_total(cluster.redis, workers) >= expected_total, "every group to count every message", 90
    )
    wait_until(
        lambda: not any(group["pending"] for group in cluster.redis.client.xinfo_groups("to-all")),
        "the acknowledgements",
        90,
    )
    assert {read_counter_total(cluster.redis, [worker]) for worker in workers} == {len(traffic.sent_at)}
    assert count_entries(cluster, ["all"]) == len(traffic.sent_at)


def test_a_counter_is_exact_when_a_suspended_sidecar_resumes_after_its_workers_have_moved(cluster_on_redis):
    cluster = cluster_on_redis.start(2, APP_COMMAND)
    workers = cluster.start_workers(generate_ids(12, "counting-"))
    cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    burst_message_count = 0
    # Most workers are idle when the sidecar resumes, so that no later save overwrites a late write.
    with Traffic(cluster, workers[:3], 12) as traffic:
        for host, other_host in (cluster.hosts, reversed(cluster.hosts)):
            with Traffic(cluster, workers, 120) as burst:  # The sidecar must be suspended with writes in flight.
                time.sleep(2)
                pause_process(host.sidecar.process)
                time.sleep(0.5)
            burst_message_count += len(burst.sent_at)
            wait_until(
                lambda target_host=other_host: set(cluster.count_streams(target_host)) == set(workers),
                "the workers to move",
                60,
            )
            time.sleep(1)
            pause_process(host.sidecar.process, False)
            wait_until(
                lambda target_host=host: cluster.count_streams(target_host) and cluster.count_streams().total() == 12,
                "the workers to move back",
                90,
            )
    wait_until_drained(cluster, workers)
    assert read_counter_total(cluster.redis, workers) == len(traffic.sent_at) + burst_message_count


def test_a_sidecar_recovers_from_a_reload_with_messages_in_flight(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    workers = cluster.start_workers([*COUNTING_WORKERS, "hung"])
    sidecar = cluster.hosts[0].sidecar
    if json.loads(sidecar.send_request("GET", "metadata")[1])["runtimeVersion"].startswith("1.17."):
        pytest.skip("needs Dapr 1.18 or later, which reloads on SIGHUP")
    with Traffic(cluster, workers, 100) as traffic:
        time.sleep(1)
        with pause_temporarily(cluster.hosts[0].app):
            time.sleep(0.3)
            sidecar.process.child.send_signal(signal.SIGHUP)
            wait_until(lambda: not cluster.count_streams(), "the reload to begin")
    wait_until(lambda: cluster.count_streams() == dict.fromkeys(workers, 1), "the workers to heal", 90)
    wait_until_drained(cluster, COUNTING_WORKERS)
    assert (
        read_counter_total(cluster.redis, COUNTING_WORKERS)
        == count_entries(cluster, COUNTING_WORKERS)
        > len(traffic.sent_at) / 2
    )


def test_no_message_is_lost_when_the_app_is_killed_while_redis_is_full(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(COUNTING_WORKERS)
    pause_process(app := cluster.hosts[0].app)
    for worker in COUNTING_WORKERS * 5:
        cluster.publish_message(worker, "in flight")
    cluster.redis.client.config_set("maxmemory", 1)
    app.restart()
    wait_until(lambda: not cluster.count_streams(), "the streams to end")
    cluster.redis.client.config_set("maxmemory", 0)
    cluster.start_service(**cluster.kit_roster)
    wait_until(lambda: cluster.count_streams().total() == len(COUNTING_WORKERS), "the workers to heal")
    wait_until_drained(cluster, COUNTING_WORKERS)
    assert read_counter_total(cluster.redis, COUNTING_WORKERS) == 5 * len(COUNTING_WORKERS)


def test_a_burst_of_events_with_no_topic_attribute_is_handled(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    workers = cluster.start_workers(generate_ids(4))
    with cluster.redis.client.pipeline() as pipeline:
        for number in range(6000):
            event = {"specversion": "1.0", "id": str(number), "source": "other", "type": "t", "data": number}
            pipeline.xadd(f"to-{workers[number % 4]}", {"data": json.dumps(event)})
        pipeline.execute()
    wait_until_drained(cluster, workers)
    assert sorted(value for _, value, _ in cluster.handled_log.read_entries()) == list(range(6000))
    assert count_entries(cluster, workers) == 6000 and not cluster.list_dead_letters()
