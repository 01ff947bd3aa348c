"""Runs one soak: one or two faults at a time, each followed by a full recovery."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from zlib import crc32

import psutil

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.core.schedule.open_touches import MAX_SLOW_TOUCHES_PER_SLOT
from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.sidecar.index import INDEX_SHARD_COUNT, compute_index_shard
from tests.rig.cluster import generate_ids, map_in_parallel, pause_temporarily
from tests.soak.churn import AFTER_STOP_MESSAGE, SubscriberChurn, WorkerChurn
from tests.soak.flow import FANOUT_TOPIC, KEYED_TOPIC, start_direct_flow, start_fanout_flow, start_keyed_flow
from tests.soak.plain_actors import PlainActorMonitor
from tests.soak.proxy import REPLY_FAULTS, FaultProxy
from tests.soak.verdicts import VerdictMonitor

INTERVAL_SECONDS, TOUCH_TIMEOUT_SECONDS, MAX_IN_FLIGHT, WORKER_COUNT = 30, 10, 16, 60
SWEEP_SECONDS = 5
BOUND_SECONDS = INTERVAL_SECONDS + TOUCH_TIMEOUT_SECONDS + SWEEP_SECONDS
"""The documented recovery bound is one interval, one Touch timeout and one sweep."""

HOST_ENV = {"NOTICES": "notices/keepalive"}
INDEX_REPLICA_ENV = {"KEEPALIVE_ROSTER": "kit://WorkerActor", "KEEPALIVE_NOTICES": "notices/keepalive"}
STORE_REPLICA_ENV = {"KEEPALIVE_TOUCH_METHOD": "Touch,PlainActor=Report"}
"""This replica also keeps the plain actors alive. It has no notices, so only its placement watch detects a join."""

KILL_WHILE_FULL = "kill an app while the store is full"
FALSE_GREEN_SECONDS = 30
LIMITS = {"megabytes": 200, "descriptors": 200, "tasks": 200, "log lines a minute": 120}


@contextmanager
def kill_temporarily(*processes):
    for process in processes:
        process.kill()
    yield
    for process in processes:
        process.start()


@contextmanager
def kill_store(server):
    server.process.kill()
    yield
    server.start()


@contextmanager
def fill_store(server):
    server.client.config_set("maxmemory", 1)
    yield
    server.client.config_set("maxmemory", 0)


@contextmanager
def kill_app_while_store_full(server, app):
    with fill_store(server):
        time.sleep(0.5)
        app.kill()
        yield
    app.start()


@contextmanager
def starve_cpu():
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(4 * os.cpu_count())]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


@contextmanager
def inject_reply_fault(proxies, reply_fault):
    for proxy in proxies:
        proxy.reply_fault = reply_fault
    yield
    for proxy in proxies:
        proxy.reply_fault = None


@contextmanager
def add_temporary_host(cluster):
    """A host joins, and is killed when the round's faults end."""
    host = cluster.add_host(**HOST_ENV)
    yield
    cluster.kill_host(host)
    cluster.hosts.remove(host)


@contextmanager
def kill_authority(cluster):
    with kill_temporarily(*cluster.scheduler.members.values() if cluster.scheduler else [cluster.placement]):
        yield


@contextmanager
def delete_index_shard(cluster, shard):
    if keys := cluster.redis.client.keys(f"myapp||WorkerActorKeepaliveIndex||{shard}||keepalive-index*"):
        cluster.redis.client.delete(*keys)
    yield


def choose_faults(rng, cluster, replicas, proxies, flows):
    """Return one or two faults by name, on different components. At most one replica is ever down."""
    host, (replica, replica_sidecar) = rng.choice(cluster.hosts), rng.choice(replicas)
    app, sidecar = host.app, host.sidecar.process
    shard, flow = rng.randrange(INDEX_SHARD_COUNT), rng.choice(flows)
    faults_by_component = [
        # This group is first, because a host cannot join while another component is down.
        {
            "a host joins and leaves": lambda: add_temporary_host(cluster),
            "lose an index shard": lambda: delete_index_shard(cluster, shard),
        },
        {
            "a backlog": flow.inject_backlog,
            "slow handlers": flow.inject_slow_handlers,
            "a blocking handler": flow.inject_blocking_handler,
            "starve the CPU": starve_cpu,
        },
        {
            "kill a host": lambda: kill_temporarily(sidecar, app),
            "kill an app": lambda: kill_temporarily(app),
            "kill a host's sidecar": lambda: kill_temporarily(sidecar),
            "pause an app": lambda: pause_temporarily(app),
            "pause a host's sidecar": lambda: pause_temporarily(sidecar),
        },
        {
            "kill a replica": lambda: kill_temporarily(replica.process),
            "pause a replica": lambda: pause_temporarily(replica.process),
            "kill a replica's sidecar": lambda: kill_temporarily(replica_sidecar.process),
            "pause a replica's sidecar": lambda: pause_temporarily(replica_sidecar.process),
        },
        {"kill the authority": lambda: kill_authority(cluster)},
        {
            f"{reply_fault} replies": lambda reply_fault=reply_fault: inject_reply_fault(proxies, reply_fault)
            for reply_fault in REPLY_FAULTS
        },
        # This group is last, so that the store is restored first: a sidecar that starts without its store exits.
        {
            "kill the store": lambda: kill_store(cluster.redis),
            "pause the store": lambda: pause_temporarily(cluster.redis.process),
            "fill the store": lambda: fill_store(cluster.redis),
            KILL_WHILE_FULL: lambda: kill_app_while_store_full(cluster.redis, app),
        },
    ]
    component_indexes = {rng.choices(range(len(faults_by_component)), (2, 5, 5, 2, 1, 2, 3))[0] for _ in range(2)}
    faults = dict(rng.choice(list(faults_by_component[index].items())) for index in sorted(component_indexes))
    return {KILL_WHILE_FULL: faults[KILL_WHILE_FULL]} if KILL_WHILE_FULL in faults else faults


