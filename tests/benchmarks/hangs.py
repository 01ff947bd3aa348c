"""Measures how much hung and slow actors delay the healthy ones in a sweep (the null sidecar, and real Dapr)."""

import json
import time

from dapr_keepalive.core.model import Limits
from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import measure_poke
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.null_sidecar import start_null_sidecar

HUNG_IDS = generate_ids(200, "hang")
ACTIVATION_SECONDS = 2


def run(work_directory):
    with ClusterFixture(work_directory, real=False) as cluster:
        start_null_sidecar(cluster, delay=0.005)
        print(" The null sidecar, 20,000 actors that take 5 ms")
        measure_known_hangs(cluster, 20_000)
    if not is_dapr_installed():
        print("  the rest is skipped: it needs real Dapr")
        return
    (real_directory := work_directory / "real").mkdir()
    with ClusterFixture(real_directory, real=True) as cluster:
        cluster.start()
        print(" Real Dapr, 1,000 inactive actors that take 2 s to activate")
        measure_activation_pacing(cluster, 1000)
        print(" Real Dapr, 5,000 active actors")
        measure_new_hangs(cluster, 5000)


def measure_known_hangs(cluster, worker_count):
    seconds = {}
    for hung_count in (0, len(HUNG_IDS)):
        roster = cluster.write_file_roster(generate_ids(worker_count - hung_count) + HUNG_IDS[:hung_count])
        service = cluster.start_service(**roster).wait_for_sweep(180)
        pokes = [measure_poke(service) for _ in range(3)]
        service.process.kill()
        assert all(report["failed"] == hung_count for _, _, report in pokes)
        seconds[hung_count] = min(wall_seconds for _, wall_seconds, _ in pokes)
        print_figure(f"a sweep with {hung_count} known to hang", seconds[hung_count], "s")
    print_figure("known to hang / none hanging", seconds[len(HUNG_IDS)] / seconds[0], at_most=1.1)


def measure_activation_pacing(cluster, worker_count):
    """The host records when each activation begins, so those within one activation time are concurrent."""
    ids, started_at = generate_ids(worker_count, "cold"), time.time()
    cluster.set_fault_settings(activation_seconds=dict.fromkeys(ids, ACTIVATION_SECONDS))
    cluster.start_service(**cluster.write_file_roster(ids, "PlainActor")).wait_for_sweep(120).process.kill()
    _, body = send_http_request(cluster.hosts[0].port, "GET", f"/stamps?since={started_at}")
    activation_times = json.loads(body)[0].values()
    assert len(activation_times) == worker_count
    peak_concurrency = max(
        sum(0 <= activated_at - other_time < ACTIVATION_SECONDS - 0.01 for other_time in activation_times)
        for activated_at in activation_times
    )
    print_figure("the most concurrent activations", peak_concurrency, at_most=Limits.max_in_flight)


def measure_new_hangs(cluster, worker_count):
    """Measure from the first to the last Touch of a healthy actor, in a new service's first sweep."""
    healthy_ids = generate_ids(worker_count - len(HUNG_IDS))
    roster = cluster.write_file_roster(healthy_ids + HUNG_IDS, "PlainActor")

    def measure_first_sweep(responsive_count):
        started_at = time.time()
        service = cluster.start_service(**roster, KEEPALIVE_PROBE_SECONDS=0)
        wait_until(
            lambda: time.sleep(0.5) or service.count_workers("reached") >= responsive_count,
            "the responsive actors to be reached",
            120,
        )
        service.process.kill()
        touched_at = json.loads(send_http_request(cluster.hosts[0].port, "GET", "/touch-times")[1])
        times = [touched_at[actor_id] for actor_id in healthy_ids]
        assert min(times) > started_at
        return max(times) - min(times)

    measure_first_sweep(worker_count)  # This sweep activates the actors.
    baseline_seconds = measure_first_sweep(worker_count)
    cluster.set_fault_settings(touch_seconds=dict.fromkeys(HUNG_IDS, 3600))
    print_figure("a first sweep with none hung", baseline_seconds, "s")
    print_figure(
        "a first sweep with 200 hung, for the healthy ones",
        measure_first_sweep(len(healthy_ids)),
        "s",
        at_most=2 * baseline_seconds + 4,
    )
