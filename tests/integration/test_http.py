"""Tests the HTTP routes of a `serve` process."""

import json
import resource
import socket
from contextlib import ExitStack
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.keeper.keeper import MAX_OPEN_SWEEPS
from tests.rig.cluster import COMMAND, generate_ids

SPECIAL_IDS = ["a b", "a+b", "naïve-工人", "007"]
ROSTER = [*generate_ids(5, "listen-"), *SPECIAL_IDS, "fail-1", "a/b", {"id": "idle", "status": "stopped"}]


@pytest.fixture(scope="module")
def service(cluster):
    service = cluster.start_service(**cluster.write_file_roster(ROSTER), KEEPALIVE_PROBE_SECONDS=0).wait_for_sweep()
    wait_until(service.is_ready, "readiness")
    return service


def query_workers(service, **query):
    page = service.send_request("GET", f"/admin/workers?{urlencode(query)}")[1]
    return page["total"], [worker["id"] for worker in page["workers"]]


def test_a_poke_returns_200_with_the_report_even_if_touches_fail(service):
    status, report = service.send_request("POST", "/admin/poke")
    assert status == 200
    assert report.items() >= {"workers": 11, "touched": 9, "failed": 2, "roster_fresh": True, "shard": "0/1"}.items()
    assert isinstance(report["duration_seconds"], float)
    assert {each["id"]: each["reason"] for each in report["failures"]} == {"fail-1": "actor_error", "a/b": "bad_id"}
    assert all(each["actor_type"] == "WorkerActor" and each["detail"] for each in report["failures"])


def test_a_poke_that_does_not_wait_returns_202_and_still_sweeps(service):
    initial_poke_count = service.get_status()["totals"]["sweeps"].get("poke", 0)
    assert service.send_request("POST", "/admin/poke?wait=false") == (202, {"accepted": True, "shard": "0/1"})
    wait_until(lambda: service.get_status()["totals"]["sweeps"].get("poke") == initial_poke_count + 1, "the sweep")


@pytest.mark.parametrize("name", SPECIAL_IDS)
def test_one_worker_is_poked_by_its_exact_id(service, name):
    report = service.send_poke(f"/WorkerActor/{quote(name, safe='+')}")
    assert (report["workers"], report["touched"], report["state"]) == (1, 1, "reached")


@pytest.mark.parametrize("encoded_id", ["a/b", "a%2Fb"])
def test_an_id_with_a_slash_is_a_named_failure(service, encoded_id):
    [failure] = service.send_poke(f"/WorkerActor/{encoded_id}")["failures"]
    assert (failure["id"], failure["reason"]) == ("a/b", "bad_id")


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("WorkerActor/nobody", "not in the roster"),
        ("WorkerActor/idle", "not_running"),
        ("Other/007", "not in the roster"),
        ("WorkerActor/007%0A", "not in the roster"),
    ],
)
def test_an_unknown_worker_is_404_with_the_reason(service, path, expected_text):
    status, reply = service.send_request("POST", f"/admin/poke/{path}")
    assert status == 404 and expected_text in reply["detail"]


def test_a_poke_reloads_the_roster_to_find_a_new_worker(cluster, service):
    cluster.write_file_roster([*ROSTER, "newcomer"])
    report = service.send_poke("/WorkerActor/newcomer")
    cluster.write_file_roster(ROSTER)
    service.send_poke()
    assert report["touched"] == 1


def test_status_returns_the_verdict_the_counts_and_recent_sweeps(service):
    status = service.get_status()
    assert status["ready"] and status["verdict"]["level"] == "bad"
    states = {"failing": 2, "behind": 0, "pending": 0, "reached": 4, "listening": 5, "stopped": 0}
    assert status["types"][0]["states"] == states and 0 < status["next_sweep_seconds"] < 600
    assert "startup" in [sweep["report"]["trigger"] for sweep in status["sweeps"]]


def test_workers_are_paged_failing_first_and_filtered(service):
    total, all_ids = query_workers(service)
    assert total == 11 and set(all_ids[:2]) == {"fail-1", "a/b"}
    assert [name for offset in (0, 4, 8) for name in query_workers(service, offset=offset, limit=4)[1]] == all_ids
    assert query_workers(service, offset=10**30) == (11, [])
    assert query_workers(service, state="listening") == (5, generate_ids(5, "listen-"))
    assert query_workers(service, id="a+") == (1, ["a+b"])
    assert query_workers(service, reason="bad_id") == (1, ["a/b"])
    assert query_workers(service, host="h1") == (5, generate_ids(5, "listen-"))
    assert query_workers(service, type="Other") == (0, [])
    assert query_workers(service, type="WorkerActor", state="reached", id="工") == (1, ["naïve-工人"])


