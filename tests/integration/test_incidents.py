"""Compares incidents on real Dapr with the activity that the hosts recorded."""

import json
import time

import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import generate_ids, pause_process, run_command
from tests.rig.scheduler import AUTHORITIES

WORKERS = generate_ids(24)


def start_service(cluster, method="Report", ids=WORKERS, **env):
    return cluster.start_service(
        **cluster.write_file_roster(ids, "PlainActor"), KEEPALIVE_TOUCH_METHOD=method, **env
    ).wait_until_settled()


def read_activation_times(host, since):
    return json.loads(send_http_request(host.port, "GET", f"/stamps?since={since}")[1])[0]


def get_host_name(host):
    return f"plain-{host.app.child.pid}"


@pytest.mark.parametrize("authority", [*AUTHORITIES, None])
def test_an_incident_matches_the_hosts_records_while_one_worker_keeps_failing(create_cluster, authority):
    cluster = create_cluster(real=True, authority=authority or "placement").start(hosts=2)
    service = start_service(cluster, KEEPALIVE_PLACEMENT_URL=cluster.metrics_url if authority else "off")
    killed_host, surviving_host = cluster.hosts
    broken_id, *healed_ids = cluster.get_activity(killed_host)["active"]
    cluster.set_fault_settings(surviving_host, raise_on_touch={broken_id: True})
    killed_at = time.time()
    cluster.kill_host(killed_host)
    wait_until(lambda: [each for each in service.list_incidents() if each["deaf_seconds"] > 12], "an open incident")

    [incident], activation_times = service.list_incidents(), read_activation_times(surviving_host, killed_at)
    heal_seconds = sorted(activation_times[actor_id] - killed_at for actor_id in healed_ids)
    assert (incident["cause"], incident["hosts"], incident["ended"]) == (
        "host_lost",
        [get_host_name(killed_host)],
        None,
    )
    assert (incident["healed_workers"], incident["failing_workers"]) == (len(healed_ids), 1)
    assert incident["slowest_heal_seconds"] == pytest.approx(heal_seconds[-1], abs=2.5)
    assert incident["median_deaf_seconds"] == pytest.approx(heal_seconds[len(heal_seconds) // 2], abs=2.5)
    text = run_command("status", f"--url=127.0.0.1:{service.port}").stdout
    assert f"{len(healed_ids)} healed in " in text and "and 1 still failing" in text
    assert [host["name"] for host in service.get_status()["types"][0]["by_host"]] == [get_host_name(surviving_host)]
    assert service.list_workers()[broken_id]["host"] is None

    cluster.set_fault_settings(surviving_host, raise_on_touch={})
    service.send_poke()
    [incident] = service.wait_until_settled().list_incidents()
    assert incident["ended"] and incident["healed_workers"] == incident["workers"] == len(healed_ids) + 1


@pytest.mark.parametrize("authority", AUTHORITIES)
def test_a_join_counts_exactly_the_workers_that_the_old_host_deactivated(create_cluster, authority):
    cluster = create_cluster(real=True, authority=authority).start()
    service = start_service(cluster, KEEPALIVE_PLACEMENT_URL=cluster.metrics_url)
    cluster.add_host()
    wait_until(lambda: [each for each in service.list_incidents() if each["ended"]], "an incident")
    [incident] = service.wait_until_settled().list_incidents()
    assert incident["cause"] in ("host_joined", "rebalanced") and incident["hosts"] == []
    assert incident["workers"] == incident["healed_workers"] == len(cluster.get_activity()["deactivations"])


@pytest.mark.parametrize("method", ["Report", "Touch"])
@pytest.mark.parametrize("pause_seconds", [2.5, 13])
def test_a_pause_of_the_services_own_sidecar_is_not_an_incident(create_cluster, method, pause_seconds):
    cluster = create_cluster(real=True).start()
    service = start_service(cluster, method)
    pause_process(cluster.client.process)
    time.sleep(pause_seconds)
    pause_process(cluster.client.process, False)
    time.sleep(2)
    assert not service.wait_until_settled().list_incidents() and not cluster.get_activity()["deactivations"]


def test_a_single_hung_worker_and_a_type_with_no_host_are_not_incidents(create_cluster):
    cluster = create_cluster(real=True).start()
    service = start_service(cluster, ids=["a"])
    cluster.set_fault_settings(touch_seconds={"a": 1000})
    cluster.write_file_roster(["a", {"id": "b", "actorType": "NeverHosted"}])
    wait_until(lambda: service.count_workers("failing") == 2, "both to fail")
    reasons = {actor_id: worker["trouble"]["reason"] for actor_id, worker in service.list_workers().items()}
    assert reasons == {"a": "timeout", "b": "no_host"} and not service.list_incidents()


def test_the_verdict_reports_both_a_store_outage_and_a_failing_worker(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a", "b"])
    cluster.set_fault_settings(raise_on_touch={"a": True})
    service = cluster.start_service(**cluster.kit_roster, KEEPALIVE_REFRESH_SECONDS=1).wait_for_sweep()
    cluster.redis.process.kill()
    wait_until(lambda: not service.is_ready(), "a load to fail")
    verdict = service.get_verdict()
    assert verdict["headline"] == "1 of 2 workers may be deaf" and cluster.redis.url in verdict["detail"]
