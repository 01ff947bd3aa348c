"""Measures the listing of failed messages, and pause and resume against a bare loop (null sidecar and real Dapr)."""

import asyncio
import json
import statistics
import time

import aiohttp
import uvloop

from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.figures import print_figure
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.fleet import create_failed_messages, start_operated_service, wait_for_failed_count
from tests.rig.null_sidecar import start_null_sidecar

FAILED_WORKER_COUNT = 100
BULK_WORKER_COUNT = 1000
CONCURRENCY = 64
ROUNDS = 5


def run(work_directory):
    for name in ("null", "real"):
        (work_directory / name).mkdir()
    with ClusterFixture(work_directory / "null", real=False) as cluster:
        measure_listing_at_scale(cluster)
    if not is_dapr_installed():
        print("  The other figures need real Dapr.")
        return
    with ClusterFixture(work_directory / "real", real=True, store="redis") as cluster:
        ids = cluster.start(MAX_ATTEMPTS=1).start_workers(generate_ids(BULK_WORKER_COUNT))
        service = start_operated_service(cluster)
        print(f" {BULK_WORKER_COUNT:,} kit workers on real Dapr and Redis")
        measure_pause_and_resume(cluster, service, ids)
        create_failed_messages(cluster, {name: ["x" * 1000] for name in ids[:FAILED_WORKER_COUNT]})
        measure_listing(service)


def measure_listing_at_scale(cluster):
    start_null_sidecar(cluster)
    ids = [*generate_ids(100_000 - FAILED_WORKER_COUNT), *generate_ids(FAILED_WORKER_COUNT, "fail-")]
    service = start_operated_service(cluster, **cluster.write_file_roster(ids, "KitActor"), KEEPALIVE_PROBE_SECONDS=0)

    def count_calls():
        call_counts = json.loads(send_http_request(cluster.client.http_port, "GET", "/calls")[1])
        return call_counts["Touch"] + call_counts.get("KeepaliveFailed", 0)

    print(" 100,000 workers on the null sidecar")
    count_before = count_calls()
    measure_listing(service)
    print_figure(
        "calls to workers, for each listing", (count_calls() - count_before) / ROUNDS, at_most=FAILED_WORKER_COUNT
    )


def measure_listing(service):
    wait_for_failed_count(service, FAILED_WORKER_COUNT)
    samples = []
    for _ in range(ROUNDS):
        started_at = time.perf_counter()
        listing = service.send_request("GET", "/admin/failed")[1]
        samples.append(time.perf_counter() - started_at)
        assert [len(worker["messages"]) for worker in listing["workers"]] == [1] * FAILED_WORKER_COUNT
    print_figure(f"listing the {FAILED_WORKER_COUNT} with failed messages, at worst", max(samples), "s", at_most=1)


def measure_pause_and_resume(cluster, service, ids):
    def change_by_service(action, _):
        report = service.send_request("POST", f"/admin/types/WorkerActor/{action}")[1]
        assert report["changed"] == len(ids), report

    def change_by_loop(_, method):
        uvloop.run(call_each_worker(cluster.client.http_port, ids, method))

    samples = {}
    for _ in range(ROUNDS):  # The runs are interleaved, so that background load biases neither.
        for change_workers in (change_by_service, change_by_loop):
            for action, method, listening_count in (
                ("pause", "KeepalivePause", 0),
                ("resume", "KeepaliveUnpause", len(ids)),
            ):
                started_at = time.perf_counter()
                change_workers(action, method)
                samples.setdefault((action, change_workers), []).append(time.perf_counter() - started_at)
                assert len(cluster.count_streams()) == listening_count
                service.send_poke()
                wait_until(
                    lambda count=listening_count: service.count_workers("listening") == count, "the service to settle"
                )
    for action in ("pause", "resume"):
        ours, bare = (statistics.median(samples[action, each]) for each in (change_by_service, change_by_loop))
        print_figure(f"{action} through the service, the median", ours, "s")
        print_figure(f"the same calls from a bare aiohttp loop, {CONCURRENCY} at once", bare, "s")
        print_figure(f"{action}: ours / the bare loop", ours / bare, at_most=2)


async def call_each_worker(port, ids, method):
    remaining_ids = iter(ids)

    async def call_workers():
        for actor_id in remaining_ids:
            async with session.post(f"/v1.0/actors/WorkerActor/{actor_id}/method/{method}") as response:
                assert json.loads(await response.read())["changed"]

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        await asyncio.gather(*(call_workers() for _ in range(CONCURRENCY)))
