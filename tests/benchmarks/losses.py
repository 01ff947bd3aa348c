"""Measures recovery after a join, a kill just after workers start, and a kill at 10,000 workers (real Dapr).

Placement has no flags. Times are the hosts' timestamps. An active actor counts as subscribed.
"""

import json
import statistics
import time

import uvloop

from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gap import run_oracle_sweep
from tests.benchmarks.gauges import read_cpu_seconds
from tests.rig.cluster import ClusterFixture, generate_ids, map_in_parallel
from tests.rig.redis_server import REDIS_SERVER
from tests.rig.scheduler import AUTHORITIES, can_scheduler_place_actors

TRIAL_COUNT = 3


def run(work_directory):
    if not (is_dapr_installed() and REDIS_SERVER):
        print("  skipped: needs real Dapr and Redis")
        return
    for authority in AUTHORITIES if can_scheduler_place_actors() else ["placement"]:
        (directory := work_directory / authority).mkdir()
        with ClusterFixture(directory, real=True, store="redis", authority=authority) as cluster:
            cluster.start(hosts=3, placement_flags=())
            max_seconds = max(measure_join(cluster) for _ in range(TRIAL_COUNT))
            print_figure(f"{authority}: a host joins 1,000 workers, an empty Touch: worst", max_seconds, "s", at_most=3)
            measure_watch_cpu(cluster)
    with ClusterFixture(work_directory, real=True, store="redis") as cluster:
        cluster.start(hosts=3, placement_flags=())
        print_figure(
            "new workers lose their host: worst",
            max(measure_new_worker_loss(cluster, trial_index) for trial_index in range(TRIAL_COUNT)),
            "s",
            at_most=15,
        )
        touch_methods = {"the oracle": None, "an empty Touch": "Touch", "a full reply": "Report"}
        trials = [[measure_host_kill(cluster, method) for method in touch_methods.values()] for _ in range(TRIAL_COUNT)]
        medians = dict(zip(touch_methods, map(statistics.median, zip(*trials, strict=True)), strict=True))
        for name, seconds in medians.items():
            print_figure(f"one of three hosts is killed, 10,000 workers: {name}", seconds, "s")
            if touch_methods[name]:
                print_figure(f"{name} / the oracle", seconds / medians["the oracle"], at_most=1.25)


def measure_watch_cpu(cluster, seconds=10):
    """Measure the combined idle CPU of the authority and the service, with and without the watch."""
    authority_processes = list(cluster.scheduler.members.values()) if cluster.scheduler else [cluster.placement]
    percents = []
    for url in ("off", cluster.metrics_url):
        service = cluster.start_service(
            **cluster.write_file_roster(["a"], "PlainActor"), KEEPALIVE_PLACEMENT_URL=url
        ).wait_until_settled()
        cpu_before = read_cpu_seconds(service.process, *authority_processes)
        time.sleep(seconds)
        percents.append((read_cpu_seconds(service.process, *authority_processes) - cpu_before) / seconds * 100)
        service.process.kill()
    print_figure(f"{cluster.authority}: the CPU that the watch adds", percents[1] - percents[0], "% of a core")


def get_activation_times(cluster, since):
    """Return the activation times and the deactivation times after `since`, by actor id, from all live hosts."""
    time.sleep(0.25)
    replies = [
        json.loads(send_http_request(host.port, "GET", f"/stamps?since={since}")[1])
        for host in cluster.list_live_hosts()
    ]
    return [{name: timestamp for reply in replies for name, timestamp in reply[index].items()} for index in (0, 1)]


def wait_until_reactivated(cluster, lost_ids, since):
    deadline = time.monotonic() + 90
    while missing_ids := lost_ids - (activated := get_activation_times(cluster, since)[0]).keys():
        assert time.monotonic() < deadline, (
            f"{len(missing_ids)} of {len(lost_ids)} were not activated again, "
            f"of which {len(missing_ids & cluster.get_active_ids())} are still active from before"
        )
    return max(activated[name] for name in lost_ids)


def start_watching_service(cluster, ids, **env):
    service = cluster.start_service(
        **cluster.write_file_roster(ids, "PlainActor"), KEEPALIVE_PLACEMENT_URL=cluster.metrics_url, **env
    )
    service.wait_for_sweep(90)
    wait_until(lambda: service.get_status()["verdict"]["level"] == "good", "a good verdict")
    time.sleep(1.5)
    return service


def measure_join(cluster):
    """Return the seconds from the first deactivation until the last worker that moved is active."""
    service, started_at = start_watching_service(cluster, ids := generate_ids(1000)), time.time()
    new_host = cluster.add_host()
    wait_until(
        lambda: cluster.get_activity(new_host)["active"] and cluster.get_active_ids() >= set(ids),
        "the moved workers to be active",
    )
    deactivated = {
        name: timestamp for name, timestamp in get_activation_times(cluster, started_at)[1].items() if name in ids
    }
    seconds = wait_until_reactivated(cluster, deactivated.keys(), started_at) - min(deactivated.values())
    service.process.kill()
    cluster.kill_host(new_host)
    return seconds


def measure_new_worker_loss(cluster, trial_index):
    """Return the recovery seconds of workers that start just after a load, and then lose their host.

    No signal detects the loss, because the only known worker is on another host.
    """
    host = cluster.hosts[0]
    cluster.call_actor("known", "Touch", actor_type="PlainActor")
    host = cluster.hosts[1] if "known" in cluster.get_activity(host)["active"] else host
    service = cluster.start_service(**cluster.write_file_roster(["known"], "PlainActor")).wait_for_sweep()
    map_in_parallel(
        lambda name: cluster.call_actor(name, "Touch", actor_type="PlainActor"),
        new_ids := generate_ids(60, f"new{trial_index}-"),
    )
    cluster.write_file_roster(["known", *new_ids])
    lost_ids, started_at = set(cluster.get_activity(host)["active"]) & set(new_ids), time.time()
    cluster.kill_host(host)
    seconds = wait_until_reactivated(cluster, lost_ids, started_at) - started_at
    service.process.kill()
    cluster.restart_host(host)
    return seconds


def measure_host_kill(cluster, method):
    """Return the seconds from the kill until the last of the host's workers is active on another."""
    ids, host = generate_ids(10_000), cluster.hosts[0]
    service = method and start_watching_service(cluster, ids, KEEPALIVE_TOUCH_METHOD=method)
    if not service:
        uvloop.run(run_oracle_sweep(cluster, ids, "PlainActor"))
    lost_ids, started_at = set(cluster.get_activity(host)["active"]) & set(ids), time.time()
    cluster.kill_host(host)
    if not service:
        uvloop.run(run_oracle_sweep(cluster, ids, "PlainActor"))
    seconds = wait_until_reactivated(cluster, lost_ids, started_at) - started_at
    print_figure(f"a trial of {method or 'the oracle'}", seconds, "s")
    if service:
        service.process.kill()
    cluster.restart_host(host)
    time.sleep(1)
    return seconds
