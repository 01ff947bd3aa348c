"""Measures the cost of the kit's metrics. Bursts with and without them alternate in one process."""

import os
import statistics
import time

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from dapr_keepalive import eventloop
from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.kit import Message, Topic, Worker
from dapr_keepalive.kit.actors.router_protocol import (
    DELIVER_METHOD,
    DeliveryRequest,
    RoutedMessage,
    encode_routed_message,
)
from dapr_keepalive.kit.testing import running
from tests.benchmarks.contenders import EVERY_WORKER, KIT, ROUTER, announce_case, run_contender
from tests.benchmarks.figures import print_figure
from tests.benchmarks.flow import measure_burst_rate
from tests.rig.cluster import generate_ids
from tests.rig.metrics_switch import set_metrics_enabled

PAIR_COUNT = 10
BATCH_SIZE = 256
TOPIC = Topic("pubsub", "events", fanout=True)


class IdleSubscriber(Worker):
    async def topics(self):
        return [TOPIC]

    async def on_message(self, message):
        pass


def run(work_directory):
    print(" a subscriber with an empty handler, in this process with no Dapr")
    eventloop.run(measure_cpu_cost())
    if announce_case("messages a second, 4 workers"):
        compare_throughput(KIT, work_directory, generate_ids(4), 10_000, fanout=False)
    if announce_case("deliveries a second, fan-out to 30"):
        compare_throughput(ROUTER, work_directory, generate_ids(30), 2000, fanout=True)


async def measure_cpu_cost():
    """Each figure is the best of many batches, so it resolves a far smaller difference than throughput does."""
    durations = {True: [], False: []}
    async with running(IdleSubscriber) as worker:
        [route] = msgspec.json.decode(worker.state("keepalive")["routes"])["routes"]
        for is_enabled in [True, False] * 300:
            set_metrics_enabled(is_enabled)
            body, started_at = create_delivery(route["token"]), time.thread_time()
            reply = await worker._sidecar.call_actor("IdleSubscriber", "test", DELIVER_METHOD, body)
            durations[is_enabled].append((time.thread_time() - started_at) / BATCH_SIZE)
            assert msgspec.json.decode(reply)["finished_count"] == BATCH_SIZE
    set_metrics_enabled(True)
    print_figure("CPU for a message, with metrics", 1e6 * min(durations[True]), "µs")
    print_figure("CPU for a message, without metrics", 1e6 * min(durations[False]), "µs")


def create_delivery(token):
    def encode_message(number):
        attributes = {"specversion": "1.0", "id": str(number), "source": "bench", "type": "bench"}
        message = Message(str(number), TOPIC, b"1", "application/json", "bench", "bench", attributes)
        return encode_routed_message(RoutedMessage(message, os.urandom(12), time.time()))

    return msgspec.msgpack.encode(DeliveryRequest(token, list(map(encode_message, range(BATCH_SIZE)))))


def compare_throughput(name, work_directory, workers, message_count, *, fanout):
    """The order within a pair alternates, so that a drift in the machine's speed favours neither."""
    addressees, copy_count = ([EVERY_WORKER], len(workers)) if fanout else (workers, 1)
    rates = {True: [], False: []}
    env = {"METRICS_SWITCH": "1", "METRICS_PATH": "/metrics"}
    with run_contender(name, work_directory, workers, fanout=fanout, **env) as contender:
        port = contender.cluster.hosts[0].port
        for round_index, is_enabled in enumerate([True, False, False, True] * (PAIR_COUNT // 2)):
            assert send_http_request(port, "POST", f"/metrics-switch/{is_enabled}")[0] == 200
            rate = measure_burst_rate(contender, addressees, round_index, message_count, copy_count=copy_count)
            rates[is_enabled].append(rate)
        assert read_handled_count(port) == len(workers) + PAIR_COUNT * message_count * copy_count
    print_figure(f"with metrics: median of {PAIR_COUNT} bursts", statistics.median(rates[True]), "/s")
    print_figure(f"without metrics: median of {PAIR_COUNT} bursts", statistics.median(rates[False]), "/s")
    ratios = [enabled / disabled for enabled, disabled in zip(rates[True], rates[False], strict=True)]
    print_figure("with / without: median of the pairs", statistics.median(ratios), at_least=0.95)


def read_handled_count(port):
    families = text_string_to_metric_families(send_http_request(port, "GET", "/metrics")[1].decode())
    return sum(
        sample.value for family in families for sample in family.samples if sample.labels.get("outcome") == "handled"
    )
