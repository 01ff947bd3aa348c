"""Measures idle Touches and CPU by roster size, with three failing and three hung workers (null sidecar)."""

import time

from dapr_keepalive.demo.cluster import send_http_request
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import read_cpu_seconds
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.null_sidecar import start_null_sidecar

SAMPLE_SECONDS = 20


def run(work_directory):
    with ClusterFixture(work_directory, real=False) as cluster:
        port = start_null_sidecar(cluster).http_port
        for worker_count in (1000, 100_000):
            roster = cluster.write_file_roster(
                generate_ids(worker_count, "listen") + generate_ids(3, "fail") + generate_ids(3, "hang")
            )
            service = cluster.start_service(**roster).wait_for_sweep(120)
            touches_before, cpu_before = (
                int(send_http_request(port, "GET", "/count")[1]),
                read_cpu_seconds(service.process),
            )
            time.sleep(SAMPLE_SECONDS)
            print_figure(
                f"{worker_count:,} workers: Touches a second",
                (int(send_http_request(port, "GET", "/count")[1]) - touches_before) / SAMPLE_SECONDS,
            )
            print_figure(
                f"{worker_count:,} workers: CPU",
                (read_cpu_seconds(service.process) - cpu_before) / SAMPLE_SECONDS * 100,
                "%",
            )
            service.process.kill()
