"""Measures the router beside forwarding: throughput, delay, idle CPU, and its cost as subscribers are added."""

import json
import os
import statistics
import time
from contextlib import ExitStack

from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.kit import Message, Topic
from dapr_keepalive.kit.actors.router_protocol import get_router_id
from dapr_keepalive.kit.router.matcher import Matcher
from tests.benchmarks.contenders import EVERY_WORKER, FORWARDING, ROUTER, SHARED_TOPIC, announce_case, run_contender
from tests.benchmarks.delay import deploy_hosts, print_delays
from tests.benchmarks.figures import print_figure
from tests.benchmarks.flow import (
    FORWARDING_SETTINGS,
    measure_burst_rate,
    measure_delay_without_backlog,
    measure_idle_cpu,
)
from tests.benchmarks.gauges import read_peak_megabytes
from tests.rig.cluster import generate_ids

ROUND_COUNT = int(os.environ.get("ROUNDS", "3"))
FANOUT_SETTINGS = FORWARDING_SETTINGS | {"concurrency": os.environ.get("FORWARDING_CONCURRENCY", "30")}
"""Each message becomes 30 calls, so this keeps about as many calls in flight as suits forwarding by key."""

SLOW_WORKER = "slow"
DEPLOYS = [("redis", 60), ("redis", 1000), ("rabbitmq", 1000), ("kafka", 1000)]


def run(work_directory):
    if announce_case("deliveries a second, fan-out to 30"):
        ratio = compare_throughput(work_directory, generate_ids(30), {ROUTER: 5000, FORWARDING: 300}, fanout=True)
        print_figure("router / forwarding", ratio, at_least=10)
    if announce_case("messages a second out of a backlog, 2,000 subscribers by key"):
        ratio = compare_throughput(work_directory, generate_ids(2000), dict.fromkeys((ROUTER, FORWARDING), 20_000))
        print_figure("router / forwarding", ratio, at_least=2)
    if announce_case("a lone message"):
        medians = [measure_delay_without_backlog(name, work_directory) for name in (ROUTER, FORWARDING)]
        print_figure("router - forwarding", medians[0] - medians[1], "ms", at_most=5)
    for broker, count in DEPLOYS:
        if announce_case(f"a deploy, {broker}, {count:,} subscribers and a slow one", broker):
            for name in (ROUTER, FORWARDING) if broker == "redis" else (ROUTER,):
                measure_deploy(name, work_directory, generate_ids(count), broker)
    if announce_case("10,000 quiet subscribers"):
        measure_idle_cpu(ROUTER, work_directory, 10_000)
    if announce_case("subscribing and matching, at 1,000 and at 100,000 subscribers"):
        compare_subscribing(work_directory)
        small, large = (measure_matching(count) for count in (1000, 100_000))
        print_figure("matching: 100,000 / 1,000", large / small, at_most=2)
    if announce_case("a restart with a nearly full log"):
        measure_restart(work_directory)


def measure_restart(work_directory, message_count=80_000):
    """A hung subscriber holds messages of 1 KB. The time runs from the restarted host's readiness."""
    with run_contender(ROUTER, work_directory, ["hung", "w0"]) as contender:
        cluster, host = contender.cluster, contender.cluster.hosts[0]
        with cluster.redis.client.pipeline() as pipeline:
            for serial in range(message_count):
                event = {"specversion": "1.0", "id": str(serial), "subject": "hung", "data": "x" * 1000}
                pipeline.xadd(f"to-{SHARED_TOPIC}", {"data": json.dumps(event)})
            pipeline.execute()

        def is_stream_drained():
            [group] = cluster.redis.client.xinfo_groups(f"to-{SHARED_TOPIC}")
            return time.sleep(0.2) or not (group["lag"] or group["pending"])

        started_at = time.monotonic()
        wait_until(is_stream_drained, "the router to store the messages", 180)
        print_figure("messages stored", message_count / (time.monotonic() - started_at), "/s")
        print_figure("the app's peak memory", read_peak_megabytes(host.app), "MB")
        cluster.kill_host(host)
        contender.publish_message("w0", 1)
        cluster.restart_host(host)
        started_at = time.monotonic()
        wait_until(lambda: ["w0", 1] in cluster.handled_log.list_values("w0"), "the healthy subscriber's message", 120)
        print_figure("until a healthy subscriber's next message", time.monotonic() - started_at, "s")


