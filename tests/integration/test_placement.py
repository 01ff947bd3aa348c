"""Tests the placement watch on real Dapr with either authority: as one process, as an HA set, and during a switch."""

import asyncio
import os
import socket
from contextlib import aclosing
from pathlib import Path

import pytest

from dapr_keepalive.core.errors import SignalError
from dapr_keepalive.demo.cluster import find_dapr_program, send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from dapr_keepalive.signals.placement import PlacementWatch
from tests.rig.cluster import generate_ids
from tests.rig.scheduler import AUTHORITIES

WORKERS = generate_ids(60)
HA_ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
OLDER_DAPRS = sorted(path.parent for path in (Path.home() / ".dapr" / "bin").glob("*/daprd"))
NO_OLDER_DAPR = pytest.param(None, marks=pytest.mark.skip("needs an older Dapr in a directory under ~/.dapr/bin"))


def start_service(cluster, url):
    """Start a service with no probes and empty Touch replies, so that only the placement watch detects a join."""
    roster = cluster.write_file_roster(WORKERS, "PlainActor")
    service = cluster.start_service(**roster, KEEPALIVE_PLACEMENT_URL=url, KEEPALIVE_PROBE_SECONDS=0).wait_for_sweep()
    wait_until_all_active(cluster)
    wait_until(lambda: service.get_status()["signals"] == {"placement": None}, "the watch to work")
    return service


def wait_until_all_active(cluster):
    wait_until(lambda: cluster.get_active_ids() >= set(WORKERS), "every worker to be active")


def add_host_and_wait_for_heal(cluster):
    joined_host = cluster.add_host()
    wait_until(
        lambda: cluster.get_activity(joined_host)["active"] and cluster.get_active_ids() >= set(WORKERS),
        "the workers that moved",
    )
    return joined_host


def wait_for_cause(service, *causes):
    return wait_until(lambda: [each for each in service.list_incidents() if each["cause"] in causes], str(causes))[0]


@pytest.mark.parametrize("authority", AUTHORITIES)
def test_a_join_and_a_kill_are_detected_with_no_flag_and_an_empty_touch(create_cluster, authority):
    cluster = create_cluster(real=True, authority=authority).start(placement_flags=())
    service = start_service(cluster, cluster.metrics_url)
    joined_host = add_host_and_wait_for_heal(cluster)
    [incident] = service.get_status()["incidents"]
    # The Scheduler can count a new sidecar one poll before the table update that it causes.
    assert incident["cause"] in ("host_joined", "rebalanced") and incident["bound"] == "at_most"
    assert not service.get_status()["blind_spot"]
    cluster.kill_host(joined_host)
    wait_until_all_active(cluster)
    assert service.get_status()["totals"]["sweeps"].keys() == {"startup", "placement"}


@pytest.mark.parametrize("authority", AUTHORITIES)
def test_doctor_accepts_the_metrics_port_of_either_authority(create_cluster, authority):
    cluster = create_cluster(real=True, authority=authority).start()
    result = cluster.run_command(
        "doctor", **cluster.write_file_roster(["a"], "PlainActor"), KEEPALIVE_PLACEMENT_URL=cluster.metrics_url
    )
    assert result.returncode == 0 and "ok      signal        placement" in result.stdout, result.stdout


def test_with_no_watch_the_verdict_reports_that_joins_are_not_detected(create_cluster):
    cluster = create_cluster().start()
    service = cluster.start_service(**cluster.write_file_roster(["a"], "PlainActor")).wait_for_good_verdict()
    assert "Joins go unseen" in service.get_verdict()["detail"]


@pytest.mark.parametrize("authority", AUTHORITIES)
async def test_a_wrong_namespace_raises_a_signal_error(create_cluster, authority):
    cluster = create_cluster(real=True, authority=authority).start(hosts=0)
    with pytest.raises(SignalError, match="set NAMESPACE"):
        await anext(PlacementWatch([*cluster.metrics_url.split(","), cluster.placement_url], "shop").iter_hints())


async def test_a_scheduler_that_does_not_serve_placement_is_named(create_cluster):
    cluster = create_cluster(real=True, authority="scheduler")
    scheduler = cluster.start_scheduler()
    wait_until(
        lambda: b"etcd_server" in send_http_request(scheduler.metrics_port, "GET", "/")[1], "the Scheduler's metrics"
    )
    with pytest.raises(SignalError, match="does not serve placement"):
        await anext(PlacementWatch([scheduler.metrics_urls], "default").iter_hints())


def start_placement_set(cluster):
    """Return the members by address, and their metrics port."""
    metrics_port, raft_port = allocate_port(), allocate_port()
    peers = ",".join(f"{address}={address}:{raft_port}" for address in HA_ADDRESSES)
    members = {
        address: cluster.start_process(
            "placement",
            [
                *(find_dapr_program("placement"), f"--id={address}", f"--initial-cluster={peers}"),
                *(
                    f"--port={cluster.placement_port}",
                    f"--healthz-port={allocate_port()}",
                    f"--metrics-port={metrics_port}",
                ),
                *(f"--{name}listen-address={address}" for name in ("", "healthz-", "metrics-")),
            ],
        )
        for address in HA_ADDRESSES
    }
    addresses = ",".join(f"{address}:{cluster.placement_port}" for address in HA_ADDRESSES)
    cluster.sidecar_flags.append(f"--placement-host-address={addresses}")
    return members, metrics_port


