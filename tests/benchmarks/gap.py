"""Measures the deaf gap at 1,000 workers on real Dapr and Redis, against an oracle with no detection delay.

A gap runs from when Dapr routes again until the last worker's subscription is confirmed, by the hosts'
timestamps. Each worker must then handle a new message on that subscription. Unlike normal kit workers, these do not
reactivate their own actors, so only the service heals them. TRIALS sets the trial count, and FAULTS selects cases.
"""

import asyncio
import json
import os
import random
import statistics
import time
from datetime import datetime

import aiohttp
import uvloop

from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.figures import print_figure
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.redis_server import REDIS_SERVER

WORKERS = generate_ids(1000)
TRIAL_COUNT = int(os.environ.get("TRIALS", 3))
NOTICES = "notices/keepalive"
EMPTY_TOUCH, PLACEMENT_WATCH, FULL_REPLY, WITH_NOTICES = (
    "an empty Touch",
    "an empty Touch, placement watch",
    "a full reply",
    "a full reply, notices",
)

# Calls to PlainActor show when Dapr routes again. This policy disables retries, which would distort that time.
NO_RETRIES = {
    "apiVersion": "dapr.io/v1alpha1",
    "kind": "Resiliency",
    "metadata": {"name": "canaries"},
    "spec": {"policies": {"timeouts": {"short": "2s"}}, "targets": {"actors": {"PlainActor": {"timeout": "short"}}}},
}


def restart_only_host(cluster):
    cluster.kill_host(cluster.hosts[0])
    time.sleep(2)
    cluster.hosts[0].sidecar.process.start()
    cluster.hosts[0].app.start()
    return cluster.hosts[0]


def kill_host(cluster):
    cluster.kill_host(cluster.hosts[0])


def join_host(cluster):
    cluster.hosts[3].sidecar.process.start()
    cluster.hosts[3].app.start()
    return cluster.hosts[3]


def restart_app(cluster):
    cluster.hosts[0].app.restart()
    return cluster.hosts[0]


def restart_sidecar(cluster):
    cluster.hosts[0].sidecar.process.restart()
    return cluster.hosts[0]


def restart_placement(cluster):
    cluster.placement.restart()
    return cluster.hosts[0]


# Each case has a fault, the host count before the fault, and the seconds by which each configuration may exceed the
# oracle's gap. A fault returns the host that must have workers again, if there is one.
CASES = {
    "only_host_restarts": (restart_only_host, 1, {EMPTY_TOUCH: 2}),
    "host_killed": (kill_host, 3, {PLACEMENT_WATCH: 1, FULL_REPLY: 2, WITH_NOTICES: 1.5}),
    "host_joins": (join_host, 3, {PLACEMENT_WATCH: 1, WITH_NOTICES: 1.5}),
    "app_restarts": (restart_app, 3, {FULL_REPLY: 2, WITH_NOTICES: 1.5}),
    "sidecar_restarts": (restart_sidecar, 3, {FULL_REPLY: 2, WITH_NOTICES: 1.5}),
    "placement_restarts": (restart_placement, 3, {FULL_REPLY: 2, WITH_NOTICES: 1.5}),
}


def run(work_directory):
    if not (is_dapr_installed() and REDIS_SERVER):
        print("  skipped: needs real Dapr and Redis")
        return
    with ClusterFixture(work_directory, real=True, store="redis") as cluster:
        (cluster.components_directory / "canaries.yaml").write_text(json.dumps(NO_RETRIES))
        cluster.start(hosts=4, NOTICES=NOTICES, DEAF_WHEN_DEACTIVATED=1).start_workers(WORKERS)
        for case_name, (fault, host_count, allowed_seconds) in CASES.items():
            if case_name not in os.environ.get("FAULTS", case_name):
                continue
            gaps = {configuration: [] for configuration in (None, *allowed_seconds)}
            for _ in range(TRIAL_COUNT):
                for configuration in gaps:
                    gaps[configuration].append(run_trial(cluster, fault, host_count, configuration))
            print(f" {case_name.replace('_', ' ')}, {TRIAL_COUNT} trials")
            for configuration, trials in gaps.items():
                seconds, seconds_from_fault, errors = zip(*trials, strict=True)
                limit = configuration and max(gaps[None])[0] + allowed_seconds[configuration]
                print_figure(f"{configuration or 'the floor'}: median", statistics.median(seconds), "s")
                print_figure(f"{configuration or 'the floor'}: worst", max(seconds), "s", at_most=limit)
                print_figure(
                    f"{configuration or 'the floor'}: median from the fault itself",
                    statistics.median(seconds_from_fault),
                    "s",
                )
                if configuration:
                    print_figure(f"{configuration}: the incident's worst error", max(map(abs, errors)), "s", at_most=2)


def run_trial(cluster, fault, host_count, configuration):
    for index, host in enumerate(cluster.hosts):
        if index >= host_count:
            cluster.kill_host(host)
        elif host not in cluster.list_live_hosts():
            cluster.restart_host(host)
    wait_until_routable(cluster)
    # Each trial has a new service, because faults at this frequency would exhaust the signals' rate limit.
    service = start_service(cluster, configuration) if configuration else None
    if not service:
        uvloop.run(run_oracle_sweep(cluster, WORKERS, "WorkerActor"))
    wait_until_listening(cluster, None, 0)
    time.sleep(random.uniform(0.3, 1.3))

    started_at = time.time()
    restarted_host = fault(cluster)
    routable_at = wait_until_routable(cluster)
    if not service:
        uvloop.run(run_oracle_sweep(cluster, WORKERS, "WorkerActor"))
    wait_until_listening(cluster, restarted_host, started_at)
    listening_at = verify_delivery(cluster)
    error = service and get_reported_deaf_seconds(service, started_at) - (
        listening_at - get_loss_time(cluster, fault, started_at)
    )
    if service:
        service.process.kill()
    return max(0, listening_at - routable_at), listening_at - started_at, error


