"""Measures the sweep rate on real Dapr, with 10,000 active Python actors on one host."""

from dapr_keepalive.demo.cluster import is_dapr_installed
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import measure_poke
from tests.benchmarks.loops import run_loop
from tests.rig.cluster import ClusterFixture, generate_ids

WORKER_COUNT = 10_000


def run(work_directory):
    if not is_dapr_installed():
        print("  skipped: needs real Dapr")
        return
    with ClusterFixture(work_directory, real=True) as cluster:
        cluster.start()
        service = cluster.start_service(
            **cluster.write_file_roster(generate_ids(WORKER_COUNT), "PlainActor")
        ).wait_for_sweep(120)
        _, service_seconds, report = measure_poke(service)
        assert report["touched"] == WORKER_COUNT
        service.process.kill()
        sdk_seconds = run_loop(cluster, "sdk", 1, WORKER_COUNT, "PlainActor")[1]
        aiohttp_seconds = run_loop(cluster, "aiohttp", 64, WORKER_COUNT, "PlainActor")[1]
        print_figure("dapr-keepalive serve", WORKER_COUNT / service_seconds, "a second")
        print_figure("a bare pooled aiohttp loop", WORKER_COUNT / aiohttp_seconds, "a second")
        print_figure("the SDK's ActorProxy, one at a time", WORKER_COUNT / sdk_seconds, "a second")
        print_figure("ours / the SDK, one at a time", sdk_seconds / service_seconds, at_least=2)