@pytest.mark.parametrize("query", ["limit=0", "limit=1001", "offset=-1", "state=asleep"])
def test_an_invalid_query_is_422_and_names_the_parameter(service, query):
    status, reply = service.send_request("GET", f"/admin/workers?{query}")
    assert status == 422 and query.partition("=")[0] in reply["detail"][0]["loc"]


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics"])
def test_public_routes_contain_no_worker_ids(service, path):
    status, body = send_http_request(service.port, "GET", path, host="elsewhere.test")
    assert status == 200
    assert not [name for name in ("listen-", "fail-1", "a+b", "a/b") if name in body.decode()]


def test_a_roster_is_503_until_it_is_first_read_and_stale_if_it_fails_later(cluster):
    service, path = cluster.start_service(KEEPALIVE_ROSTER="late.json"), cluster.work_directory / "late.json"
    status, reply = service.send_request("POST", "/admin/poke")
    assert status == 503 and "late.json" in reply["detail"]
    assert service.send_request("GET", "/readyz")[0] == 503
    path.write_text(json.dumps(generate_ids(150, "fail-")))
    report = service.send_poke()
    assert (report["failed"], len(report["failures"]), report["roster_fresh"]) == (150, 100, True)
    path.unlink()
    report = service.send_poke()
    assert (report["workers"], report["roster_fresh"], service.is_ready()) == (150, False, False)
    service.process.kill()


def test_idle_clients_cannot_exhaust_file_descriptors(cluster):
    limited_command = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *COMMAND]
    service = cluster.start_service(command=limited_command, **cluster.write_file_roster(ROSTER)).wait_for_sweep()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        idle_connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 30)) for _ in range(1100)
        ]
        idle_connections[-1].sendall(b"GET /healthz HTTP/1.1\r\n")
        assert service.send_request("GET", "/healthz")[0] == 200 and service.send_poke()["touched"] == 9
        assert service.read_logs("too many idle HTTP clients, so the oldest are dropped")
        assert idle_connections[-1].recv(1) == b""
    service.process.kill()


def test_too_many_unfinished_sweeps_are_429(cluster):
    (cluster.work_directory / "hung.json").write_text('["hang-1"]')
    service = cluster.start_service(KEEPALIVE_ROSTER="hung.json", KEEPALIVE_TOUCH_TIMEOUT_SECONDS=200)
    assert wait_until(lambda: service.send_request("POST", "/admin/poke?wait=false")[0] == 429, "a 429 response")
    assert service.get_status()["open_sweeps"] >= MAX_OPEN_SWEEPS
    service.process.kill()


PARAMETERS = ["wait", "state", "type", "id", "offset", "limit", "reason", "host", "failed_messages", "paused"]
PARAMETERS += ["key", "all", "config", "progress"]
ROUTES = ["/", "/worker", "/failed", "/static", "/admin/poke", "/admin/poke/WorkerActor", "/admin/workers"]
ROUTES += ["/admin/workers/WorkerActor", "/admin/types/WorkerActor", "/admin/failed", "/admin/failed/discard"]
url_components = st.one_of(
    st.binary(max_size=12).map(quote),
    st.text(max_size=12).map(quote),
    st.sampled_from(
        ["", "..", "%", "%00", "%ed%a0%80", "-1", "nan", "1e999", "9" * 5000, "failing", "WorkerActor", "start"]
    ),
)
header_values = st.tuples(
    st.sampled_from(["", "Basic ", "Bearer ", "http://", "[", "127.0.0.1:", "bytes="]),
    st.text(st.characters(min_codepoint=32, max_codepoint=255), max_size=12),
).map("".join)


@settings(max_examples=600)
@given(
    method=st.sampled_from(["GET", "GET", "POST", "POST", "HEAD", "PUT", "DELETE"]),
    route=st.sampled_from(ROUTES),
    segments=st.lists(url_components, max_size=2),
    query=st.dictionaries(st.sampled_from(PARAMETERS), url_components, max_size=2),
    headers=st.dictionaries(st.sampled_from(["host", "origin", "authorization", "range"]), header_values, max_size=1),
)
def test_no_request_causes_a_500(service, method, route, segments, query, headers):
    path = "/".join([route, *segments]) + "?" + "&".join(map("=".join, query.items()))
    assert send_http_request(service.port, method, path, **headers)[0] < 500