def get_loss_time(cluster, fault, started_at):
    """Return `started_at` if `fault` kills a host's process, or else the time of the first deactivation."""
    if fault not in (join_host, restart_placement):
        return started_at
    deactivation_times = (
        json.loads(send_http_request(host.port, "GET", f"/stamps?since={started_at}")[1])[1]
        for host in cluster.list_live_hosts()
    )
    return min(
        deactivated_at
        for deactivated in deactivation_times
        for name, deactivated_at in deactivated.items()
        if name in WORKERS
    )


def get_reported_deaf_seconds(service, since):
    """Return the longest `deaf_seconds` of the incidents that ended after `since`, or 0 if there is none."""
    wait_until(lambda: all(incident["ended"] for incident in service.get_status()["incidents"]), "the incident to end")
    incidents = [
        incident
        for incident in service.get_status()["incidents"]
        if datetime.fromisoformat(incident["ended"]).timestamp() > since
    ]
    return max((incident["deaf_seconds"] for incident in incidents), default=0)


def start_service(cluster, configuration):
    settings = {
        EMPTY_TOUCH: {"KEEPALIVE_TOUCH_METHOD": "Ping"},
        PLACEMENT_WATCH: {"KEEPALIVE_TOUCH_METHOD": "Ping", "KEEPALIVE_PLACEMENT_URL": cluster.metrics_url},
        FULL_REPLY: {},
        WITH_NOTICES: {"KEEPALIVE_NOTICES": NOTICES},
    }[configuration]
    cluster.redis.client.xtrim("keepalive", 0, approximate=False)  # Old notices would start a sweep early.
    service = cluster.start_service(**cluster.kit_roster, **settings).wait_for_sweep()
    wait_until(lambda: not any(service.get_status()["signals"].values()), "the signals to start")
    wait_until(
        lambda: service.read_logs("incident ended") or not service.get_status()["incidents"],
        "the start-up incident to end",
    )
    return service


def wait_until_routable(cluster):
    """Return the time at which placement had every live host, and calls to all of them began to succeed."""

    def are_all_hosts_registered():
        status, body = send_http_request(cluster.local_cluster.placement_health_port, "GET", "/placement/state")
        tables = (status == 200 and (json.loads(body) or {}).get("tables")) or {}
        return len(tables.get("default", {}).get("hosts", [])) == len(cluster.list_live_hosts())

    wait_until(are_all_hosts_registered, "placement to have the hosts")
    routable_at = time.time()
    for canary in generate_ids(20, "canary"):
        while cluster.call_actor(canary, "Touch", actor_type="PlainActor")[0] != 200:
            time.sleep(0.02)
            routable_at = time.time()
    return routable_at


async def run_oracle_sweep(cluster, ids, actor_type):
    """Touch each of `ids` with no detection delay, no roster load and no backoff between retries."""
    remaining_ids, base_url = iter(ids), f"http://127.0.0.1:{cluster.client.http_port}/v1.0/actors/{actor_type}"

    async def touch_remaining_ids(session):
        for name in remaining_ids:
            while True:
                async with session.post(f"{base_url}/{name}/method/Touch") as response:
                    if await response.read() and response.status == 200:
                        break

    async with asyncio.timeout(90), aiohttp.ClientSession() as session:
        await asyncio.gather(*(touch_remaining_ids(session) for _ in range(64)))


def get_listening_times(host):
    return json.loads(send_http_request(host.port, "GET", "/listening")[1])


def wait_until_listening(cluster, restarted_host, since):
    def are_all_listening():
        time.sleep(0.15)
        times_by_host = {host.port: get_listening_times(host) for host in cluster.list_live_hosts()}
        listening_ids = sorted(name for host_times in times_by_host.values() for name in host_times)
        has_host_healed = not restarted_host or any(
            healed_at > since for healed_at, _ in times_by_host[restarted_host.port].values()
        )
        return has_host_healed and listening_ids == sorted(WORKERS)

    wait_until(are_all_listening, "every worker to listen")


def verify_delivery(cluster):
    """Wait until each worker handles a new message. Return the time at which the last worker subscribed."""
    started_at, times_by_worker = time.time(), {}
    with cluster.redis.client.pipeline(transaction=False) as pipeline:
        for name in WORKERS:
            event = {"topic": f"to-{name}", "datacontenttype": "application/json", "data": 1}
            pipeline.xadd(f"to-{name}", {"data": json.dumps(event)})
        pipeline.execute()

    def have_all_handled():
        time.sleep(0.3)
        times_by_worker.update(
            {name: times for host in cluster.list_live_hosts() for name, times in get_listening_times(host).items()}
        )
        return all(times_by_worker.get(name, (0, 0))[1] >= started_at for name in WORKERS)

    wait_until(have_all_handled, "each listening worker to handle a message")
    return max(healed_at for healed_at, _ in times_by_worker.values())
