"""Measures the kit's cost with no faults: throughput, the delay of a worker with no backlog, and idle CPU."""

import json
import os
import statistics
import time
from contextlib import ExitStack

from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.contenders import CONTENDERS, FORWARDING, KIT, ROUTER, announce_case, run_contender
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import read_cpu_seconds
from tests.rig.cluster import generate_ids

BURST_SIZE = 10_000
SAVING_BURST_SIZE = 3000
ROUND_COUNT = 5
FORWARDING_SETTINGS = {
    **dict.fromkeys(("processingTimeout", "redeliverInterval", "queueDepth")),
    "concurrency": os.environ.get("FORWARDING_CONCURRENCY", "1000"),
}
"""Selects Dapr's default timeouts, and the fastest concurrency from 10 to 1,000. That range varies by under 10%."""


def run(work_directory):
    for worker_count in (1, 4, 100, 1000):
        if announce_case(f"messages a second, {worker_count} workers"):
            rates = compare_throughput(work_directory, generate_ids(worker_count))
            if {KIT, FORWARDING} <= rates.keys():
                print_figure(
                    "kit / forwarding", rates[KIT] / rates[FORWARDING], at_least=3 if worker_count <= 100 else 1
                )
    for worker_count in (4, 100):
        if announce_case(f"a handler that saves state, {worker_count} workers"):
            rates = compare_throughput(work_directory, generate_ids(worker_count, "counting-"), SAVING_BURST_SIZE)
            if {KIT, FORWARDING} <= rates.keys():
                print_figure("kit / forwarding", rates[KIT] / rates[FORWARDING])
    if announce_case("the cost of deduplication, 4 workers that save state"):
        measure_deduplication(work_directory, generate_ids(4, "counting-"))
    if announce_case("a worker with no backlog"):
        medians = {name: measure_delay_without_backlog(name, work_directory) for name in CONTENDERS}
        if {KIT, FORWARDING} <= medians.keys():
            print_figure("kit - forwarding", medians[KIT] - medians[FORWARDING], "ms", at_most=2)
    if announce_case("a host with 1,000 idle workers"):
        for name in CONTENDERS:
            measure_idle_cpu(name, work_directory)


def compare_throughput(work_directory, workers, message_count=BURST_SIZE):
    """Return each contender's median rate. Their bursts are interleaved, so that background load affects them all."""
    with ExitStack() as stack:
        contenders = [
            stack.enter_context(
                run_contender(
                    name, work_directory, workers, settings=FORWARDING_SETTINGS if name == FORWARDING else None
                )
            )
            for name in CONTENDERS
        ]
        rates_by_round = [
            [measure_burst_rate(contender, workers, round_index, message_count) for contender in contenders]
            for round_index in range(ROUND_COUNT)
        ]
        medians = dict(zip(CONTENDERS, map(statistics.median, zip(*rates_by_round, strict=True)), strict=True))
        for contender in contenders:
            print_figure(f"{contender.name}: median of {ROUND_COUNT} bursts", medians[contender.name], "/s")
            print_figure(
                f"{contender.name}: duplicates",
                len(contender.cluster.handled_log.read_entries()) - len(workers) - ROUND_COUNT * message_count,
            )
        return medians


def measure_deduplication(work_directory, workers):
    """An event with no id has no digest. Bursts with and without ids alternate, on one host."""
    with run_contender(KIT, work_directory, workers) as kit:
        rates = [
            measure_burst_rate(kit, workers, round_index, SAVING_BURST_SIZE, has_ids=round_index % 2 == 0)
            for round_index in range(2 * ROUND_COUNT)
        ]
    print_figure("with ids", rate_with_ids := statistics.median(rates[::2]), "/s")
    print_figure("without ids", rate_without_ids := statistics.median(rates[1::2]), "/s")
    print_figure("with / without", rate_with_ids / rate_without_ids, at_least=0.9)


def measure_burst_rate(contender, workers, round_index, message_count, has_ids=True, copy_count=1):
    """Return the deliveries per second. One Redis transaction adds the burst, so publishing uses no CPU."""
    cluster, serials = contender.cluster, range(round_index * message_count, (round_index + 1) * message_count)
    first_entry_index = len(cluster.handled_log.read_entries())
    with cluster.redis.client.pipeline() as pipeline:
        for serial in serials:
            topic = f"to-{contender.get_topic(worker := workers[serial % len(workers)])}"
            event = {"specversion": "1.0", "id": str(serial) if has_ids else "", "source": "bench", "type": "bench"}
            event |= {"subject": worker, "topic": topic, "pubsubname": "pubsub", "datacontenttype": "application/json"}
            pipeline.xadd(topic, {"data": json.dumps(event | {"data": [worker, serial]})})
        pipeline.execute()
    started_at = time.time()

    def get_first_handled_times():
        """Parsing the log during the burst would take CPU from it."""
        time.sleep(1)
        if cluster.handled_log.path.read_bytes().count(b"\n") < first_entry_index + message_count * copy_count:
            return None
        entries = cluster.handled_log.read_entries()[first_entry_index:]
        times = {(name, value[1]): handled_at for name, value, handled_at in reversed(entries) if value[1] in serials}
        return len(times) == message_count * copy_count and times

    def has_log_stopped_growing():
        entry_count = len(cluster.handled_log.read_entries())
        time.sleep(1)
        return len(cluster.handled_log.read_entries()) == entry_count

    seconds = max(wait_until(get_first_handled_times, "the burst to be handled", 90).values()) - started_at
    wait_until(has_log_stopped_growing, "the burst's duplicates to end", 90)
    return message_count * copy_count / seconds


def measure_delay_without_backlog(name, work_directory):
    with run_contender(name, work_directory, ["w0"]) as contender:
        redis = contender.cluster.redis.client
        redis.config_resetstat()
        with contender.create_traffic(["w0"], 50) as traffic:
            time.sleep(10)
        assert not traffic.wait_until_handled()
        print_figure(f"{name}: median delay", median := 1000 * statistics.median(traffic.list_delays()), "ms")
        write_count = redis.info("commandstats").get("cmdstat_eval", {}).get("calls", 0)
        print_figure(f"{name}: state writes", write_count, at_most=contender.get_target(0))
        return median


def measure_idle_cpu(name, work_directory, worker_count=1000, seconds=60):
    with run_contender(name, work_directory, generate_ids(worker_count)) as contender:
        host = contender.cluster.hosts[0]
        processes = {"app": host.app, "sidecar": host.sidecar.process, "Redis": contender.cluster.redis.process}
        time.sleep(15)
        cpu_before = {process_name: read_cpu_seconds(process) for process_name, process in processes.items()}
        time.sleep(seconds)
        for process_name, process in processes.items():
            print_figure(
                f"{name}: {process_name}",
                100 * (read_cpu_seconds(process) - cpu_before[process_name]) / seconds,
                "% of a core",
                at_most=2 if (name, process_name) == (ROUTER, "sidecar") else None,
            )
