"""Tests authorization of the admin routes and the status page."""

import base64
from types import SimpleNamespace

import pytest
from fastapi import HTTPException, Request
from hypothesis import given
from hypothesis import strategies as st

from dapr_keepalive.core.model import Contact
from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.web.access import AccessPolicy
from dapr_keepalive.web.routes import create_app
from tests.rig.cluster import COMMAND

TOKEN, API_TOKEN, PASSWORD = "admin:s3cret", "api-s3cret", "store-s3cret"
ADMIN_ROUTES = [
    ("POST", "/admin/poke"),
    ("POST", "/admin/poke/WorkerActor/w0"),
    ("GET", "/admin/status"),
    ("GET", "/admin/workers"),
    ("GET", "/"),
]
FLEET_READS = [("GET", path) for path in ("/admin/workers/T/a", "/admin/failed", "/worker?type=T&id=a", "/failed")]
FLEET_CHANGES = [
    *(("POST", f"/admin/workers/T/a/{action}") for action in ("start", "stop")),
    *(("POST", f"/admin/types/T/{action}") for action in ("pause", "resume", "start", "stop")),
    *(("POST", f"/admin/failed/{action}?all=true") for action in ("retry", "discard")),
    ("DELETE", "/admin/workers/T/a"),
]
FLEET_ROUTES = FLEET_READS + FLEET_CHANGES
PUBLIC_ROUTES = [("GET", "/healthz"), ("GET", "/readyz"), ("GET", "/metrics")]


@pytest.fixture(scope="module")
def tokenless_service(cluster):
    return cluster.start_service(**cluster.write_file_roster(["w0"]))


@pytest.fixture(scope="module")
def token_service(cluster):
    service = cluster.start_service(**cluster.write_file_roster(["w0"]), KEEPALIVE_ADMIN_TOKEN=TOKEN)
    wait_until(service.is_ready, "readiness")
    return service


def get_status_codes(service, routes=ADMIN_ROUTES, **headers):
    return {send_http_request(service.port, method, path, **headers)[0] for method, path in routes}


def build_basic_header(text):
    return f"Basic {base64.b64encode(text.encode()).decode()}"


def get_authorization_error(access, **headers):
    pairs = [(name.encode(), value.encode("latin-1")) for name, value in ({"host": "localhost"} | headers).items()]
    try:
        access.authorize_request(Request({"type": "http", "method": "POST", "headers": pairs}), None)
    except HTTPException as error:
        return error
    return None


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost:8700", "[::1]:8700"])
def test_with_no_token_a_direct_loopback_request_is_served(tokenless_service, host):
    assert get_status_codes(tokenless_service, host=host, origin=f"http://{host}") == {200}


@pytest.mark.parametrize(
    "headers",
    [
        {"forwarded": "for=client"},
        {"x_forwarded_for": "client"},
        {"dapr_caller_app_id": "other"},
        {"host": "elsewhere.test"},
        {"host": "127.0.0.1.elsewhere.test"},
        {"host": ""},
    ],
    ids=str,
)
def test_with_no_token_any_other_request_is_403_and_names_the_setting(tokenless_service, headers):
    assert get_status_codes(tokenless_service, ADMIN_ROUTES + FLEET_ROUTES, **headers) == {403}
    assert b"KEEPALIVE_ADMIN_TOKEN" in send_http_request(tokenless_service.port, "GET", "/", **headers)[1]


@pytest.mark.parametrize(("host", "app_port"), [("0.0.0.0", None), ("::", None), ("127.0.0.1", 8700)])
def test_listening_beyond_loopback_or_on_the_app_port_needs_a_token(host, app_port):
    error = get_authorization_error(AccessPolicy(None, host, 8700, app_port))
    assert error.status_code == 403 and "KEEPALIVE_ADMIN_TOKEN" in error.detail
    assert not get_authorization_error(AccessPolicy(TOKEN, host, 8700, app_port), authorization=f"Bearer {TOKEN}")


@pytest.mark.parametrize(
    "authorization",
    [f"Bearer {TOKEN}", f"bearer {TOKEN}", build_basic_header(f":{TOKEN}"), build_basic_header(f"a:{TOKEN}")],
)
def test_the_token_works_as_bearer_or_password_even_when_forwarded(token_service, authorization):
    assert get_status_codes(
        token_service, authorization=authorization, host="elsewhere.test", forwarded="for=client"
    ) == {200}


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", f"Bearer {TOKEN}x", TOKEN, build_basic_header(TOKEN), "Basic é"]
)
def test_without_the_token_only_the_public_routes_return_200(token_service, authorization):
    assert get_status_codes(token_service, ADMIN_ROUTES + FLEET_ROUTES, authorization=authorization) == {401}
    assert get_status_codes(token_service, PUBLIC_ROUTES, authorization=authorization) == {200}


@given(st.sampled_from(["", "Basic ", "Bearer "]), st.text(st.characters(max_codepoint=255)))
def test_any_other_authorization_is_401(scheme, value):
    assert (
        get_authorization_error(AccessPolicy(TOKEN, "127.0.0.1", 8700), authorization=scheme + value).status_code == 401
    )


