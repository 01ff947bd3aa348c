"""Measures the deliveries a second of `dapr-keepalive router` to actors in another app, with and without batches."""

import json
import statistics
import sys
import time

from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.contenders import announce_case
from tests.benchmarks.figures import print_figure
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.router_app import RouterApp

ACTOR_IDS = generate_ids(30)
BURST_SIZE_BY_BATCH = {False: 100, True: 1000}
ROUND_COUNT = 3


def run(work_directory):
    if not announce_case(f"deliveries a second, fan-out to {len(ACTOR_IDS)}"):
        return
    rates = {batch: [] for batch in BURST_SIZE_BY_BATCH}
    with ClusterFixture(work_directory, real=True, store="redis") as cluster:
        router = RouterApp(cluster.start(command=[sys.executable, "-m", "tests.rig.subscriber_host"]), "Subscriber")
        for _ in range(ROUND_COUNT):
            for batch, message_count in BURST_SIZE_BY_BATCH.items():
                for actor_id in ACTOR_IDS:
                    router.subscribe_actor(actor_id, "all", batch=batch)
                rates[batch].append(measure_delivery_rate(cluster, router, message_count))
        deliveries = list_deliveries(cluster.handled_log.read_entries())
    for batch, batch_rates in rates.items():
        label = f"{'with' if batch else 'without'} batch: median of {ROUND_COUNT} bursts"
        print_figure(label, statistics.median(batch_rates), "/s")
    print_figure("duplicates", len(deliveries) - len(set(deliveries)))


def list_deliveries(entries):
    return [(name, event["id"]) for name, body, _ in entries for event in (body if isinstance(body, list) else [body])]


def measure_delivery_rate(cluster, router, message_count):
    """One Redis transaction adds the burst, and the log is parsed after it, so that neither uses CPU meanwhile."""
    first_index, delivery_count = len(cluster.handled_log.read_entries()), message_count * len(ACTOR_IDS)
    log_path, marker = cluster.handled_log.path, f"burst-{first_index}"
    first_byte = log_path.stat().st_size
    with cluster.redis.client.pipeline() as pipeline:
        for serial in range(message_count):
            event = {"specversion": "1.0", "id": f"{marker}-{serial}", "source": "bench", "type": "bench"}
            pipeline.xadd("to-all", {"data": json.dumps(event | {"data": serial})})
        pipeline.execute()
    started_at = time.time()

    def has_delivered_burst():
        time.sleep(1)
        return log_path.read_bytes().count(marker.encode(), first_byte) >= delivery_count

    wait_until(has_delivered_burst, "the burst to be delivered", 120)
    wait_until(lambda: not any(router.get_subscription(each)["waiting"] for each in ACTOR_IDS), "the backlogs to end")
    entries = cluster.handled_log.read_entries()[first_index:]
    assert len(set(list_deliveries(entries))) == delivery_count
    return delivery_count / (entries[-1][2] - started_at)
