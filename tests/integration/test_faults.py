"""Injects each fault on real Dapr and Redis, first without the service and then with it."""

import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import generate_ids

WORKERS = generate_ids(50)
HOST_ENV = {"NOTICES": "notices/keepalive", "DEAF_WHEN_DEACTIVATED": 1}


def kill_host(cluster):
    cluster.kill_host(cluster.hosts[0])
    time.sleep(2)
    cluster.restart_host(cluster.hosts[0])


def restart_app(cluster):
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()


def add_host(cluster):
    cluster.add_host(**HOST_ENV)


def restart_placement(cluster):
    cluster.placement.kill()
    wait_until(lambda: not cluster.count_streams(), "the actors to be halted")
    cluster.placement.start()
    cluster.hosts[0].wait_until_ready()
    cluster.client.wait_for_placement()


def assert_workers_stay_deaf(cluster):
    wait_until(lambda: len(cluster.count_streams()) < len(WORKERS), "workers to be lost")
    time.sleep(0.5)
    deaf_ids = set(WORKERS) - set(cluster.count_streams())
    for name in deaf_ids:
        cluster.publish_message(name, "anyone there?")
    time.sleep(1.5)
    assert deaf_ids and not deaf_ids & set(cluster.count_streams())
    assert not any(
        name in cluster.get_activity(host)["handled"] for host in cluster.list_live_hosts() for name in deaf_ids
    )


@pytest.mark.parametrize(
    ("fault", "signals"),
    [
        (kill_host, {"KEEPALIVE_TOUCH_METHOD": "Ping"}),
        (restart_app, {}),
        (restart_placement, {}),
        (add_host, {"KEEPALIVE_NOTICES": "notices/keepalive", "KEEPALIVE_PROBE_SECONDS": 0}),
        (add_host, {"KEEPALIVE_PLACEMENT_URL": True, "KEEPALIVE_PROBE_SECONDS": 0, "KEEPALIVE_TOUCH_METHOD": "Ping"}),
    ],
    ids=["host killed", "app restarts", "placement restarts", "join, by notice", "join, by placement"],
)
def test_a_fault_leaves_workers_deaf_until_the_service_runs_and_then_a_signal_heals_it(
    cluster_on_redis, fault, signals
):
    cluster = cluster_on_redis.start(**HOST_ENV)
    cluster.start_workers(WORKERS)
    fault(cluster)
    assert_workers_stay_deaf(cluster)

    placement_env = {"KEEPALIVE_PLACEMENT_URL": cluster.placement_url} if "KEEPALIVE_PLACEMENT_URL" in signals else {}
    service = cluster.start_service(**cluster.kit_roster, **signals | placement_env).wait_for_sweep()
    cluster.wait_until_listening(WORKERS)
    service.wait_until_settled()

    fault(cluster)
    if fault is add_host:
        wait_until(lambda: cluster.get_activity(cluster.hosts[-1])["activations"], "workers on the new host")
    cluster.wait_until_listening(WORKERS)
    assert "timer" not in service.get_status()["totals"]["sweeps"]