def compare_throughput(work_directory, workers, burst_sizes, *, fanout=False):
    """Return the ratio of the median rates. The bursts are interleaved, so that background load affects both."""
    settings = {ROUTER: None, FORWARDING: FANOUT_SETTINGS if fanout else FORWARDING_SETTINGS}
    addressees, copy_count = ([EVERY_WORKER], len(workers)) if fanout else (workers, 1)
    rates = {name: [] for name in burst_sizes}
    with ExitStack() as stack:
        contenders = [
            stack.enter_context(run_contender(name, work_directory, workers, settings=settings[name], fanout=fanout))
            for name in burst_sizes
        ]
        for round_index in range(ROUND_COUNT):
            for contender in contenders:
                size = burst_sizes[contender.name]
                rates[contender.name].append(
                    measure_burst_rate(contender, addressees, round_index, size, copy_count=copy_count)
                )
        for contender in contenders:
            name, entry_count = contender.name, len(contender.cluster.handled_log.read_entries())
            print_figure(f"{name}: median of {ROUND_COUNT} bursts", statistics.median(rates[name]), "/s")
            print_figure(
                f"{name}: duplicates", entry_count - len(workers) - ROUND_COUNT * burst_sizes[name] * copy_count
            )
    return statistics.median(rates[ROUTER]) / statistics.median(rates[FORWARDING])


def measure_deploy(name, work_directory, workers, broker):
    """The slow subscriber gets twice as many messages as it can handle. Its own delay is not counted."""
    with run_contender(name, work_directory, [SLOW_WORKER, *workers], hosts=3, broker=broker) as contender:
        with contender.create_traffic([SLOW_WORKER], 10), contender.create_traffic(workers, 60) as traffic:
            time.sleep(2)
            deploy_hosts(contender)
        print_delays(contender, traffic, 5)


def compare_subscribing(work_directory):
    """Two routers take turns. Their other subscribers are added through the routers' own method, and have no actors."""
    with run_contender(ROUTER, work_directory, ["w0"]) as contender:
        cluster, seconds_by_count = contender.cluster, {1000: [], 100_000: []}
        for count in seconds_by_count:
            fill_table(cluster, Topic("pubsub", f"to-{SHARED_TOPIC}{count}"), count)
        for index in range(200):
            for count, seconds in seconds_by_count.items():
                config, started_at = {f"to-{SHARED_TOPIC}{count}": {"match": {"subject": str(index)}}}, time.monotonic()
                assert cluster.get_reply(f"new-{count}-{index}", "Start", config)["listening"]
                seconds.append(time.monotonic() - started_at)
    small, large = (1000 * statistics.median(seconds) for seconds in seconds_by_count.values())
    print_figure("a Start at 1,000 subscribers", small, "ms")
    print_figure("a Start at 100,000 subscribers", large, "ms")
    print_figure("subscribing: 100,000 / 1,000", large / small, at_most=2)


def fill_table(cluster, topic, count):
    def create_request(actor_id):
        spec = {"worker_id": {"actor_type": "WorkerActor", "id": actor_id}, "filters": [{"subject": [actor_id]}]}
        spec |= {"revision": 0, "metadata": {}, "max_messages": 10_000, "max_bytes": 64 << 20}
        return {"action": "subscribe", "token": os.urandom(6).hex(), "spec": spec}

    ids = generate_ids(count, "absent")
    for start in range(0, count, 1000):
        sync = {"host": "benchmark", "topic": topic, "requests": list(map(create_request, ids[start : start + 1000]))}
        status, body = cluster.call_actor(get_router_id(topic), "KeepaliveSync", sync, "KeepaliveRouter-myapp")
        assert status == 200, body
    reply = cluster.call_actor(get_router_id(topic), "Touch", actor_type="KeepaliveRouter-myapp")[1]
    assert json.loads(reply)["subscribers"] == count


def measure_matching(subscriber_count):
    """Return the best time of the router's matcher for one message, in this process."""
    matcher, topic = Matcher(), Topic("pubsub", SHARED_TOPIC)
    for actor_id in (ids := generate_ids(subscriber_count)):
        matcher.add_subscriber(actor_id, [{"subject": (actor_id,)}])
    subjects = (ids[index * 7919 % subscriber_count] for index in range(20_000))
    messages = [Message("", topic, b"", "", "", "", {"subject": subject}) for subject in subjects]
    durations = []
    for _ in range(5):
        started_at = time.perf_counter()
        assert all(map(matcher.find_subscribers, messages))
        durations.append((time.perf_counter() - started_at) / len(messages))
    print_figure(f"matching one message at {subscriber_count:,} subscribers", 1e6 * min(durations), "µs")
    return min(durations)
