"""Tests the behaviour of placement, multiple sidecars and brokers, which the stand-in does not implement."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from dapr_keepalive.core.model import Reason, State, WorkerId
from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.contact import ContactWatch
from dapr_keepalive.sidecar.streams import StreamClient
from dapr_keepalive.sidecar.touch import SidecarToucher
from tests.rig.cluster import generate_ids, pause_process


@asynccontextmanager
async def connect_to_sidecar(node):
    async with Sidecar(Endpoint(f"http://127.0.0.1:{node.http_port}", f"127.0.0.1:{node.grpc_port}")) as sidecar:
        yield sidecar


def get_placement_table(cluster):
    return json.loads(send_http_request(cluster.local_cluster.placement_health_port, "GET", "/placement/state")[1])[
        "tables"
    ]["default"]


def test_a_join_changes_the_placement_table_and_deactivates_actors_without_reactivating_them(create_cluster):
    cluster = create_cluster(real=True).start()
    for name in generate_ids(30):
        cluster.call_actor(name, "Touch", actor_type="PlainActor")
    table_before = get_placement_table(cluster)
    assert [{"PlainActor", "WorkerActor"} <= set(host["entities"]) for host in table_before["hosts"]] == [True]
    second_host = cluster.add_host()
    wait_until(lambda: len(get_placement_table(cluster)["hosts"]) == 2, "the second host to appear in the table")
    assert get_placement_table(cluster)["version"] > table_before["version"]
    wait_until(lambda: cluster.get_activity()["deactivations"], "actors to be deactivated")
    assert not cluster.get_activity(second_host)["activations"]


def test_placement_removes_an_unresponsive_host(create_cluster):
    cluster = create_cluster(real=True).start()
    pause_process(cluster.hosts[0].sidecar.process)
    assert wait_until(lambda: not get_placement_table(cluster).get("hosts"), "the paused host to be removed", 20)


async def test_dapr_turns_a_short_outage_into_a_slow_success(create_cluster):
    cluster = create_cluster(real=True).start()
    cluster.hosts[0].sidecar.process.kill()
    async with connect_to_sidecar(cluster.client) as sidecar:
        touch = asyncio.create_task(SidecarToucher(sidecar, "Touch").touch_worker(WorkerId("PlainActor", "a")))
        assert not (await asyncio.wait([touch], timeout=0.5))[0]
        cluster.hosts[0].sidecar.process.start()
        assert (await touch).state is State.REACHED


async def test_without_placement_there_is_no_contact_and_a_touch_fails_with_the_sidecar_reason(create_cluster):
    cluster = create_cluster(real=True)
    client = cluster.local_cluster.add_client("--placement-host-address=")
    wait_until(lambda: client.send_request("GET", "healthz/outbound")[0] == 204, "the sidecar to be healthy")
    async with connect_to_sidecar(client) as sidecar:
        assert not (await ContactWatch(sidecar).check_contact()).ok
        assert (
            await SidecarToucher(sidecar, "Touch").touch_worker(WorkerId("PlainActor", "a"))
        ).reason is Reason.SIDECAR


def test_a_redis_outage_is_a_200_with_an_error_on_every_key(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.save_state({"a": 1})
    assert cluster.redis.client.hgetall("myapp||a") == {b"data": b"1", b"version": b"1"}
    cluster.redis.process.kill()
    status, body = cluster.client.send_request("POST", "state/app-records/bulk", {"keys": ["a", "b"]})
    assert status == 200 and [bool(item.get("error")) for item in json.loads(body)] == [True, True]
    assert cluster.client.send_request("GET", "state/app-records/a")[0] == 500


@pytest.mark.parametrize("has_policy", [True, False])
async def test_on_redis_only_the_retry_policy_preserves_messages_whose_streams_close_together(
    cluster_on_redis, has_policy
):
    if not has_policy:
        cluster_on_redis.remove_retry_policy()
    cluster, workers = cluster_on_redis.start(hosts=0), generate_ids(3)
    async with connect_to_sidecar(cluster.client) as sidecar, StreamClient(sidecar.endpoint) as streams:
        for worker in workers:
            stream = await streams.open_stream("pubsub", f"to-{worker}")
            cluster.publish_message(worker, 1)
            await anext(aiter(stream))
            cluster_on_redis.callback(stream.cancel)
        streams.cancel_streams()
        await asyncio.to_thread(
            wait_until,
            lambda: b'"subscriptions"' not in cluster.client.send_request("GET", "metadata")[1],
            "the streams to end",
        )
    pending_count = sum(cluster.redis.client.xpending(f"to-{worker}", "keepalive")["pending"] for worker in workers)
    assert (pending_count == len(workers)) == has_policy


@pytest.mark.wide
@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_on_rabbitmq_a_message_sent_to_a_closing_stream_is_unacknowledged_until_its_sidecar_exits(
    create_cluster, queue_type
):
    cluster = create_cluster(real=True, store="redis", broker="rabbitmq").start(hosts=0)
    async with connect_to_sidecar(cluster.client) as sidecar, StreamClient(sidecar.endpoint) as streams:
        for _ in range(10):
            stream = await streams.open_stream("pubsub", "to-x", metadata={"queueType": queue_type})
            cluster.publish_message("x", "in flight")
            await anext(aiter(stream))
            stream.cancel()
            for _ in range(20):
                cluster.publish_message("x", "during the close")
            await asyncio.sleep(1)
            if unacknowledged_count := cluster.broker.count_unacknowledged():
                break
    await asyncio.sleep(3)
    assert cluster.broker.count_unacknowledged() == unacknowledged_count > 0
    cluster.client.process.kill()
    assert wait_until(lambda: not cluster.broker.count_unacknowledged(), "the broker to requeue the messages")


async def test_on_redis_streams_compete_and_a_rejected_message_is_acknowledged(cluster_on_redis):
    cluster_on_redis.remove_retry_policy()
    cluster, received_values = cluster_on_redis.start(hosts=0), []

    async def reject_all_events(stream):
        async for event in stream:
            received_values.append(json.loads(event.data))
            stream.request_retry(event.id)

    async with connect_to_sidecar(cluster.client) as sidecar, StreamClient(sidecar.endpoint) as streams:
        readers = [
            asyncio.create_task(reject_all_events(await streams.open_stream("pubsub", "to-x"))) for _ in range(2)
        ]
        await asyncio.sleep(0.3)
        for number in range(10):
            cluster.publish_message("x", number)
        count_pending = lambda: cluster.redis.client.xpending("to-x", "keepalive")["pending"]  # noqa: E731
        await asyncio.to_thread(
            wait_until, lambda: len(received_values) >= 10 and not count_pending(), "the acknowledgements"
        )
        assert sorted(received_values) == list(range(10))
        for reader in readers:
            reader.cancel()


async def test_on_redis_the_read_of_a_closed_stream_blocks_until_the_read_timeout(cluster_on_redis):
    cluster_on_redis.edit_component(readTimeout="4s")
    cluster = cluster_on_redis.start(hosts=0)

    def count_blocked_clients():
        return cluster.redis.client.info("clients")["blocked_clients"]

    async with connect_to_sidecar(cluster.client) as sidecar, StreamClient(sidecar.endpoint) as streams:
        open_streams = [await streams.open_stream("pubsub", topic) for topic in ("to-quiet", "to-x")]
        await asyncio.to_thread(wait_until, lambda: count_blocked_clients() == 2, "two blocking reads")
        for stream in open_streams:
            stream.cancel()
        await asyncio.sleep(0.5)
    cluster.publish_message("x", "taken by no one")
    assert (
        wait_until(
            lambda: cluster.redis.client.xpending("to-x", "keepalive")["pending"],
            "the closed stream's read to consume the message",
        )
        == 1
    )
    assert wait_until(lambda: not count_blocked_clients(), "the read timeout", 10)
