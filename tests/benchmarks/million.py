"""Measures the sweep time per worker at a million workers, and HTTP latency during that sweep (null sidecar)."""

import time
from concurrent.futures import ThreadPoolExecutor

from dapr_keepalive.demo.cluster import send_http_request
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import measure_poke
from tests.benchmarks.stores import fill_file
from tests.rig.cluster import ClusterFixture
from tests.rig.null_sidecar import start_null_sidecar

ROUTES = [
    "GET /healthz",
    "GET /metrics",
    "GET /admin/status",
    "GET /",
    "GET /?id=99999",
    "GET /admin/workers?offset=900000",
    "POST /admin/poke/WorkerActor/w777777",
]


def run(work_directory):
    with ClusterFixture(work_directory, real=False) as cluster:
        start_null_sidecar(cluster)
        seconds_per_worker = {}
        for worker_count in (100_000, 1_000_000):
            service = cluster.start_service(**fill_file(work_directory, worker_count)).wait_for_sweep(900)
            _, wall_seconds, report = measure_poke(service)
            assert report["touched"] == worker_count
            seconds_per_worker[worker_count] = wall_seconds / worker_count
            print_figure(
                f"{worker_count:,} workers: a sweep, for each worker", seconds_per_worker[worker_count] * 1e6, "µs"
            )
            if worker_count == 100_000:
                service.process.kill()
        print_figure("a million / 100,000", seconds_per_worker[1_000_000] / seconds_per_worker[100_000], at_most=1.2)

        max_latencies = dict.fromkeys(ROUTES, 0)
        with ThreadPoolExecutor() as pool:
            sweep = pool.submit(measure_poke, service)
            while not sweep.done():
                for route in ROUTES:
                    started_at = time.perf_counter()
                    assert send_http_request(service.port, *route.split())[0] == 200
                    max_latencies[route] = max(max_latencies[route], time.perf_counter() - started_at)
                    time.sleep(0.1)
        for route, seconds in max_latencies.items():
            print_figure(f"{route} during a sweep, at worst", seconds * 1000, "ms", at_most=250)
