"""Tests on real Dapr and Redis that a changed or lost record leaves no worker unmonitored under a good verdict."""

import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.sidecar.index import INDEX_SHARD_COUNT
from tests.integration.rosters.reading import read_ids
from tests.rig.cluster import generate_ids

WORKERS = generate_ids(20)
KIT_INDEX = {"KEEPALIVE_ROSTER": "kit://WorkerActor"}
parametrize_roster = pytest.mark.parametrize("roster", ["index", "store"])


def start_service(cluster, roster):
    settings = KIT_INDEX if roster == "index" else cluster.kit_roster
    return cluster.start_service(**settings, KEEPALIVE_REFRESH_SECONDS=1).wait_for_good_verdict()


def restart_app(cluster):
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()


def delete_keys(cluster, pattern):
    assert cluster.redis.client.delete(*cluster.redis.client.keys(pattern))


def list_ids_without_record(service):
    workers = service.list_workers().values()
    return {worker["id"] for worker in workers if worker["trouble"] and worker["trouble"]["reason"] == "no_record"}


@parametrize_roster
def test_a_worker_that_is_stopped_and_started_between_two_loads_is_monitored_again(cluster_on_redis, roster):
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a"])
    service = cluster.start_service(**KIT_INDEX if roster == "index" else cluster.kit_roster).wait_for_good_verdict()
    cluster.get_reply("a", "Stop")
    wait_until(lambda: service.count_workers("stopped"), "a probe to find it stopped")
    cluster.get_reply("a", "Start")
    wait_until(lambda: service.count_workers("listening"), "the next refresh")
    restart_app(cluster)
    cluster.wait_until_listening(["a"])
    assert service.get_status()["totals"]["sweeps"].keys().isdisjoint({"timer", "poke"})


def test_workers_whose_index_entries_are_lost_are_reported_healed_and_reindexed(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    service = start_service(cluster, "index")
    delete_keys(cluster, f"myapp||WorkerActorKeepaliveIndex||[0-{INDEX_SHARD_COUNT // 2}]||*")
    lost_ids = set(WORKERS) - read_ids(**cluster.build_service_env(**KIT_INDEX))
    wait_until(lambda: f"lost {len(lost_ids)} running workers" in service.get_verdict()["headline"], "the verdict")
    assert set(service.get_status()["types"][0]["unlisted_ids"]) <= lost_ids

    restart_app(cluster)
    cluster.wait_until_listening(WORKERS)
    assert service.get_verdict()["level"] != "good"
    cluster.hosts[0].app.env["INDEX_REVIEW_SECONDS"] = "1"
    restart_app(cluster)
    wait_until(
        lambda: read_ids(**cluster.build_service_env(**KIT_INDEX)) == set(WORKERS), "the host to reindex its workers"
    )
    service.wait_for_good_verdict()


@parametrize_roster
def test_workers_are_reported_when_the_store_restarts_empty_and_then_the_app_restarts(cluster_on_redis, roster):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    service = start_service(cluster, roster)
    cluster.redis.client.flushall()
    restart_app(cluster)
    cluster.start_workers(["new"])
    wait_until(lambda: list_ids_without_record(service) == set(WORKERS), "each worker to be reported")
    assert service.get_verdict()["level"] == "bad"

    for actor_id, method in zip(WORKERS, ["Delete", "Delete", *["Start"] * 18], strict=True):
        cluster.get_reply(actor_id, method)
    service.wait_for_good_verdict()
    assert service.list_workers().keys() == {"new", *WORKERS[2:]}


def test_a_lost_record_is_still_reported_after_a_restart_of_the_service(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a", "b"])
    delete_keys(cluster, "myapp||WorkerActor||a||*")
    restart_app(cluster)
    for _ in range(2):
        service = cluster.start_service(**KIT_INDEX).wait_for_sweep()
        assert list_ids_without_record(service) == {"a"}
        service.process.kill()


@parametrize_roster
def test_workers_are_reported_when_a_deployment_changes_the_state_store(cluster_on_redis, roster):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    service = start_service(cluster, roster)
    cluster.edit_component("statestore", redisDB=1)
    old_host = cluster.hosts[0]
    cluster.kill_host(old_host)
    cluster.add_host()
    cluster.start_workers(["new"])
    wait_until(lambda: list_ids_without_record(service) == set(WORKERS), "each worker to be reported")
    assert service.get_verdict()["level"] == "bad" and cluster.count_streams().keys() == {"new"}


@parametrize_roster
def test_stop_and_delete_are_not_failures_even_if_the_app_restarts_before_the_next_load(cluster_on_redis, roster):
    cluster = cluster_on_redis.start()
    cluster.start_workers(WORKERS)
    service = cluster.start_service(**KIT_INDEX if roster == "index" else cluster.kit_roster).wait_for_good_verdict()
    for index, actor_id in enumerate(WORKERS):
        cluster.get_reply(actor_id, "Delete" if index % 2 else "Stop")
    restart_app(cluster)
    cluster.start_workers(["new"])
    expected_states = dict.fromkeys(WORKERS[::2], "stopped") | {"new": "listening"}
    wait_until(
        lambda: {name: worker["state"] for name, worker in service.list_workers().items()} == expected_states,
        "the service to list the stopped workers, and drop the deleted ones",
    )
    time.sleep(1)
    assert service.wait_for_good_verdict().get_status()["totals"]["touches"]["no_record"] == 0