@pytest.mark.parametrize("authority", AUTHORITIES)
async def test_an_ha_set_behind_one_name_is_followed_through_a_change_of_leader(create_cluster, monkeypatch, authority):
    cluster = create_cluster(real=True, authority=authority)
    if authority == "scheduler":
        scheduler = cluster.start_scheduler("--placement-enabled", addresses=HA_ADDRESSES)
        members, metrics_port = scheduler.members, scheduler.metrics_port
    else:
        members, metrics_port = start_placement_set(cluster.local_cluster)
    cluster.add_host()
    original_getaddrinfo = socket.getaddrinfo

    def resolve_ha_name(host, *arguments, **options):
        hosts = HA_ADDRESSES if host == "placement.test" else [host]
        return [entry for each in hosts for entry in original_getaddrinfo(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_ha_name)
    watch = PlacementWatch([f"http://placement.test:{metrics_port}"], "default")

    async def poll_once():
        causes = set()
        async with aclosing(watch.iter_hints()) as hints:
            while hint := await anext(hints):
                causes.add(hint.cause)
        return causes

    async def add_host_and_poll():
        await asyncio.to_thread(cluster.add_host)
        return await poll_once()

    assert not await poll_once() and await add_host_and_poll() == {"host_joined"}
    leader = watch._leader.address
    follower = next(address for address in HA_ADDRESSES if address != leader)
    with pytest.raises(SignalError, match="not the leader"):
        await anext(PlacementWatch([f"http://{follower}:{metrics_port}"], "default").iter_hints())
    members[leader].kill()
    for host in cluster.hosts:
        wait_until(
            lambda h=host: h.sidecar.send_request("POST", "actors/PlainActor/a/method/Touch")[0] == 200, "a leader", 90
        )
        host.wait_until_ready()
    assert await poll_once() == {"leader_changed"} and "host_joined" in await add_host_and_poll()


def test_workers_heal_after_the_schedulers_leader_is_killed(create_cluster):
    cluster = create_cluster(real=True, authority="scheduler")
    scheduler = cluster.start_scheduler("--placement-enabled", addresses=HA_ADDRESSES)
    cluster.add_host()
    cluster.client = cluster.local_cluster.add_client()
    service = start_service(cluster, scheduler.metrics_urls)
    scheduler.members[HA_ADDRESSES[0]].kill()  # The leader is the member with the lowest address.
    wait_until(
        lambda: min(cluster.get_activity()["activations"].values()) >= 2, "every worker to be activated again", 90
    )
    service.wait_for_good_verdict()
    add_host_and_wait_for_heal(cluster)
    assert "timer" not in service.get_status()["totals"]["sweeps"]


def test_the_same_setting_follows_a_switch_to_the_scheduler_and_back(create_cluster):
    cluster = create_cluster(real=True, authority="scheduler")
    cluster.authority = "placement"
    cluster.start_scheduler("--placement-enabled")
    cluster.start(placement_flags=())
    service = start_service(cluster, cluster.metrics_url)

    def read_scheduler_metrics():
        return send_http_request(cluster.scheduler.metrics_port, "GET", "/")[1]

    for switch, leader_value in ((cluster.placement.kill, b"1"), (cluster.placement.start, b"0")):
        deactivation_count = sum(cluster.get_activity()["deactivations"].values())
        switch()
        wait_until(
            lambda value=leader_value: b"placement_leader " + value in read_scheduler_metrics(), "the switch", 90
        )
        wait_until(
            lambda count=deactivation_count: sum(cluster.get_activity()["deactivations"].values()) > count, "the loss"
        )
        wait_until_all_active(cluster)
        service.wait_for_good_verdict()
        add_host_and_wait_for_heal(cluster)
    wait_for_cause(service, "contact_lost", "leader_changed")
    assert "timer" not in service.get_status()["totals"]["sweeps"]


@pytest.mark.wide
@pytest.mark.parametrize("url_attribute", ["metrics_url", "placement_url"])
@pytest.mark.parametrize("directory", OLDER_DAPRS or [NO_OLDER_DAPR], ids=lambda path: path and path.name)
def test_on_an_older_dapr_a_join_a_kill_and_an_outage_are_healed(create_cluster, monkeypatch, directory, url_attribute):
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    cluster = create_cluster(real=True).start()
    assert directory.name.encode() in send_http_request(cluster.client.http_port, "GET", "/v1.0/metadata")[1]
    service = start_service(cluster, getattr(cluster, url_attribute))
    joined_host = add_host_and_wait_for_heal(cluster)
    wait_for_cause(service, "host_joined")
    cluster.kill_host(joined_host)
    wait_until_all_active(cluster)
    cluster.kill_host(cluster.hosts[0])
    wait_until(lambda: service.send_poke() and service.get_status()["types"][0]["parked"], "the type to be parked")
    assert service.get_status()["types"][0]["parked"]["reason"] == "no_host"
    cluster.restart_host(cluster.hosts[0])
    wait_until_all_active(cluster)
    wait_until(service.is_ready, "readiness")