def test_the_idle_timeout_deactivates_workers_unless_the_sweep_interval_is_shorter(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(IDLE_SECONDS=3, DEAF_WHEN_DEACTIVATED=1)
    worker_ids = cluster.start_workers(generate_ids(5))
    wait_until(lambda: not cluster.count_streams(), "the idle timeout")

    cluster.start_service(
        interval=1, **cluster.write_file_roster(worker_ids), KEEPALIVE_PROBE_SECONDS=0
    ).wait_for_sweep()
    cluster.start_workers(["control"])
    wait_until(lambda: "control" in cluster.get_activity()["deactivations"], "the control actor's idle timeout")
    time.sleep(1)
    cluster.wait_until_listening(worker_ids)
    assert cluster.get_activity()["deactivations"] == dict.fromkeys([*worker_ids, "control"], 1)


def test_the_roster_is_retained_while_redis_is_down(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    service = cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    cluster.redis.process.kill()
    report = service.send_poke()
    assert (report["touched"], report["roster_fresh"], service.is_ready()) == (50, False, False)

    restart_app(cluster)
    wait_until(lambda: service.count_workers("failing"), "the self-heal to fail without its store")
    assert not cluster.count_streams()
    cluster.redis.start()
    cluster.wait_until_listening(WORKERS, timeout=90)
    wait_until(service.is_ready, "readiness")


def test_a_store_outage_is_reported_without_a_poke(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(generate_ids(3))
    service = cluster.start_service(**cluster.kit_roster, KEEPALIVE_REFRESH_SECONDS=1).wait_for_sweep()
    wait_until(lambda: service.get_status()["verdict"]["level"] == "good", "a good verdict")
    cluster.redis.process.kill()
    wait_until(lambda: not service.is_ready(), "the service not to be ready")
    verdict = service.get_status()["verdict"]
    assert verdict["level"] != "good" and cluster.redis.url in verdict["detail"]


def test_workers_that_started_since_the_last_load_are_healed(cluster_on_redis):
    cluster = cluster_on_redis.start(hosts=2)
    cluster.start_workers(["known"])
    service = cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    cluster.start_workers(generate_ids(20))
    [host_to_kill] = (host for host in cluster.hosts if "known" not in cluster.count_streams(host))
    lost_count = len(cluster.count_streams(host_to_kill))
    cluster.kill_host(host_to_kill)
    cluster.wait_until_listening(["known", *generate_ids(20)])
    assert service.get_status()["totals"]["sweeps"].keys().isdisjoint({"timer", "poke"})
    wait_until(lambda: sum(each["workers"] for each in service.get_status()["incidents"]) == lost_count, "an incident")


def test_a_loss_while_the_services_sidecar_was_down_is_healed_when_it_restarts(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    service = cluster.start_service(**cluster.kit_roster, KEEPALIVE_PROBE_SECONDS=0).wait_for_sweep()
    cluster.client.process.kill()
    wait_until(lambda: not service.is_ready(), "the loss of contact to be reported")
    restart_app(cluster)
    assert not cluster.count_streams()
    cluster.client.process.start()
    cluster.client.wait_for_placement()
    cluster.wait_until_listening(WORKERS)
    assert wait_until(service.is_ready, "readiness")


def test_with_api_tokens_only_the_correct_token_heals_workers(create_cluster):
    cluster = create_cluster(real=True, store="redis", token="right-token-7f3a").start()
    cluster.start_workers(WORKERS)
    restart_app(cluster)
    rejected_sweep = cluster.run_command("sweep", **cluster.kit_roster, DAPR_API_TOKEN="wrong-token-9c1e")
    assert rejected_sweep.returncode == 1 and "DAPR_API_TOKEN" in rejected_sweep.stdout and not cluster.count_streams()

    service = cluster.start_service(**cluster.kit_roster, KEEPALIVE_NOTICES="notices/keepalive")
    cluster.wait_until_listening(WORKERS)
    wait_until(lambda: not any(service.get_status()["signals"].values()), "the signals to start")
    assert "-token-" not in rejected_sweep.stdout + rejected_sweep.stderr + service.process.log_path.read_text() + str(
        service.get_status()
    )


def test_records_under_another_app_id_need_the_second_component(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    cluster.save_state({"workers": WORKERS} | {f"worker:{name}": {"status": "running"} for name in WORKERS})
    restart_app(cluster)
    status, body = cluster.start_service().send_request("POST", "/admin/poke")
    assert status == 503 and "keyPrefix" in body["detail"] and not cluster.count_streams()

    cluster.start_service(KEEPALIVE_ROSTER="dapr://app-records/workers")
    cluster.wait_until_listening(WORKERS)


def test_touches_continue_and_prove_contact_when_an_allow_list_blocks_the_metadata(create_cluster):
    cluster = create_cluster(real=True).start()
    cluster.local_cluster.update_configuration(
        {"api": {"allowed": [{"name": "actors", "version": "v1.0", "protocol": "http"}]}}
    )
    cluster.client = cluster.local_cluster.add_client()
    tokenless_service = cluster.start_service(**cluster.write_file_roster(["a"], "PlainActor"))
    wait_until(tokenless_service.is_ready, "readiness")
    status, reply = tokenless_service.send_request("GET", "/admin/status")
    assert status == 403 and "allow-list" in reply["detail"] and "KEEPALIVE_ADMIN_TOKEN" in reply["detail"]
    service = cluster.start_service(**cluster.write_file_roster(["a"], "PlainActor"), KEEPALIVE_ADMIN_TOKEN="s3cret")
    wait_until(service.is_ready, "readiness")
    assert "hides" in service.get_status()["contact"]["detail"] and cluster.get_activity()["touches"]["a"]


def test_a_notice_reaches_every_replica_even_if_it_is_not_a_cloud_event(cluster_on_redis):
    cluster = cluster_on_redis.start()
    settings = cluster.write_file_roster(["a"], "PlainActor") | {"KEEPALIVE_NOTICES": "notices/keepalive"}
    other_sidecar = cluster.local_cluster.add_client()
    replicas = [cluster.start_service(**settings), cluster.start_service(**settings, **other_sidecar.env)]
    for replica in replicas:
        wait_until(lambda r=replica: r.is_ready() and not r.get_status()["signals"]["notice"], "the subscription")
    cluster.redis.client.xadd("keepalive", {"data": "deployed"})
    for replica in replicas:
        assert wait_until(lambda r=replica: r.get_status()["totals"]["sweeps"].get("notice"), "a sweep") == 1
