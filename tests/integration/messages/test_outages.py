"""The store, the broker, the sidecar or the app fails. No message is lost, and none is marked as failed."""

import asyncio
import json
import time
from itertools import pairwise

import grpc
import pytest
from dapr.proto import api_service_v1, api_v1

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids, pause_process
from tests.rig.redis_server import RedisServer
from tests.rig.traffic import Traffic

SAVING_WORKERS = generate_ids(5, "saving-")


def read_saved_values(store, worker):
    return json.loads(store.client.hget(f"myapp||WorkerActor||{worker}||seen", "data") or "[]")


def test_messages_that_arrive_while_redis_is_full_are_handled_when_memory_is_available(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(SAVING_WORKERS)
    pause_process(app := cluster.hosts[0].app)
    for number in range(10):
        cluster.publish_message(SAVING_WORKERS[number % 5], number)
    cluster.redis.client.config_set("maxmemory", 1)
    pause_process(app, False)
    time.sleep(12)
    assert sum(cluster.redis.client.xpending(f"to-{name}", "myapp")["pending"] for name in SAVING_WORKERS) == 10
    cluster.redis.client.config_set("maxmemory", 0)
    wait_until(
        lambda: sum(len(read_saved_values(cluster.redis, name)) for name in SAVING_WORKERS) >= 10,
        "all 10 messages to be saved",
    )
    assert sorted(number for name in SAVING_WORKERS for number in read_saved_values(cluster.redis, name)) == list(
        range(10)
    )


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_messages_wait_and_consume_no_attempt_while_the_store_is_unavailable(cluster_on_redis, fault):
    store = cluster_on_redis.enter_context(RedisServer(cluster_on_redis.work_directory, durable=True))
    cluster_on_redis.edit_component("statestore", redisHost=f"127.0.0.1:{store.port}")
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(SAVING_WORKERS)
    store.process.kill() if fault == "killed" else pause_process(store.process)
    for number in range(10):
        cluster.publish_message(SAVING_WORKERS[number % 5], number)
    time.sleep(12)
    store.start() if fault == "killed" else pause_process(store.process, False)
    wait_until(
        lambda: {n for name in SAVING_WORKERS for n in read_saved_values(store, name)} == set(range(10)),
        "all 10 messages to be saved",
    )
    assert not any(cluster.get_reply(name)["failed"] for name in SAVING_WORKERS)
    assert not cluster.redis.client.exists("keepalive-dead-WorkerActor")


def test_a_stored_message_changes_its_workers_state_once_however_often_the_app_is_killed(cluster_on_redis):
    cluster, worker = cluster_on_redis.start(1, APP_COMMAND), "slowsaving"
    cluster.start_workers([worker])
    for number in range(300):
        cluster.publish_message(worker, number)
    wait_until(lambda: not cluster.redis.client.xpending(f"to-{worker}", "myapp")["pending"], "the acknowledgements")
    for _ in range(4):
        assert len(read_saved_values(cluster.redis, worker)) < 300
        cluster.hosts[0].app.restart()
        cluster.hosts[0].wait_until_ready()
        cluster.get_reply(worker)
        time.sleep(0.3)
    wait_until(lambda: not cluster.get_reply(worker)["waiting"], "the backlog to drain")
    assert sorted(read_saved_values(cluster.redis, worker)) == list(range(300))


def test_large_messages_that_are_in_flight_as_the_app_restarts_are_handled_and_not_copied(cluster_on_redis):
    cluster, text = cluster_on_redis.start(), "消息" * 400_000
    cluster.start_workers(["a"])
    pause_process(cluster.hosts[0].app)
    for number in range(4):
        body = json.dumps([number, text], ensure_ascii=False).encode()
        send_http_request(
            cluster.client.http_port, "POST", "/v1.0/publish/pubsub/to-a", body, content_type="application/json"
        )
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    cluster.get_reply("a")
    wait_until(
        lambda: {tuple(value) for value in cluster.handled_log.list_values("a")} == {(n, text) for n in range(4)},
        "all 4 messages to be handled",
    )
    assert cluster.redis.client.xlen("to-a") == 4


@pytest.mark.wide
def test_workers_listen_after_each_of_many_quick_restarts(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    workers = cluster.start_workers(generate_ids(300))
    for _ in range(18):
        cluster.hosts[0].app.restart()
        cluster.hosts[0].wait_until_ready()
        cluster.start_workers(workers)
    cluster.wait_until_listening(workers)


@pytest.mark.parametrize("seed", range(4))
def test_an_app_exits_on_sigterm_with_its_sidecar_in_any_worker_state(cluster_on_redis, seed):
    cluster = cluster_on_redis.start(2, APP_COMMAND)
    workers = cluster.start_workers(
        [*generate_ids(4, "hung-"), *generate_ids(10, "slow-"), *generate_ids(20, "saving-"), *generate_ids(20)]
    )
    with Traffic(cluster, workers, 300):
        time.sleep(1 + seed / 7)
        for process in (cluster.hosts[0].app, cluster.hosts[0].sidecar.process):
            process.child.terminate()
        assert cluster.hosts[0].app.child.wait(20) is not None
    assert "Traceback" not in cluster.hosts[0].app.log_path.read_text()


async def test_a_stream_that_drops_repeatedly_is_reopened_with_exponential_backoff(create_cluster):
    open_times = []

    class StreamDroppingServicer(api_service_v1.DaprServicer):
        async def SubscribeTopicEventsAlpha1(self, requests, _):  # noqa: N802
            await anext(requests)
            open_times.append(time.monotonic())
            yield api_v1.SubscribeTopicEventsResponseAlpha1(initial_response={})
            await asyncio.sleep(0.02)

    api_service_v1.add_DaprServicer_to_server(StreamDroppingServicer(), server := grpc.aio.server())
    port = server.add_insecure_port(f"127.0.0.1:{allocate_port()}")
    await server.start()
    try:
        cluster = await asyncio.to_thread(create_cluster(real=False).start, DAPR_GRPC_PORT=port)
        await asyncio.to_thread(cluster.get_reply, "a", "Start")
        await asyncio.to_thread(wait_until, lambda: len(open_times) >= 7, "7 streams to open")
    finally:
        await server.stop(0)
    retry_delays = [later - earlier for earlier, later in pairwise(open_times)]
    assert all(seconds >= 0.1 * 2**number for number, seconds in enumerate(retry_delays[:6]))