def start_replica(cluster, index, seed):
    sidecar = cluster.local_cluster.add_client()
    proxy = cluster.enter_context(FaultProxy(sidecar.http_port, seed + index))
    replica = cluster.start_service(
        command=[sys.executable, "-m", "tests.soak.replica"],
        **INDEX_REPLICA_ENV if index else cluster.kit_roster | STORE_REPLICA_ENV,
        KEEPALIVE_PLACEMENT_URL=cluster.metrics_url,
        **sidecar.env | {"DAPR_HTTP_PORT": proxy.port},
        RUNTIME_WORKER_POKE_INTERVAL_SECONDS=INTERVAL_SECONDS,
        KEEPALIVE_MAX_IN_FLIGHT=MAX_IN_FLIGHT,
        KEEPALIVE_ADMIN_TOKEN="soak-token",
        TASKS_FILE=cluster.work_directory / "tasks",
    )
    return (replica, sidecar), proxy


def wait_for_recovery(cluster, churn):
    """Return the seconds until each running worker and router had one subscription, and no stopped one had any."""
    started_at = time.monotonic()

    def find_wrong_stream_counts():
        time.sleep(0.2)
        running_ids, stopped_ids = churn.running_ids, churn.stopped_ids
        stream_counts = cluster.count_streams()
        expected = dict.fromkeys((*running_ids & churn.running_ids, FANOUT_TOPIC, KEYED_TOPIC), 1)
        expected |= dict.fromkeys(stopped_ids, 0)
        return {name: stream_counts[name] for name, count in expected.items() if stream_counts[name] != count}

    try:
        wait_until(lambda: not find_wrong_stream_counts(), "exactly the running workers to listen", BOUND_SECONDS)
    except Exception as error:
        error.add_note(f"wrong counts of subscriptions: {find_wrong_stream_counts()}")
        raise
    return time.monotonic() - started_at


def check_churn_delivery(cluster, churn):
    """Assert that each running worker handles a message that is published once, unless it is stopped meanwhile."""
    marker, recipient_ids, start_index = (
        f"check {time.time()}",
        churn.running_ids,
        len(cluster.handled_log.read_entries()),
    )
    map_in_parallel(lambda name: cluster.publish_message(name, marker), recipient_ids, 4)

    def have_all_handled():
        time.sleep(0.2)
        return recipient_ids & churn.running_ids <= {
            name for name, value, _ in cluster.handled_log.read_entries()[start_index:] if value == marker
        }

    wait_until(have_all_handled, "each running worker to handle a message", BOUND_SECONDS)


def measure_resource_usage(cluster, replicas, minutes):
    processes = [psutil.Process(replica.process.child.pid) for replica, _ in replicas]
    return {
        "megabytes": max(process.memory_info().rss for process in processes) // 10**6,
        "descriptors": max(process.num_fds() for process in processes),
        "tasks": max(map(int, (cluster.work_directory / "tasks").read_text().split())),
        "log lines a minute": round(max(len(replica.read_logs()) for replica, _ in replicas) / max(minutes, 1)),
    }


def wait_for_no_failures(cluster, replica):
    """If an index shard is lost just after a Delete, the service rightly cannot tell that Delete from a lost record."""

    def has_lost_its_tombstone(worker):
        key = f"myapp||WorkerActorKeepaliveIndex||{compute_index_shard(worker['id'])}||keepalive-index-deleted"
        tombstones = dict(json.loads(cluster.redis.client.hget(key, "data") or "{}").get("tombstones", ()))
        is_deleted = worker["id"].startswith("temporary") and worker["trouble"]["reason"] == "no_record"
        return is_deleted and crc32(worker["id"].encode()) not in tombstones

    def list_failures():
        failing_workers = replica.send_request("GET", "/admin/workers?state=failing")[1]["workers"]
        return [worker for worker in failing_workers if not has_lost_its_tombstone(worker)]

    with suppress(KeepaliveError):
        wait_until(lambda: replica.is_ready() and not list_failures(), "a replica with no failure", BOUND_SECONDS)
    assert not (failures := list_failures()), failures
    assert replica.is_ready()


