"""Tests the kit's index, worker configuration and Delete against the contents of the state store."""

import json
import sqlite3
import sys
from contextlib import closing
from itertools import count

import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.sidecar.index import INDEX_SHARD_COUNT, LIST_STOPPED
from tests.integration.rosters.reading import read_ids, read_roster
from tests.rig.cluster import APP_COMMAND, generate_ids, map_in_parallel

KIT_INDEX = {"KEEPALIVE_ROSTER": "kit://WorkerActor"}
CONFIG = '{"big": 712345678901234567, "when": "2030-01-01T00:00:00Z", "é": [1.5]}'


def list_stored_keys(cluster, actor_id):
    with closing(sqlite3.connect(cluster.work_directory / "state.db")) as database:
        rows = database.execute("SELECT key FROM state WHERE key LIKE ?", [f"myapp||WorkerActor||{actor_id}||%"])
        return {key.rpartition("|")[2] for (key,) in rows}


def send_start(cluster, actor_id, body):
    return send_http_request(
        cluster.client.http_port, "POST", f"/v1.0/actors/WorkerActor/{actor_id}/method/Start", body
    )


def test_one_variable_keeps_workers_alive_with_their_configurations(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    ids = cluster.start_workers([*generate_ids(30), "orders eu", "zürich+1"])
    assert send_start(cluster, "w0", CONFIG.encode("utf-8-sig"))[0] == 200
    cluster.get_reply("w0", "Stop")
    assert read_ids(**cluster.build_service_env(**KIT_INDEX)) == set(ids) - {"w0"}
    cluster.get_reply("w0", "Start")
    cluster.start_service(**KIT_INDEX).wait_for_sweep()
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    wait_until(lambda: len(cluster.get_activity()["configs"]) == len(ids), "a call of `topics` on each worker")
    cluster.wait_until_listening(ids)
    assert cluster.get_activity()["configs"] == dict.fromkeys(ids) | {"w0": json.loads(CONFIG)}


def test_an_invalid_configuration_is_rejected_and_the_worker_is_unchanged(create_cluster):
    cluster = create_cluster().start()
    assert send_start(cluster, "a", b'{"v": 1}')[0] == 200
    errors_by_body = {
        b"{v: 2}": b"not JSON",
        b'"\xff"': b"not JSON",
        b"[" * 60_000: b"not JSON",
        b"1" * 70_000: b"over 64 KiB",
    }
    for body, expected_text in (errors_by_body | {b'"refuse"': b"refuses this"}).items():
        for actor_id in ("a", "never"):
            status, reply = send_start(cluster, actor_id, body)
            assert status == 500 and expected_text in reply
    cluster.wait_until_listening(["a"])
    assert cluster.get_reply("a", "Config") == {"v": 1} and not list_stored_keys(cluster, "never")
    assert read_ids(**cluster.build_service_env(**KIT_INDEX)) == {"a"}


def test_delete_removes_every_kit_key_and_the_id_can_be_reused(create_cluster):
    cluster = create_cluster(real=True).start(MAX_ATTEMPTS=1)
    send_start(cluster, "a", b'{"v": 1}')
    cluster.set_fault_settings(fail_first={"a": 1}, handler_seconds={"a": 0.4})
    for value in ("x" * 500_000, *range(30)):
        cluster.publish_message("a", value)
    wait_until(lambda: cluster.count_stored_messages("a") > 10, "an inbox")
    assert cluster.get_reply("a")["failed"] == 1
    reply = cluster.get_reply("a", "Delete")
    assert (reply["running"], reply["waiting"], reply["failed"]) == (False, 0, 0)
    wait_until(lambda: not cluster.count_streams(), "the subscription to close")
    assert not list_stored_keys(cluster, "a") and not read_ids(**cluster.build_service_env(**KIT_INDEX))
    assert cluster.get_reply("a", "Delete")["running"] is False and not list_stored_keys(cluster, "a")

    cluster.start_workers(["a"])
    for value in "pqr":
        cluster.publish_message("a", value)
    wait_until(lambda: set("pqr") <= set(cluster.handled_log.list_values("a")), "new messages")
    assert cluster.get_reply("a", "Config") is None and 29 not in cluster.handled_log.list_values("a")


@pytest.mark.parametrize("method", ["Start", "Stop", "Delete"])
def test_a_running_worker_is_in_the_index_after_a_crash_at_any_write(create_cluster, method):
    cluster = create_cluster(real=True).start()
    host = cluster.hosts[0]
    for write_count in count():
        name = f"w{write_count}"
        if method != "Start":
            cluster.start_workers([name])
        cluster.set_fault_settings(die_after_writes=write_count)
        if cluster.call_actor(name, method)[0] == 200:
            break
        assert host.app.child.wait(10) == 1
        host.app.restart()
        host.wait_until_ready()
        running_ids = read_ids(**cluster.kit_roster)
        assert running_ids <= read_ids(**cluster.build_service_env(**KIT_INDEX))
        cluster.get_reply(name)
        assert running_ids == read_ids(**cluster.build_service_env(**KIT_INDEX)), (
            "a Touch must remove a stopped worker from the index"
        )
    assert write_count >= 3


def test_a_stale_leave_cannot_remove_a_worker_and_a_large_index_is_listed_completely(create_cluster):
    cluster, ids = create_cluster().start(), [name.ljust(1000, "<") for name in generate_ids(700)]

    def call_index(method, worker_ids, timestamp):
        assert (
            cluster.call_actor("0", method, {"ids": worker_ids, "at": timestamp}, "WorkerActorKeepaliveIndex")[0] == 200
        )

    call_index("Enter", ids, 20)
    call_index("Leave", ids[:100], 19)
    call_index("Leave", ids[100:200], 20)
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    assert read_ids(**cluster.build_service_env(**KIT_INDEX)) == {*ids[:100], *ids[200:]}


def test_an_index_loses_no_entry_when_it_moves_while_its_old_activation_remains(cluster_on_redis):
    cluster = cluster_on_redis.start(hosts=2)
    ids = cluster.start_workers(generate_ids(40, "before"))
    cluster.hosts[0].sidecar.process.kill()
    wait_until(
        lambda: not read_roster(**cluster.build_service_env(**KIT_INDEX)).summary.error, "the other host to take over"
    )
    ids += cluster.start_workers(generate_ids(40, "during"))
    cluster.hosts[0].sidecar.process.start()
    cluster.hosts[0].wait_until_ready()

    def start_worker(name):
        wait_until(lambda: cluster.call_actor(name, "Start")[0] == 200, "a Start")

    map_in_parallel(start_worker, later_ids := generate_ids(40, "after"))
    assert read_ids(**cluster.build_service_env(**KIT_INDEX)) == {*ids, *later_ids}


def test_a_worker_that_the_released_kit_started_enters_the_index_after_a_touch(create_cluster):
    cluster = create_cluster(real=True)
    if not (release := cluster.unpack_release()):
        pytest.skip("needs the git history")
    old_host = cluster.start(command=[sys.executable, "-m", "dapr_keepalive.demo.host"], **release).hosts[0]
    ids = cluster.start_workers(generate_ids(5))
    cluster.kill_host(old_host)
    cluster.add_host(INDEX_REVIEW_SECONDS=1)
    cluster.start_service(**cluster.kit_roster)
    wait_until(lambda: read_roster(**cluster.build_service_env(**KIT_INDEX)).ids == set(ids), "the index to fill")


@pytest.mark.parametrize("sampling", ["0", "1"])
def test_a_handler_publishes_in_the_trace_of_its_message(create_cluster, sampling):
    cluster = create_cluster(real=True)
    cluster.local_cluster.update_configuration({"tracing": {"samplingRate": sampling}})
    cluster.start()
    cluster.set_fault_settings(forward={"a": "to-b"}, record={"b": True})
    cluster.start_workers(["a", "b"])
    trace_ids = ["4bf92f3577b34da6a3ce929d0e0e4736", "5bf92f3577b34da6a3ce929d0e0e4737"]
    for trace_id in trace_ids:
        path = f"publish/pubsub/to-a?metadata.cloudevent.traceparent=00-{trace_id}-00f067aa0ba902b7-01"
        assert cluster.hosts[0].sidecar.send_request("POST", path, 1)[0] == 204
    wait_until(lambda: len(cluster.get_activity()["seen"].get("b", ())) == 2, "both messages to be forwarded")
    assert sorted(each["attributes"]["traceparent"][3:35] for each in cluster.get_activity()["seen"]["b"]) == trace_ids


def test_a_type_with_no_host_does_not_block_sweeps_of_another_type(create_cluster):
    cluster = create_cluster().start()
    cluster.start_workers(["a", "b"])
    service = cluster.start_service(KEEPALIVE_ROSTER="kit://Absent,WorkerActor").wait_for_sweep()
    status = service.get_status()
    assert status["ready"] and status["sweeps"][0]["report"]["touched"] == 2
    assert status["verdict"]["level"] == "unsure" and "the workers of Absent" in status["verdict"]["detail"]


def list_stopped_workers(cluster):
    replies = (
        cluster.call_actor(str(shard), LIST_STOPPED, {}, "WorkerActorKeepaliveIndex")[1]
        for shard in range(INDEX_SHARD_COUNT)
    )
    return {worker.pop("id"): worker for reply in replies for worker in json.loads(reply)["workers"]}


def test_an_index_from_the_released_kit_keeps_its_workers_and_gains_stopped_ones(create_cluster):
    cluster = create_cluster(real=True)
    if not (release := cluster.unpack_release("0.2.0")):
        pytest.skip("needs the git history")
    old_host = cluster.start(command=APP_COMMAND, **release).hosts[0]
    ids = cluster.start_workers(generate_ids(40))
    cluster.get_reply("w0", "Stop")
    cluster.kill_host(old_host)
    cluster.add_host(APP_COMMAND)
    assert read_ids(**cluster.build_service_env(**KIT_INDEX)) == set(ids[1:])

    for actor_id, method in [("w0", "Touch"), ("w1", "Stop"), ("w2", "KeepalivePause"), ("w3", "Delete")]:
        cluster.get_reply(actor_id, method)
    cluster.kill_host(cluster.hosts[-1])
    cluster.restart_host(cluster.hosts[-1])
    assert read_ids(**cluster.build_service_env(**KIT_INDEX)) == set(ids[4:])
    stopped = list_stopped_workers(cluster)
    assert {actor_id: stopped[actor_id]["paused"] for actor_id in stopped} == {"w0": False, "w1": False, "w2": True}


def test_only_a_paused_worker_is_resumed_and_an_unknown_id_leaves_nothing(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    for method in ("Stop", "KeepaliveFailed", "KeepaliveRetry", "KeepaliveDiscard"):
        assert cluster.get_reply("unknown", method)["missing"]
    for method in ("KeepaliveInspect", "KeepalivePause", "KeepaliveUnpause"):
        assert cluster.get_reply("unknown", method)["state"] == "missing"
    assert not cluster.redis.client.keys("myapp||*")

    ids = cluster.start_workers(["running", "stopped"])
    cluster.get_reply("stopped", "Stop")
    assert [cluster.get_reply(each, "KeepalivePause")["state"] for each in ids] == ["paused", "stopped"]
    assert [cluster.get_reply(each, "KeepaliveUnpause")["state"] for each in ids] == ["running", "stopped"]
    cluster.get_reply("stopped", "Delete")
    assert not list_stopped_workers(cluster)
