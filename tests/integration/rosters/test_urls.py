"""A roster is loaded from a URL, or from another app through Dapr."""

import itertools
import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.rosters import urls
from tests.integration.rosters.reading import RosterReader, read_ids
from tests.rig.cluster import run_command
from tests.rig.web_server import WebServer, build_response

NDJSON_TYPE = "application/x-ndjson"
TOKEN = "roster-s3cret"
CHUNKED_HEADERS = f"HTTP/1.1 200 X\r\nContent-Type: {NDJSON_TYPE}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()


def build_infinite_response(chunk, delay_seconds=0):
    def generate_chunks():
        yield CHUNKED_HEADERS
        for _ in itertools.count():
            yield b"%x\r\n%s\r\n" % (len(chunk), chunk)
            time.sleep(delay_seconds)

    return generate_chunks


@pytest.mark.parametrize(
    ("bad_response", "cause"),
    [
        (build_response(f"[] {TOKEN}", status=503), "answered 503"),
        (build_response("[]", status=401), "KEEPALIVE_ROSTER_TOKEN"),
        (build_response("", status=204), "answered 204"),
        (build_response("<html>Sign in</html>", "text/html"), "a web page"),
        (build_response('{"error": "try later"}'), "must hold a list"),
        (build_response('{"error": "try later"}', NDJSON_TYPE), "none of the records can be understood"),
        (build_response(""), "blank"),
        (build_response('"a"\n"b"\n', NDJSON_TYPE)[:-4], "cut short"),
        (CHUNKED_HEADERS + b'4\r\n"a"\n\r\n', "cut short"),
        (f'HTTP/1.0 200 X\r\nContent-Type: {NDJSON_TYPE}\r\n\r\n"a"\n'.encode(), "a cut could not be noticed"),
        (build_infinite_response(b'"a"\n', delay_seconds=0.05), "had not ended after"),
        (build_infinite_response(b'"a"\n' * 20_000), "over the limit"),
        (build_response("", status=302, headers="Location: /workers\r\n"), "redirects without end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_is_a_failed_load_that_names_the_cause(web, monkeypatch, bad_response, cause):
    monkeypatch.setattr(urls, "REPLY_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(urls, "MAX_BYTES", 1 << 20)
    web.replies["/workers"] = build_response('["old"]')
    reader = RosterReader(KEEPALIVE_ROSTER=f"{web.url}/workers", KEEPALIVE_ROSTER_TOKEN=TOKEN).load_roster()
    web.replies["/workers"] = bad_response
    assert reader.load_roster().ids == {"old"} and reader.summary.failed
    assert cause in reader.summary.error and TOKEN not in reader.summary.error


def test_each_token_is_sent_only_to_its_own_origin(web):
    with WebServer("127.0.0.2") as other_server:
        web.replies["/old"] = build_response("", status=301, headers="Location: /new\r\n")
        web.replies["/new"] = build_response("", status=302, headers=f"Location: {other_server.url}/list.jsonl\r\n")
        other_server.replies["/list.jsonl"] = build_response('"a"\n"b"', "text/plain")
        env = {"KEEPALIVE_ROSTER": f"{web.url}/old", "KEEPALIVE_ROSTER_TOKEN": TOKEN, "DAPR_API_TOKEN": "sidecars"}
        assert read_ids(**env) == {"a", "b"}
    assert [headers.get("authorization") for _, headers in web.requests] == [f"Bearer {TOKEN}"] * 2
    assert TOKEN not in str(other_server.requests) and "sidecars" not in str(web.requests + other_server.requests)


@pytest.mark.parametrize("url", ["http://me:s3cret@{}/x", "http://{}/x?sig=s3cret-sig&v=1", "http://s3cret@{}/x"])
def test_a_secret_in_the_url_appears_in_no_output(web, url):
    result = run_command("workers", KEEPALIVE_ROSTER=url.format(f"127.0.0.1:{web.port}"))
    assert "answered 404" in result.stderr and "s3cret" not in result.stdout + result.stderr and web.requests


def test_through_dapr_the_app_receives_the_rosters_token_and_not_the_sidecars(create_cluster, web):
    cluster = create_cluster(real=True, token="sidecars-token").start(hosts=0)
    cluster.local_cluster.add_client("--app-id=shop", f"--app-port={web.port}")
    web.replies["/api/workers"] = build_response('["a"]')
    reader = RosterReader(
        **cluster.build_service_env(KEEPALIVE_ROSTER="invoke://shop/api/workers?all=1", KEEPALIVE_ROSTER_TOKEN=TOKEN)
    )
    wait_until(lambda: reader.load_roster().ids == {"a"}, "the roster to load from the app")
    path, headers = web.requests[-1]
    assert (path, headers["authorization"]) == ("/api/workers?all=1", f"Bearer {TOKEN}")
    assert "sidecars-token" not in str(web.requests)
    assert (
        "nobody"
        in RosterReader(**cluster.build_service_env(KEEPALIVE_ROSTER="invoke://nobody/x")).load_roster().summary.error
    )
