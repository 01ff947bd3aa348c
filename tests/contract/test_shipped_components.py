"""Each setting in a shipped pub/sub component takes effect, as observed on the real broker."""

import asyncio
import re
import socket
import struct
import threading
from contextlib import suppress

import pytest
import yaml

from dapr_keepalive.demo.processes import allocate_port, wait_until
from dapr_keepalive.sidecar.streams import RAW_METADATA
from tests.rig.brokers import Kafka
from tests.rig.cluster import create_stream_client, read_shipped_settings

CHECKED_SETTINGS = {
    "redis": {
        "redisHost",
        "poolSize",
        "readTimeout",
        "processingTimeout",
        "redeliverInterval",
        "concurrency",
        "queueDepth",
    },
    "rabbitmq": {"connectionString", "deletedWhenUnused", "requeueInFailure", "prefetchCount", "deliveryMode"},
    "kafka": {"brokers", "authType", "initialOffset", "heartbeatInterval", "sessionTimeout"},
}


@pytest.mark.parametrize("broker", CHECKED_SETTINGS)
def test_no_setting_is_shipped_without_a_check(broker):
    assert read_shipped_settings(broker).keys() == CHECKED_SETTINGS[broker]


def start_with_plain_component(cluster, **plain_settings):
    """Start `cluster` with a second component, `plain`, that sets only the broker address and `plain_settings`."""
    component = yaml.safe_load((cluster.components_directory / "pubsub.yaml").read_text())
    component["metadata"]["name"] = "plain"
    address = [each for each in component["spec"]["metadata"] if "127.0.0.1" in each["value"]]
    component["spec"]["metadata"] = address + [{"name": name, "value": value} for name, value in plain_settings.items()]
    (cluster.components_directory / "plain.yaml").write_text(yaml.safe_dump(component))
    return cluster.start(hosts=0)


def publish_messages(cluster, pubsub, topic, count=1):
    for _ in range(count):
        assert cluster.client.send_request("POST", f"publish/{pubsub}/{topic}", 1)[0] == 204


async def open_subscription(streams, pubsub, topic):
    """Return the stream, and a list that collects its events without acknowledging them."""
    stream, events = await streams.open_stream(pubsub, topic, metadata=RAW_METADATA), []

    async def collect_events():
        async for event in stream:
            events.append(event)

    stream.read_task = asyncio.create_task(collect_events())
    return stream, events


async def wait_until_async(condition, description):
    return await asyncio.to_thread(wait_until, condition, description)


async def count_in_flight(cluster, streams, pubsub, expected_count):
    _, events = await open_subscription(streams, pubsub, f"many-{pubsub}")
    await asyncio.sleep(0.3)
    await asyncio.to_thread(publish_messages, cluster, pubsub, f"many-{pubsub}", max(expected_count + 100, 300))
    await wait_until_async(lambda: len(events) >= expected_count, "the messages")
    await asyncio.sleep(0.3)
    return len(events)


async def test_the_redis_read_redelivery_and_pool_settings_take_effect(cluster_on_redis):
    cluster, commands = start_with_plain_component(cluster_on_redis), []
    redis = cluster.redis.client
    async with create_stream_client(cluster.client) as streams:
        with redis.monitor() as monitor:
            await open_subscription(streams, "pubsub", "one")
            await asyncio.sleep(0.3)
            publish_messages(cluster, "pubsub", "one")
            # From Dapr 1.19, an XCLAIM with JUSTID only renews a message that the sidecar still holds.
            while not commands or not re.fullmatch("xclaim(?!.* justid).*", commands[-1]["command"]):
                commands.append(monitor.next_command())
        assert any(" count 50 block 30000 " in each["command"] for each in commands)
        assert commands[-1]["command"].split()[4] == "2000"
        poll_times = [each["time"] for each in commands if each["command"].startswith("xpending")]
        assert (poll_times[-1] - poll_times[0]) / (len(poll_times) - 1) == pytest.approx(1, rel=0.3)

        for number in range(1000):
            await streams.open_stream("pubsub", f"quiet-{number}")
        await wait_until_async(
            lambda: redis.info("clients")["blocked_clients"] >= 1000, "one Redis connection per stream"
        )


