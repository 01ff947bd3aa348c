"""Tests delivery on real Dapr with each shipped component, unmodified. Every message is published once."""

import random
import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.brokers import RabbitMQ
from tests.rig.cluster import APP_COMMAND, generate_ids
from tests.rig.traffic import Traffic


@pytest.fixture(params=["redis", *(pytest.param(name, marks=pytest.mark.wide) for name in ("rabbitmq", "kafka"))])
def cluster(request, create_cluster):
    return create_cluster(real=True, store="redis", broker=request.param)


def start_hosts_and_service(cluster, workers, **env):
    cluster.start(3, APP_COMMAND, **env)
    for worker in workers:
        cluster.get_reply(worker, "Start")
    cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    return workers


def wait_until_handled_or_unacknowledged(cluster, list_missing):
    """On RabbitMQ, a sidecar can hold a closed subscription's messages. The broker must list them as unacknowledged."""

    def is_handled_or_unacknowledged():
        time.sleep(0.3)
        if isinstance(cluster.broker, RabbitMQ):
            unacknowledged_count = cluster.broker.count_unacknowledged()
            return len(list_missing()) <= unacknowledged_count == cluster.broker.count_unacknowledged()
        return not list_missing()

    wait_until(is_handled_or_unacknowledged, "every message to be handled", 120)


def test_no_message_is_lost_through_kills_and_each_worker_ends_with_one_subscription(cluster):
    workers, rng = start_hosts_and_service(cluster, [*generate_ids(20), *generate_ids(3, "slow-")]), random.Random(5)
    with Traffic(cluster, workers, 100) as traffic:
        for _ in range(8):
            host = rng.choice(cluster.hosts)
            for process in rng.choice([[host.app], [host.sidecar.process], [host.app, host.sidecar.process]]):
                process.restart()
            host.wait_until_ready()
            time.sleep(rng.uniform(0.5, 2))
    assert len(traffic.sent_at) > 300
    wait_until_handled_or_unacknowledged(cluster, traffic.list_missing)
    cluster.wait_until_listening(workers, timeout=60)


def test_no_message_is_lost_while_the_hosts_are_replaced(cluster):
    workers = start_hosts_and_service(cluster, [*generate_ids(20), *generate_ids(3, "slow-")])
    with Traffic(cluster, workers, 130) as traffic:
        cluster.replace_hosts(APP_COMMAND, delay_seconds=1)
    wait_until_handled_or_unacknowledged(cluster, traffic.list_missing)
    cluster.wait_until_listening(workers)


def test_messages_published_to_a_stopped_worker_are_handled_only_after_its_next_start(cluster):
    cluster.start(1, APP_COMMAND).start_workers(["a"])
    cluster.wait_until_listening(["a"])
    for _ in range(3):
        cluster.get_reply("a", "Stop")
        wait_until(lambda: not cluster.count_streams(), "the subscription to close")
        with Traffic(cluster, ["a"], 200) as traffic:
            wait_until(lambda publisher=traffic: len(publisher.sent_at) > 100, "a backlog")
        assert len(traffic.list_missing()) == len(traffic.sent_at)
        cluster.get_reply("a", "Start")
        assert not traffic.wait_until_handled()


def test_a_full_inbox_applies_backpressure_only_to_its_worker_and_loses_no_message(cluster):
    cluster.start(MAX_INBOX_MESSAGES=20).start_workers(["a", "b"])
    cluster.wait_until_listening(["a", "b"])
    cluster.set_fault_settings(handler_seconds={"a": 0.4})
    with Traffic(cluster, ["a"], 100) as traffic:
        if isinstance(cluster.broker, RabbitMQ):
            wait_until(lambda: len(traffic.list_missing()) > 300, "a backlog")
            assert 0 < cluster.get_reply("a")["waiting"] <= 20
        else:
            reply = wait_until(
                lambda: not (reply := cluster.get_reply("a"))["listening"] and reply, "the worker to pause"
            )
            assert "full" in reply["problem"] and reply["waiting"] >= 10
        cluster.publish_message("b", "beside it")
        wait_until(lambda: "beside it" in cluster.handled_log.list_values("b"), "worker b to handle its message")
        cluster.set_fault_settings(handler_seconds={})
    assert not traffic.wait_until_handled(60)
    cluster.wait_until_listening(["a", "b"])


def test_workers_on_one_topic_share_its_messages_and_the_remaining_worker_receives_all(cluster):
    cluster.start().set_fault_settings(topics={"a": ["to-both"], "b": ["to-both"]})
    cluster.start_workers(["a", "b"])
    with Traffic(cluster, ["both"], 100) as traffic:
        wait_until(
            lambda: min(len(cluster.handled_log.list_values(name)) for name in "ab") > 20,
            "each worker to handle over 20 messages",
        )
    assert not traffic.wait_until_handled()
    for stopped_worker, running_worker in ("ab", "ba"):
        cluster.get_reply(running_worker, "Start")
        cluster.get_reply(stopped_worker, "Stop")
        cluster.publish_message("both", f"for {running_worker}")
        wait_until(
            lambda name=running_worker: f"for {name}" in cluster.handled_log.list_values(name),
            "the running worker to handle the message",
        )


def test_a_message_with_no_envelope_is_handled_and_survives_a_kill(cluster):
    cluster.start().start_workers(["a"])

    def publish_raw_message(number):
        assert (
            cluster.client.send_request("POST", "publish/pubsub/to-a?metadata.rawPayload=true", {"n": number})[0] == 204
        )

    def get_handled_numbers():
        return {value["n"] for value in cluster.handled_log.list_values("a")}

    publish_raw_message(-1)
    wait_until(get_handled_numbers, "the first message to be handled")
    wait_until(lambda: time.sleep(1) or cluster.get_reply("a")["listening"], "the worker to resubscribe")
    cluster.set_fault_settings(handler_seconds={"a": 0.1})
    for number in range(60):
        publish_raw_message(number)
        if number == 30:
            cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    cluster.get_reply("a")
    wait_until_handled_or_unacknowledged(cluster, lambda: set(range(60)) - get_handled_numbers())