@pytest.mark.parametrize("origin", ["http://elsewhere.test", "http://127.0.0.1:1", "null"])
def test_a_cross_origin_change_is_403_even_with_the_token(tokenless_service, token_service, origin):
    assert get_status_codes(tokenless_service, ADMIN_ROUTES[:2] + FLEET_CHANGES, origin=origin) == {403}
    assert get_status_codes(
        token_service, ADMIN_ROUTES[:2] + FLEET_CHANGES, origin=origin, **token_service.headers
    ) == {403}


@pytest.mark.parametrize("site", ["cross-site", "same-site"])
def test_another_site_can_link_to_a_fleet_page_but_cannot_embed_it_or_submit_to_it(tokenless_service, site):
    def get_codes(routes, destination):
        return get_status_codes(tokenless_service, routes, sec_fetch_site=site, sec_fetch_dest=destination)

    assert get_codes(FLEET_ROUTES, "image") == get_codes(FLEET_CHANGES, "document") == {403}
    assert get_codes([("GET", "/failed")], "document") == {200}


def test_if_the_sidecar_has_a_token_the_fleet_routes_need_the_admin_token(cluster, tokenless_service):
    assert get_status_codes(tokenless_service, FLEET_ROUTES) == {200, 404}
    env = cluster.write_file_roster(["w0"]) | {"DAPR_API_TOKEN": API_TOKEN}
    service = cluster.start_service(**env).wait_for_sweep()
    assert get_status_codes(service) == {200} and get_status_codes(service, FLEET_ROUTES) == {403}
    assert "KEEPALIVE_ADMIN_TOKEN" in service.send_request("GET", "/admin/failed")[1]["detail"]
    service = cluster.start_service(**env, KEEPALIVE_ADMIN_TOKEN=TOKEN).wait_for_sweep()
    assert get_status_codes(service, FLEET_ROUTES, **service.headers) == {200, 404}


def test_no_token_or_password_appears_in_a_log_page_or_reply(cluster):
    env = {
        "KEEPALIVE_ROSTER": f"redis://user:{PASSWORD}@127.0.0.1:{allocate_port()}",
        "KEEPALIVE_ADMIN_TOKEN": TOKEN,
        "DAPR_API_TOKEN": API_TOKEN,
    }
    service = cluster.start_service(**env)
    bodies = [
        send_http_request(service.port, *route, **service.headers)[1].decode() for route in ADMIN_ROUTES + PUBLIC_ROUTES
    ]
    doctor = cluster.run_command("doctor", **env)
    all_output = "".join([*bodies, service.process.log_path.read_text(), doctor.stdout, doctor.stderr])
    assert "redis://user:***@" in all_output and "s3cret" not in all_output


async def get_admin_status_before_contact(sidecar_process, port):
    """Return the status code of an admin request to an app that has never checked its contact."""
    sent_messages = []

    async def send(message):
        sent_messages.append(message)

    async with Sidecar(Endpoint(f"http://127.0.0.1:{sidecar_process.http_port}", "")) as sidecar:
        app = create_app(
            SimpleNamespace(keeper=None, fleet=None, sidecar=sidecar, contact=Contact()),
            AccessPolicy(None, "::1", port),
        )
        request = {"method": "GET", "path": "/admin/status", "query_string": b"", "headers": [(b"host", b"localhost")]}
        await app({"type": "http", **request}, None, send)
    return sent_messages[0]["status"]


async def test_service_invocation_cannot_reach_admin_routes_without_a_token(create_cluster):
    cluster = create_cluster(real=True)
    cluster.local_cluster.start_placement()
    port, other_sidecar = allocate_port(), cluster.local_cluster.add_client("--app-id=other")
    own_sidecar = cluster.local_cluster.add_client(f"--app-port={port}")
    env = cluster.build_service_env(**cluster.write_file_roster([]), KEEPALIVE_LISTEN=f"127.0.0.1:{port}")

    def invoke_service(sidecar_process, method, path):
        return sidecar_process.send_request(method, f"invoke/keepalive/method{path}")

    def assert_forbidden(sidecar_process, expected_text):
        wait_until(lambda: invoke_service(sidecar_process, "GET", "/healthz")[0] == 200, "invocation to work")
        for status, body in (invoke_service(sidecar_process, *route) for route in ADMIN_ROUTES[:4]):
            assert status == 403 and expected_text in body and b"KEEPALIVE_ADMIN_TOKEN" in body

    service_process = cluster.local_cluster.start_process("serve", [*COMMAND, "serve"], env | own_sidecar.env)
    assert_forbidden(own_sidecar, b"app port")
    assert_forbidden(other_sidecar, b"app port")
    assert await get_admin_status_before_contact(own_sidecar, port) == 403

    # With another app's sidecar configured, the service can detect an invocation only by Dapr's headers.
    service_process.env |= other_sidecar.env
    service_process.restart()
    assert_forbidden(other_sidecar, b"forwarded")
