"""On Kafka, closing a stream also ends every other stream that the sidecar has on the same topic."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, create_stream_client

pytestmark = pytest.mark.wide


@pytest.fixture
def cluster(create_cluster):
    cluster = create_cluster(real=True, store="redis", broker="kafka").start(1, APP_COMMAND)
    cluster.wait_until_listening(cluster.start_workers(["a"]))
    return cluster


@asynccontextmanager
async def stall_broker(cluster):
    """Block streams from opening or closing, as when one opens while the consumer group waits for a dead member."""
    broker = cluster.broker.processes[0].child
    async with create_stream_client(cluster.hosts[0].sidecar) as streams:
        broker.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1)
        open_task = asyncio.create_task(streams.open_stream("pubsub", "other", timeout=None))
        await asyncio.to_thread(
            wait_until, lambda: "other" in cluster.list_subscriptions(), "the stream to begin to open"
        )
        yield
        assert not open_task.done()
        broker.send_signal(signal.SIGCONT)
        await open_task


def restart_app(cluster):
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    return cluster.get_reply("a")


def restart_worker(cluster):
    cluster.get_reply("a", "Stop")
    cluster.get_reply("a", "Start")
    return cluster.get_reply("a", "Start")


@pytest.mark.parametrize("reopen_stream", [restart_app, restart_worker])
async def test_a_worker_receives_messages_after_its_previous_stream_was_slow_to_close(cluster, reopen_stream):
    async with stall_broker(cluster):
        assert not reopen_stream(cluster)["listening"]
        assert cluster.count_streams() == {"a": 1}
    wait_until(lambda: cluster.get_reply("a")["listening"], "the worker to resubscribe")
    cluster.wait_until_listening(["a"])


async def test_a_worker_does_not_subscribe_to_a_topic_that_has_another_stream_and_reports_the_conflict(cluster):
    async with create_stream_client(cluster.hosts[0].sidecar) as streams:
        await streams.open_stream("pubsub", "to-b")
        assert not cluster.get_reply("b", "Start")["listening"]
        wait_until(
            lambda: "another subscription to 'to-b'" in cluster.get_reply("b")["problem"],
            "the worker to report the conflict",
        )
        assert cluster.count_streams() == {"a": 1, "b": 1}
    wait_until(lambda: cluster.get_reply("b")["listening"], "the worker to subscribe")
    cluster.wait_until_listening(["a", "b"])
