"""Tests the admin routes that inspect and change kit workers. The evidence is the store, the sidecar and the host."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote, urlencode

import jsonschema
import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids
from tests.rig.fleet import (
    create_failed_messages,
    find_traces,
    list_failed_values,
    list_running_ids,
    read_record_statuses,
    start_operated_service,
    wait_for_failed_count,
)

WORKERS = "/admin/workers/WorkerActor"
TYPE = "/admin/types/WorkerActor"


def get_reply(service, method, path, **parameters):
    status, reply = service.send_request(method, f"{path}?{urlencode(parameters, doseq=True)}")
    assert status == 200, reply
    return reply


def list_states(service):
    return {name: "paused" if each["paused"] else each["state"] for name, each in service.list_workers().items()}


@contextmanager
def hold_turn(cluster, actor_id):
    with ThreadPoolExecutor() as pool:
        pool.submit(cluster.call_actor, actor_id, "Hold")
        wait_until(lambda: cluster.get_activity()["holding"].get(actor_id), "the turn to be held")
        try:
            yield
        finally:
            cluster.release_held_calls()


def test_a_worker_is_started_inspected_stopped_and_deleted_and_each_change_is_logged(dapr_or_stand_in):
    cluster, name = dapr_or_stand_in.start(MAX_ATTEMPTS=1), "a b+é&id=x"
    service, path = start_operated_service(cluster), f"{WORKERS}/{quote(name, safe='')}"
    config = b'{"account": 12345678901234567890123, "since": "2024-01-01T00:00:00Z", "key": "c0nfidential"}'
    status, body = send_http_request(service.port, "POST", f"{path}/start?create=true", config, **service.headers)
    assert status == 200 and json.loads(body).items() >= {"id": name, "running": True, "listening": True}.items()
    assert cluster.count_streams() == {name: 1} and cluster.get_activity()["configs"][name] == json.loads(config)

    create_failed_messages(cluster, {name: ["one"]})
    worker = get_reply(service, "GET", path)
    assert (worker["state"], worker["kit"], worker["backlog"]["failed"]) == ("listening", True, 1)
    assert worker["topics"] == [{"pubsub": "pubsub", "name": f"to-{name}", "fanout": False, "match": None}]
    assert worker["host"] == cluster.get_reply(name)["host"] and "this handler is broken" in worker["last_error"]
    assert "c0nfidential" not in json.dumps(worker)
    assert get_reply(service, "GET", path, config="true")["config"] == json.loads(config)

    assert get_reply(service, "POST", f"{path}/stop").items() >= {"running": False, "failed": 1}.items()
    assert read_record_statuses(cluster) == {name: "stopped"} and not cluster.count_streams()
    assert list_states(service) == {name: "stopped"} and get_reply(service, "GET", path)["state"] == "stopped"

    get_reply(service, "DELETE", path)
    assert not read_record_statuses(cluster) and not service.list_workers()
    assert service.send_request("GET", path)[0] == 404
    changes = [(line["action"], line["id"]) for line in service.read_logs("worker changed")]
    assert changes == [("start", name), ("stop", name), ("stop", name), ("delete", name)]
    assert "c0nfidential" not in service.process.log_path.read_text()


def test_failed_messages_are_listed_retried_and_discarded_by_key_worker_type_and_fleet(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["a", "b", "c", "d", "healthy"])
    service = start_operated_service(cluster)
    create_failed_messages(cluster, {"a": ["a1", "a2", "a3"], "b": ["b1"], "c": ["c1"], "d": ["d1"]})
    cluster.get_reply("d", "Stop")
    wait_until(lambda: list_states(service)["d"] == "stopped", "the Stop to be seen")
    wait_for_failed_count(service, 6)

    listing = get_reply(service, "GET", "/admin/failed")
    assert [(each["id"], each["failed"]) for each in listing["workers"]] == [("a", 3), ("b", 1), ("c", 1), ("d", 1)]
    assert (listing["shard"], listing["failures"], listing["warnings"]) == ("0/1", [], [])
    assert [each["id"] for each in get_reply(service, "GET", "/admin/failed", offset=1, limit=2)["workers"]] == [
        "b",
        "c",
    ]
    keys = {json.loads(message["preview"]): message["key"] for message in listing["workers"][0]["messages"]}
    [selected] = get_reply(service, "GET", "/admin/failed", type="WorkerActor", id="a", key=keys["a2"])["workers"]
    assert [(each["preview"], each["error"]) for each in selected["messages"]] == [
        ('"a2"', "RuntimeError('this handler is broken')")
    ]

    report = get_reply(service, "POST", "/admin/failed/discard", type="WorkerActor", id="a", key=keys["a1"])
    assert (report["messages"], report["messages_left"]) == (1, 2)
    get_reply(service, "POST", "/admin/failed/retry", type="WorkerActor", id="a", key=keys["a3"])
    get_reply(service, "POST", "/admin/failed/discard", type="WorkerActor", id="b")
    assert (list_failed_values(cluster, "a"), list_failed_values(cluster, "b")) == (["a2"], [])
    report = get_reply(service, "POST", "/admin/failed/retry", type="WorkerActor")
    assert (report["changed"], report["messages"], report["failures"]) == (3, 3, [])
    wait_until(lambda: len(cluster.handled_log.read_entries()) == 3, "the retried messages to be handled")
    assert sorted(value for _, value, _ in cluster.handled_log.read_entries()) == ["a2", "a3", "c1"]
    assert service.list_workers()["d"]["backlog"].items() >= {"waiting": 1, "failed": 0}.items()
    wait_for_failed_count(service, 0)

    create_failed_messages(cluster, {"b": ["b2"], "c": ["c2"]})
    wait_for_failed_count(service, 2)
    assert get_reply(service, "POST", "/admin/failed/discard", all="true")["messages"] == 2
    assert list_failed_values(cluster, "b") == list_failed_values(cluster, "c") == []
    assert service.read_logs("worker changed")[0].items() >= {"keys": [keys["a1"]], "messages": 1}.items()


def test_bad_input_is_refused_with_its_name_and_changes_nothing(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["a"])
    create_failed_messages(cluster, {"a": ["one"]})
    service = start_operated_service(cluster)
    [message] = cluster.get_reply("a", "KeepaliveFailed")["messages"]
    worker_a = "type=WorkerActor&id=a"
    for method, path, body, expected_status, expected_text in [
        ("GET", f"{WORKERS}/mistyped", None, 404, "mistyped"),
        ("POST", f"{WORKERS}/mistyped/start", None, 404, "create=true"),
        ("POST", f"{WORKERS}/mistyped/start", b"{}", 404, "mistyped"),
        ("POST", f"{WORKERS}/mistyped/stop", None, 404, "mistyped"),
        ("DELETE", f"{WORKERS}/mistyped", None, 404, "mistyped"),
        ("POST", f"{WORKERS}/mistyped%25/start", None, 404, "cannot address"),
        ("GET", "/admin/failed?type=WorkerActor&id=mistyped", None, 404, "mistyped"),
        ("POST", "/admin/failed/retry?type=WorkerActor&id=mistyped", None, 404, "mistyped"),
        ("POST", "/admin/failed/discard?type=WorkerActor&id=mistyped&key=1", None, 404, "no such worker"),
        ("GET", f"/admin/failed?{worker_a}&key=wrong-key", None, 404, "wrong-key"),
        ("POST", f"/admin/failed/discard?{worker_a}&key={message['key']}&key=wrong-key", None, 404, "wrong-key"),
        ("POST", "/admin/types/mistyped/pause", None, 404, "mistyped"),
        ("POST", "/admin/workers/mistyped/a/start", None, 404, "mistyped"),
        ("POST", f"{TYPE}/pause?id=a", None, 400, "'id'"),
        ("POST", f"{TYPE}/delete", None, 422, "action"),
        ("POST", "/admin/failed/discard", None, 400, "needs a selection"),
        ("POST", "/admin/failed/discard?all=false", None, 400, "needs a selection"),
        ("POST", "/admin/failed/discard?type=", None, 422, "type"),
        ("POST", "/admin/failed/discard?type=WorkerActor&id=", None, 422, "id"),
        ("POST", f"/admin/failed/discard?{worker_a}&key=", None, 422, "key"),
        ("POST", f"/admin/failed/discard?{worker_a}&keys=1", None, 422, "keys"),
        ("POST", "/admin/failed/discard?type=WorkerActor&key=1", None, 422, "key needs"),
        ("POST", "/admin/failed/discard?all=true&id=a", None, 422, "id needs"),
        ("POST", f"/admin/failed/discard?{worker_a}", b'{"keys": ["1"]}', 400, "no body"),
        ("POST", f"{WORKERS}/mistyped/start", b"{not json", 400, "not JSON"),
        ("POST", f"{WORKERS}/mistyped/start?create=true", b'"%s"' % (b"x" * 100_000), 502, "64 KiB"),
        ("POST", f"{WORKERS}/mistyped/start?create=true", b'"refuse"', 502, "ValueError: the worker refuses"),
    ]:
        status, reply = send_http_request(service.port, method, path, body, **service.headers)
        assert status == expected_status and expected_text in str(json.loads(reply)["detail"]), (path, reply)
    assert list_failed_values(cluster, "a") == ["one"] and read_record_statuses(cluster) == {"a": "running"}
    assert not find_traces(cluster, "mistyped") and not service.read_logs("worker changed")


@pytest.mark.parametrize("roster", ["index", "store", "file"])
def test_resume_starts_exactly_the_paused_workers_after_a_restart_of_the_service(kit_cluster, roster):
    cluster = kit_cluster
    ids = sorted(cluster.start_workers(generate_ids(30)))
    cluster.start_workers(["resting"])
    cluster.get_reply("resting", "Stop")
    env = {"index": {}, "store": cluster.kit_roster, "file": cluster.write_file_roster([*ids, "resting"])}[roster]
    service = start_operated_service(cluster, **env)

    report = get_reply(service, "POST", f"{TYPE}/pause")
    assert (report["changed"], report["failures"]) == (30, [])
    assert not list_running_ids(cluster) and not cluster.count_streams()
    expected_states = dict.fromkeys(ids, "paused") | {"resting": "stopped"}
    wait_until(lambda: list_states(service) == expected_states, "the workers to be listed as paused")
    assert get_reply(service, "POST", f"{TYPE}/pause")["changed"] == 0

    service.process.restart()
    wait_until(lambda: list_states(service) == expected_states, "a new process to list them")
    assert get_reply(service, "GET", "/admin/workers", paused="true")["total"] == 30
    assert service.get_verdict()["headline"] == "30 workers of WorkerActor paused"
    cluster.get_reply("w7", "Stop")
    assert get_reply(service, "POST", f"{TYPE}/resume")["changed"] == 29
    ids.remove("w7")
    assert list_running_ids(cluster) == ids
    cluster.wait_until_listening(ids)
    wait_until(lambda: service.count_workers("listening") == 29, "the workers to be watched again")

    assert get_reply(service, "POST", f"{TYPE}/start")["changed"] == 2 and len(list_running_ids(cluster)) == 31
    assert get_reply(service, "POST", f"{TYPE}/stop")["changed"] == 31 and not list_running_ids(cluster)
    assert get_reply(service, "POST", f"{TYPE}/resume")["workers"] == 0


def test_a_stopped_worker_is_listed_with_its_counts_and_gets_no_touch(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["off", "on"])
    create_failed_messages(cluster, {"off": ["one", "two", "three"]})
    cluster.get_reply("off", "Stop")
    key = cluster.get_reply("off", "KeepaliveFailed")["messages"][0]["key"]
    cluster.get_reply("off", "KeepaliveRetry", {"keys": [key]})
    service = start_operated_service(cluster, KEEPALIVE_REFRESH_SECONDS=1)
    wait_for_failed_count(service, 2)
    [worker] = get_reply(service, "GET", "/admin/workers", state="stopped")["workers"]
    assert (worker["id"], worker["backlog"]["waiting"], worker["backlog"]["failed"]) == ("off", 1, 2)
    verdict = service.get_verdict()
    assert verdict["level"] == "unsure" and "1 message waiting for stopped workers" in verdict["detail"]
    assert service.send_poke()["workers"] == 1 and "off" not in cluster.get_activity()["touches"]

    cluster.get_reply("off", "Delete")
    wait_until(lambda: list(service.list_workers()) == ["on"], "the deleted worker to leave the list")
    service.wait_for_good_verdict()


def test_a_busy_worker_is_reported_gets_one_open_call_and_does_not_delay_the_others(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["busy", "a", "b"])
    service = start_operated_service(cluster, KEEPALIVE_TOUCH_TIMEOUT_SECONDS=1, KEEPALIVE_PROBE_SECONDS=0)
    with hold_turn(cluster, "busy"):
        assert "no answer within 1 s" in get_reply(service, "GET", f"{WORKERS}/busy")["call_error"]
        assert service.send_request("GET", "/admin/failed?type=WorkerActor&id=busy")[0] == 504
        for expected_count in (2, 0):
            report = get_reply(service, "POST", f"{TYPE}/pause")
            [failure] = report["failures"]
            assert (report["changed"], failure["id"], failure["reason"]) == (expected_count, "busy", "timeout")
        status, reply = service.send_request("POST", f"{WORKERS}/busy/stop")
        assert status == 504 and "was not sent" in reply["detail"]
        assert list_running_ids(cluster) == ["busy"]
    wait_until(lambda: list_states(service) == dict.fromkeys(["a", "b", "busy"], "paused"), "the late reply")
    assert not list_running_ids(cluster)
    assert [line["action"] for line in service.read_logs("worker changed") if line["id"] == "busy"] == ["pause"]


def test_bulk_work_keeps_to_the_rate_limit_streams_its_progress_and_excludes_a_second_job(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(generate_ids(30))
    service = start_operated_service(cluster, KEEPALIVE_MAX_TOUCHES_PER_SECOND=10)
    with ThreadPoolExecutor() as pool:
        started_at = time.monotonic()
        request = pool.submit(send_http_request, service.port, "POST", f"{TYPE}/pause?progress=true", **service.headers)
        wait_until(lambda: len(list_running_ids(cluster)) < 30, "the first pause")
        status, reply = service.send_request("POST", f"{TYPE}/resume")
        assert status == 409 and "pause of WorkerActor is in progress" in reply["detail"]
        *progress, report = map(json.loads, request.result()[1].splitlines())
    assert time.monotonic() - started_at >= 2.9, "30 calls cannot take less at 10 a second"
    counts = [line["done"] for line in progress]
    assert counts == sorted(counts) and any(0 < count < 30 for count in counts) and report["changed"] == 30


def test_bulk_work_covers_only_its_shard_and_says_so(kit_cluster):
    cluster = kit_cluster
    ids = cluster.start_workers(generate_ids(20))
    first, second = (start_operated_service(cluster, KEEPALIVE_SHARD=f"{number}/2") for number in range(2))
    first_ids, second_ids = sorted(first.list_workers()), sorted(second.list_workers())
    report = get_reply(first, "POST", f"{TYPE}/pause")
    assert (report["shard"], report["changed"]) == ("0/2", len(first_ids))
    assert list_running_ids(cluster) == second_ids and sorted(first_ids + second_ids) == sorted(ids)
    assert get_reply(second, "POST", f"{TYPE}/resume")["workers"] == 0
    get_reply(first, "POST", f"{WORKERS}/{second_ids[0]}/stop")
    assert list_running_ids(cluster) == second_ids[1:] and sorted(first.list_workers()) == first_ids


def test_an_actor_without_the_kit_is_described_but_never_changed(kit_cluster):
    cluster = kit_cluster
    service = start_operated_service(cluster, **cluster.write_file_roster(["plain"], "PlainActor"))
    cluster.set_fault_settings(raise_on_touch={"plain": True})
    service.send_poke()
    cluster.set_fault_settings(raise_on_touch={})
    service.send_poke()
    worker = get_reply(service, "GET", "/admin/workers/PlainActor/plain")
    assert (worker["state"], worker["kit"], worker["topics"]) == ("reached", False, None)
    assert [failure["reason"] for failure in worker["recent_failures"]] == ["actor_error"]
    status, reply = service.send_request("DELETE", "/admin/workers/PlainActor/plain")
    assert status == 409 and "PlainActor does not use the kit" in reply["detail"]
    assert service.send_request("GET", "/admin/workers/PlainActor/nobody")[0] == 404
    assert list(cluster.get_activity()["activations"]) == ["plain"]


def test_a_host_with_the_released_kit_is_kept_alive_and_a_command_says_why_it_changes_nothing(create_cluster):
    cluster = create_cluster(real=True)
    if not (release_env := cluster.unpack_release("0.2.0")):
        pytest.skip("needs the commit of release 0.2.0")
    cluster.start(command=APP_COMMAND, **release_env).start_workers(["a", "b"])
    service = start_operated_service(cluster)
    assert get_reply(service, "GET", f"{WORKERS}/a").items() >= {"kit": False, "state": "listening"}.items()
    for path in (f"{TYPE}/pause", f"{WORKERS}/a/stop", f"{WORKERS}/mistyped/stop"):
        status, reply = service.send_request("POST", path)
        assert status == 502 and "a recent enough version" in reply["detail"]
    assert read_record_statuses(cluster) == {"a": "running", "b": "running"}
    assert service.get_status()["verdict"]["level"] == "good"


def test_a_worker_of_another_shard_is_started_without_create(kit_cluster):
    kit_cluster.start_workers(ids := generate_ids(6))
    for actor_id in ids:
        kit_cluster.get_reply(actor_id, "Stop")
    service = start_operated_service(kit_cluster, KEEPALIVE_SHARD="0/1000")
    assert all(get_reply(service, "POST", f"{WORKERS}/{actor_id}/start")["listening"] for actor_id in ids)
    assert list_running_ids(kit_cluster) == sorted(ids)


def test_each_reply_matches_the_openapi_document(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["a"])
    create_failed_messages(cluster, {"a": ["one"]})
    service = start_operated_service(cluster)
    api, worker_route = service.send_request("GET", "/openapi.json")[1], "/admin/workers/{actor_type}/{actor_id}"
    for method, route, path in [
        ("GET", worker_route, f"{WORKERS}/a?config=true"),
        ("GET", worker_route, f"{WORKERS}/nobody"),
        ("GET", "/admin/failed", "/admin/failed"),
        ("POST", "/admin/failed/retry", "/admin/failed/retry"),
        ("POST", "/admin/failed/discard", "/admin/failed/discard"),
        ("POST", "/admin/types/{actor_type}/{action}", f"{TYPE}/pause"),
        ("GET", "/admin/workers", "/admin/workers"),
        ("GET", "/admin/status", "/admin/status"),
        ("POST", f"{worker_route}/start", f"{WORKERS}/a/start"),
        ("POST", f"{worker_route}/stop", f"{WORKERS}/a/stop"),
        ("DELETE", worker_route, f"{WORKERS}/a"),
    ]:
        status, reply = service.send_request(method, path)
        schema = api["paths"][route][method.lower()]["responses"][str(status)]["content"]["application/json"]["schema"]
        jsonschema.validate(reply, schema | {"components": api["components"]})
        assert reply.keys() == api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"].keys()


def test_listing_calls_only_the_workers_that_have_failed_messages(cluster):
    roster = cluster.write_file_roster([*generate_ids(5000), *generate_ids(130, "fail-")], "KitActor")
    service = start_operated_service(cluster, **roster)
    result = cluster.run_command("failed", "--json", **service.env)
    assert sorted(each["id"] for each in json.loads(result.stdout)["workers"]) == sorted(generate_ids(130, "fail-"))
    assert json.loads(send_http_request(cluster.client.http_port, "GET", "/calls")[1])["KeepaliveFailed"] == 130
    service.process.kill()
