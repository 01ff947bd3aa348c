"""Compares the idle cost of 1,000 actor reminders with the service's, for the same deaf gap on real Dapr."""

import re
import time

from dapr_keepalive.demo.cluster import find_dapr_program, is_dapr_installed, send_http_request
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import read_cpu_seconds
from tests.rig.cluster import ClusterFixture, generate_ids, map_in_parallel

WORKER_COUNT, GAP_SECONDS, SAMPLE_SECONDS = 1000, 3, 21


def run(work_directory):
    if not (is_dapr_installed() and find_dapr_program("scheduler")):
        print("  skipped: needs real Dapr with its scheduler")
        return
    with ClusterFixture(work_directory, real=True, store="redis") as cluster:
        [scheduler] = cluster.start_scheduler("--log-level=warn").members.values()
        store_port = cluster.scheduler.etcd_port
        host = cluster.start(NOTICES="notices/keepalive").hosts[0]
        ids = cluster.start_workers(generate_ids(WORKER_COUNT))
        common_processes = [scheduler, cluster.placement, cluster.redis.process, host.app, host.sidecar.process]

        def measure_idle_cost(label, *processes):
            def read_counters():
                put_match = re.search(
                    rb"^etcd_mvcc_put_total (\S+)", send_http_request(store_port, "GET", "/metrics")[1], re.M
                )
                write_count = (
                    float(put_match[1]) + cluster.redis.client.info("persistence")["rdb_changes_since_last_save"]
                )
                return (
                    sum(cluster.get_activity()["touches"].values()),
                    read_cpu_seconds(*common_processes, *processes) * 100,
                    write_count,
                )

            counters_before = read_counters()
            time.sleep(SAMPLE_SECONDS)
            for metric_name, old_value, new_value in zip(
                ("actor calls", "% of a core", "storage writes"), counters_before, read_counters(), strict=True
            ):
                print_figure(
                    f"{label}: {metric_name}",
                    (new_value - old_value) / SAMPLE_SECONDS,
                    "" if "%" in metric_name else "a second",
                )

        time.sleep(12)  # The kit checks each new subscription once.
        measure_idle_cost("neither")
        service = cluster.start_service(**cluster.kit_roster, KEEPALIVE_NOTICES="notices/keepalive").wait_for_sweep()
        measure_idle_cost("dapr-keepalive", service.process, cluster.client.process)
        service.process.kill()

        def register_reminder(name):
            schedule = {"dueTime": f"{int(name[1:]) * GAP_SECONDS}ms", "period": f"{GAP_SECONDS}s"}
            status, body = host.sidecar.send_request("POST", f"actors/WorkerActor/{name}/reminders/alive", schedule)
            assert status == 204, body

        map_in_parallel(register_reminder, ids)
        time.sleep(GAP_SECONDS)
        measure_idle_cost(f"a reminder every {GAP_SECONDS} s")