def run_soak(cluster, seconds, seed):
    """Raise at the first violated invariant. Return a JSON summary of the faults and the peak measurements."""
    rng, handled_log_path = random.Random(seed), cluster.handled_log.path
    cluster.start(hosts=3, **HOST_ENV)
    replicas, proxies = zip(*(start_replica(cluster, index, seed) for index in range(2)), strict=True)
    started_at, fault_counts, gaps, peak_usage = time.monotonic(), Counter(), [], Counter()
    flows = [start_flow(cluster, rng) for start_flow in (start_direct_flow, start_fanout_flow, start_keyed_flow)]
    churned_ids = [worker for flow in flows for worker in flow.churned_workers]
    with (
        ExitStack() as traffic,
        WorkerChurn(cluster, cluster.start_workers(generate_ids(WORKER_COUNT)), seed) as churn,
        SubscriberChurn(cluster, churned_ids, FANOUT_TOPIC, seed) as subscriber_churn,
        VerdictMonitor(cluster, [replica for replica, _ in replicas], flows) as verdicts,
        PlainActorMonitor(cluster, replicas[0][0]) as plain_actors,
    ):
        for flow in flows:
            traffic.enter_context(flow)
        while time.monotonic() < started_at + seconds:
            faults = choose_faults(rng, cluster, replicas, proxies, flows)
            with ExitStack() as active_faults:
                for fault in faults.values():
                    active_faults.enter_context(fault())
                time.sleep(fault_seconds := rng.choice((0.2, 1, 3, 7, 13)))
            print(
                f"{time.monotonic() - started_at:5.0f} s: {' and '.join(faults)} for {fault_seconds} s",
                end="",
                flush=True,
            )
            for host in cluster.hosts:
                host.wait_until_ready()
            gaps.append(wait_for_recovery(cluster, churn))
            wait_until(plain_actors.are_all_active, "every plain actor to be active", BOUND_SECONDS)
            check_churn_delivery(cluster, churn)
            for flow in flows:
                flow.check_delivery(BOUND_SECONDS)
            for flow in flows:
                flow.stop_random_worker()
            subscriber_churn.check_idle_intervals()
            print(f"; all listened {gaps[-1]:.1f} s later", flush=True)
            fault_counts.update(faults.keys())

            assert all(replica.process.child.poll() is None for replica, _ in replicas), "a replica has exited"
            assert AFTER_STOP_MESSAGE not in handled_log_path.read_text(), "a stopped worker handled a message"
            assert not any(proxy.overlapping_paths for proxy in proxies), "a worker had two Touches open"
            assert verdicts.get_max_false_green_seconds() <= FALSE_GREEN_SECONDS, (
                "the page was green while a worker was deaf"
            )
            assert plain_actors.get_max_false_green_seconds() <= FALSE_GREEN_SECONDS, (
                "the page was green while an actor was inactive"
            )
            assert max(proxy.max_in_flight for proxy in proxies) <= MAX_IN_FLIGHT
            assert max(proxy.max_active for proxy in proxies) <= MAX_IN_FLIGHT * (1 + MAX_SLOW_TOUCHES_PER_SLOT)
            peak_usage |= Counter(measure_resource_usage(cluster, replicas, (time.monotonic() - started_at) / 60))
            assert all(peak_usage[name] <= limit for name, limit in LIMITS.items()), peak_usage
    subscriber_churn.start_workers()
    for flow in flows:
        flow.restart_stopped_worker()
        flow.check_delivery(BOUND_SECONDS)
    direct_total, *routed_totals = [flow.check_counters(BOUND_SECONDS) for flow in flows]
    subscriber_churn.check_idle_intervals()
    assert not cluster.list_dead_letters()
    for replica, _ in replicas:
        wait_for_no_failures(cluster, replica)
        assert not [line for line in replica.read_logs() if line["level"] == "error"]
    gaps.sort()
    summary = {"median gap": round(gaps[len(gaps) // 2], 1), "worst gap": round(gaps[-1], 1), **peak_usage}
    summary |= {
        "messages": sum(flow.sent_count for flow in flows),
        "counted": direct_total,
        "counted through routers": sum(routed_totals),
        "subscribers stopped or deleted": len(subscriber_churn.idle_intervals),
        "handler repeats": sum(flow.duplicate_count for flow in flows),
        "falsely green": round(verdicts.get_max_false_green_seconds(), 1),
    }
    summary["falsely green for plain actors"] = round(plain_actors.get_max_false_green_seconds(), 1)
    sample_count = verdicts.verdict_counts.total()
    summary["percent of verdicts"] = {
        verdict: round(100 * count / sample_count) for verdict, count in verdicts.verdict_counts.most_common(6)
    }
    return json.dumps(
        {"rounds": len(gaps), "workers stopped": len(churn.stopped_ids), **summary, "faults": fault_counts}
    )
