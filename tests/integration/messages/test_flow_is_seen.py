"""The service's status includes the message flow that a real host reports for its workers."""

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids
from tests.rig.redis_server import RedisServer


def test_a_failed_message_is_reported_without_a_sweep_until_it_is_discarded(cluster_on_redis):
    cluster = cluster_on_redis.start(MAX_ATTEMPTS=1)
    cluster.start_workers(generate_ids(200))
    service = cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    cluster.set_fault_settings(fail_first={"w150": 1})
    cluster.publish_message("w150", "bad")
    wait_until(
        lambda: service.get_status()["verdict"]["headline"] == "1 failed message",
        "the verdict to report the failed message",
    )
    [worker] = service.send_request("GET", "/admin/workers?failed_messages=true")[1]["workers"]
    assert worker["id"] == "w150"
    cluster.get_reply("w150", "KeepaliveDiscard")
    wait_until(lambda: service.get_status()["verdict"]["level"] == "good", "a good verdict")
    assert service.get_status()["totals"]["sweeps"] == {"startup": 1}


@pytest.mark.wide
@pytest.mark.parametrize("broker", ["rabbitmq", "kafka"])
def test_every_worker_is_failing_while_the_broker_is_down_and_the_store_is_available(create_cluster, broker):
    cluster = create_cluster(real=True, store="redis", broker=broker).start()
    cluster.wait_until_listening(workers := cluster.start_workers(generate_ids(30)))
    service = cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    wait_until(lambda: service.get_status()["verdict"]["level"] == "good", "a good verdict")

    cluster.broker.stop()
    wait_until(lambda: service.count_workers("failing") == len(workers), "every worker to fail", 30)
    assert "the broker of 'pubsub' takes no messages" in service.read_logs("worker failing")[0]["detail"]

    if broker == "rabbitmq":
        wait_until(lambda: not cluster.count_streams(), "the kit to close the subscriptions that Dapr would renew")
    cluster.broker.start_again()
    wait_until(lambda: service.get_status()["verdict"]["level"] == "good", "a good verdict again", 90)
    for _ in range(3):  # A subscription that Dapr has restored incorrectly receives only some messages.
        cluster.wait_until_listening(workers)


@pytest.mark.parametrize("fault", ["the broker stops", "the store is full"])
def test_the_verdict_is_not_good_while_a_redis_fault_blocks_delivery(cluster_on_redis, fault):
    store = cluster_on_redis.enter_context(RedisServer(cluster_on_redis.work_directory))
    cluster_on_redis.edit_component("statestore", redisHost=f"127.0.0.1:{store.port}")
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.wait_until_listening(workers := cluster.start_workers(generate_ids(10, "counting-")))
    service = cluster.start_service(KEEPALIVE_ROSTER="kit://WorkerActor").wait_for_sweep().wait_for_good_verdict()
    if fault == "the broker stops":
        cluster.redis.process.kill()
    else:
        store.client.config_set("maxmemory", 1)
        cluster.publish_message(workers[-1], 1)
    wait_until(lambda: service.count_workers("failing"), "a failing worker", 30)
    assert service.get_verdict()["level"] != "good"

    cluster.redis.start() if fault == "the broker stops" else store.client.config_set("maxmemory", 0)
    service.wait_for_good_verdict(60)
    cluster.wait_until_listening(workers)