async def test_the_redis_concurrency_setting_takes_effect(cluster_on_redis):
    # From Dapr 1.18.5, a delivery that times out frees its slot.
    cluster_on_redis.edit_component(processingTimeout="60s")
    async with create_stream_client((cluster := start_with_plain_component(cluster_on_redis)).client) as streams:
        assert await count_in_flight(cluster, streams, "pubsub", 2000) == 2000
        assert await count_in_flight(cluster, streams, "plain", 10) == 10


@pytest.mark.wide
async def test_the_rabbitmq_prefetch_requeue_and_durability_settings_take_effect(create_cluster):
    cluster = start_with_plain_component(create_cluster(real=True, store="redis", broker="rabbitmq"))
    async with create_stream_client(cluster.client) as streams:
        assert await count_in_flight(cluster, streams, "pubsub", 200) == 200
        assert await count_in_flight(cluster, streams, "plain", 1000) == 1100

        rejected_events = {}
        for pubsub in ("plain", "pubsub"):
            stream, rejected_events[pubsub] = await open_subscription(streams, pubsub, f"refused-{pubsub}")
            await asyncio.sleep(0.3)
            publish_messages(cluster, pubsub, f"refused-{pubsub}")
            stream.request_retry((await wait_until_async(lambda p=pubsub: rejected_events[p], "the message"))[0].id)
        await wait_until_async(lambda: len(rejected_events["pubsub"]) == 2, "the rejected message to be redelivered")
        assert len(rejected_events["plain"]) == 1

        for pubsub in ("plain", "pubsub"):
            await (await open_subscription(streams, pubsub, f"kept-{pubsub}"))[0].close()
            await asyncio.sleep(0.3)
            publish_messages(cluster, pubsub, f"kept-{pubsub}")
    cluster.client.process.kill()
    cluster.broker.restart()
    cluster.client.process.start()
    cluster.client.wait_for_placement()
    async with create_stream_client(cluster.client) as streams:
        (_, plain_events), (_, shipped_events) = [
            await open_subscription(streams, pubsub, f"kept-{pubsub}") for pubsub in ("plain", "pubsub")
        ]
        assert (
            await wait_until_async(lambda: shipped_events, "the message that was published before the restart")
            and not plain_events
        )


def run_recording_proxy(server, port, requests):
    """Forward each connection on `server` to Kafka at `port`, and append each request's body to `requests`."""

    def forward_frames(source, sink, on_frame):
        with suppress(OSError, struct.error), source.makefile("rb") as reader:
            while True:
                body = reader.read(struct.unpack(">i", size := reader.read(4))[0])
                on_frame(body)
                sink.sendall(size + body)
        source.close()

    with suppress(OSError):
        while True:
            client, broker = server.accept()[0], socket.create_connection(("127.0.0.1", port))
            for arguments in ((client, broker, requests.append), (broker, client, len)):
                threading.Thread(target=forward_frames, args=arguments, daemon=True).start()


@pytest.mark.wide
async def test_the_kafka_offset_heartbeat_and_session_settings_take_effect(create_cluster, monkeypatch):
    join_group_key, heartbeat_key, requests = 11, 12, []

    def find_requests(api_key, group):
        return [body for body in requests if body[:2] == struct.pack(">h", api_key) and group in body]

    with socket.create_server(("127.0.0.1", port := allocate_port())) as server:
        monkeypatch.setattr(Kafka, "advertised_port", port)
        cluster = create_cluster(real=True, store="redis", broker="kafka")
        threading.Thread(target=run_recording_proxy, args=(server, cluster.broker.port, requests), daemon=True).start()
        async with create_stream_client(
            start_with_plain_component(cluster, authType="none", consumerGroup="defaults").client
        ) as streams:
            publish_messages(cluster, "pubsub", "early")
            (_, plain_events), (_, shipped_events) = [
                await open_subscription(streams, pubsub, "early") for pubsub in ("plain", "pubsub")
            ]
            await wait_until_async(lambda: len(find_requests(heartbeat_key, b"defaults")) >= 4, "heartbeats")
            assert len(shipped_events) == 1 and not plain_events
    assert len(find_requests(heartbeat_key, b"keepalive")) >= 2 * len(find_requests(heartbeat_key, b"defaults"))
    assert b"keepalive" + struct.pack(">i", 6000) in find_requests(join_group_key, b"keepalive")[0]
