"""A worker's messages move with it to another host. The service runs only in tests where a host fails or exits."""

import json
import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, RELEASES, generate_ids, pause_process
from tests.rig.traffic import Traffic


def assert_subscribed_until(cluster, workers, condition):
    """A new host is queried last, so a subscription that opens before the old one closes is always counted."""

    def check_subscriptions():
        assert set(cluster.count_streams()) == set(workers)
        return condition()

    wait_until(check_subscriptions, "the moves or deactivations to finish")


def test_when_a_host_joins_no_worker_is_ever_without_a_subscription(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    workers = cluster.start_workers(generate_ids(60))
    with Traffic(cluster, workers, 100) as traffic:
        new_host = cluster.add_host(APP_COMMAND, wait=False)
        assert_subscribed_until(
            cluster, workers, lambda: cluster.count_streams(new_host) and cluster.count_streams().total() == 60
        )
    assert not traffic.wait_until_handled()
    cluster.wait_until_listening(workers)


def test_the_idle_timeout_closes_no_subscription(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(IDLE_SECONDS=1)
    workers = cluster.start_workers(generate_ids(5))
    cluster.get_reply("stopped")
    assert_subscribed_until(cluster, workers, lambda: cluster.get_activity()["deactivations"].get("w4", 0) >= 3)
    cluster.wait_until_listening(workers)
    assert cluster.get_activity()["activations"]["stopped"] == 1


def test_workers_resubscribe_without_the_service_after_placement_restarts(cluster_on_redis):
    cluster = cluster_on_redis.start(2, APP_COMMAND)
    workers = cluster.start_workers(generate_ids(30))
    with Traffic(cluster, workers, 50) as traffic:
        cluster.placement.kill()
        time.sleep(6)
        cluster.placement.start()
    assert not traffic.wait_until_handled()
    cluster.wait_until_listening(workers)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_an_inbox_keeps_its_order_when_it_moves_to_another_host_and_back_while_the_app_runs(cluster_on_redis, fault):
    cluster = cluster_on_redis.start(2, APP_COMMAND)
    workers, sidecar = cluster.start_workers(generate_ids(8, "slow-")), cluster.hosts[0].sidecar.process
    cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    with Traffic(cluster, workers, 80) as earlier_traffic:
        time.sleep(8)
    wait_until(lambda: all(cluster.count_stored_messages(name) > 10 for name in workers), "the backlogs")
    with Traffic(cluster, workers, 16) as fault_traffic:
        sidecar.kill() if fault == "killed" else pause_process(sidecar)
        wait_until(lambda: set(cluster.count_streams(cluster.hosts[1])) == set(workers), "the workers to move")
        time.sleep(1)
        sidecar.start() if fault == "killed" else pause_process(sidecar, False)
        wait_until(
            lambda: cluster.count_streams(cluster.hosts[0]) and cluster.count_streams().total() == 8,
            "the workers to move back",
        )
    assert not earlier_traffic.wait_until_handled(60) and not fault_traffic.wait_until_handled(60)
    for name in workers:
        delivery_order = list(dict.fromkeys(value[1] for value in cluster.handled_log.list_values(name)))
        assert [serial for serial in delivery_order if serial in earlier_traffic.sent_at] == sorted(
            set(delivery_order) & earlier_traffic.sent_at.keys()
        )


def test_a_hung_handler_does_not_block_a_move_and_its_messages_are_handled_on_the_new_host(cluster_on_redis):
    cluster = cluster_on_redis.start()
    workers = cluster.start_workers(generate_ids(12))
    cluster.set_fault_settings(handler_seconds=dict.fromkeys(workers, 1000))
    for name in workers * 3:
        cluster.publish_message(name, name)
    new_host = cluster.add_host()
    moved_workers = wait_until(
        lambda: cluster.count_streams().total() == 12 and set(cluster.count_streams(new_host)), "the workers to move"
    )
    assert wait_until(
        lambda: all(len(cluster.handled_log.list_values(name)) >= 3 for name in moved_workers),
        "the moved workers to handle their messages",
    )


@pytest.mark.parametrize("version", RELEASES)
def test_a_rolling_upgrade_in_the_changelogs_order_loses_no_message(cluster_on_redis, version):
    cluster, has_inbox = cluster_on_redis, version != "0.1.0"
    if not (release := cluster.unpack_release(version)):
        pytest.skip("needs the project's git history")
    policy = (policy_path := cluster.components_directory / "resiliency.yaml").read_text()
    cluster.remove_retry_policy()
    cluster.start(2, APP_COMMAND, **release)
    workers = cluster.start_workers([*generate_ids(10), "slow", "fragile"])
    assert ("waiting" in cluster.get_reply("w0")) == has_inbox
    if has_inbox:
        cluster.get_reply("configured", "Start", ["pubsub", "to-elsewhere"])
        cluster.publish_message("fragile", "raise")
        wait_until(lambda: cluster.get_reply("fragile")["failed"], "a failed message")
    cluster.start_service(
        **{"KEEPALIVE_ROSTER": "kit://WorkerActor"} if has_inbox else cluster.kit_roster
    ).wait_for_sweep()
    with Traffic(cluster, workers, 60) as traffic:
        for _ in range(60 * has_inbox):
            traffic.send_message("slow")
        time.sleep(1)
        assert bool(cluster.count_stored_messages("slow")) == has_inbox
        policy_path.write_text(policy)  # From Dapr 1.18, every sidecar reloads.
        time.sleep(3)
        cluster.replace_hosts(APP_COMMAND, delay_seconds=2)
    assert not traffic.wait_until_handled(90) and len(cluster.list_dead_letters()) == has_inbox
    if has_inbox:
        cluster.publish_message("elsewhere", "by its configuration")
        wait_until(
            lambda: cluster.handled_log.list_values("configured") == ["by its configuration"],
            "the configured worker to handle its message",
        )
        assert [message["preview"] for message in cluster.get_reply("fragile", "KeepaliveFailed")["messages"]] == [
            '"raise"'
        ]
        cluster.get_reply("configured", "Stop")
    cluster.wait_until_listening(workers)


def test_messages_that_a_released_host_left_on_the_returned_topic_are_delivered(cluster_on_redis):
    cluster = cluster_on_redis.start()
    event = {"id": "1", "specversion": "1.0", "topic": "to-a", "datacontenttype": "application/json", "data": 2**63 + 1}
    for body in (json.dumps(event | {"keepalivereturns": 3, "keepalivetopic": "to-a"}), "names no topic"):
        cluster.redis.client.xadd("keepalive-returned-WorkerActor", {"data": body})
    cluster.start_workers(["a"])
    wait_until(
        lambda: cluster.handled_log.list_values("a") == [2**63 + 1] and cluster.list_dead_letters(),
        "one handled message and one dead letter",
    )
    assert [message["data_base64"] for message in cluster.list_dead_letters()] == ["bmFtZXMgbm8gdG9waWM="]
