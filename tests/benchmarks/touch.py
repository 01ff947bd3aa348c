"""Compares the CPU per Touch of a whole sweep with that of other loops (null sidecar)."""

from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import measure_poke
from tests.benchmarks.loops import run_loop
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.null_sidecar import start_null_sidecar


def run(work_directory):
    with ClusterFixture(work_directory, real=False) as cluster:
        start_null_sidecar(cluster)
        for worker_count, max_ratio in ((10_000, 0.4), (100_000, 1 / 3)):
            records = [{"id": name, "status": "running"} for name in generate_ids(worker_count)]
            service = cluster.start_service(**cluster.write_file_roster(records)).wait_for_sweep(120)
            # Runs are interleaved and the minimum of three is used, so that background load biases neither.
            samples = [(measure_poke(service), run_loop(cluster, "aiohttp", 64, worker_count)) for _ in range(3)]
            service.process.kill()
            assert all(poke[2]["touched"] == worker_count for poke, _ in samples)
            service_cpu, aiohttp_cpu = (min(sample[index][0] for sample in samples) for index in (0, 1))
            sdk_cpu = run_loop(cluster, "sdk", 32, worker_count)[0]
            print(f" {worker_count:,} workers")
            print_figure("dapr-keepalive serve", service_cpu / worker_count * 1e6, "µs")
            print_figure("a bare pooled aiohttp loop", aiohttp_cpu / worker_count * 1e6, "µs")
            print_figure("the SDK's ActorProxy, 32 at once", sdk_cpu / worker_count * 1e6, "µs")
            if worker_count == 10_000:
                print_figure(
                    "the SDK's ActorProxy, one at a time",
                    run_loop(cluster, "sdk", 1, worker_count)[0] / worker_count * 1e6,
                    "µs",
                )
            print_figure("ours / the SDK, 32 at once", service_cpu / sdk_cpu, at_most=max_ratio)
            print_figure("ours / bare aiohttp", service_cpu / aiohttp_cpu, at_most=1.2)
