"""Measures the peak memory of `serve` over two sweeps of a million workers, each with its own load (null sidecar)."""

from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import measure_poke, read_peak_megabytes
from tests.benchmarks.stores import fill_file, fill_postgres, fill_redis
from tests.rig.cluster import ClusterFixture
from tests.rig.null_sidecar import start_null_sidecar
from tests.rig.postgres_server import PostgresServer
from tests.rig.redis_server import RedisServer

WORKER_COUNT, SWEEP_COUNT = 1_000_000, 2


def run(work_directory):
    with ClusterFixture(work_directory, real=False) as cluster:
        start_null_sidecar(cluster)
        with RedisServer(work_directory) as redis:
            measure_peak_memory(cluster, "Redis", fill_redis(redis, WORKER_COUNT))
        with PostgresServer() as postgres:
            measure_peak_memory(cluster, "PostgreSQL", fill_postgres(postgres, WORKER_COUNT))
        measure_peak_memory(cluster, "JSON Lines", fill_file(work_directory, WORKER_COUNT))


def measure_peak_memory(cluster, label, roster):
    service = cluster.start_service(**roster, RUNTIME_WORKER_POKE_INTERVAL_SECONDS=86_400).wait_for_sweep(900)
    peaks = [read_peak_megabytes(service.process)]
    while len(peaks) < SWEEP_COUNT:
        assert measure_poke(service)[2]["touched"] == WORKER_COUNT
        peaks.append(read_peak_megabytes(service.process))
    service.process.kill()
    print_figure(f"{label}: the peak after one sweep", peaks[0], "MB")
    print_figure(f"{label}: the peak after {SWEEP_COUNT}", peaks[-1], "MB", at_most=400)
