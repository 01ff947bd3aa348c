"""With any user app and components, the kit either works or reports the cause of the failure."""

import json
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import ROOT, build_clean_env

APP_PREAMBLE = """
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi.middleware.gzip import GZipMiddleware
from dapr_keepalive.kit import attach
from tests.rig.app import WorkerActor
app = FastAPI()
"""
ATTACH = "attach(app, WorkerActor)\n"
CATCH_ALL = '@{}.api_route("/{{path:path}}", methods=["GET", "PUT", "DELETE"])\ndef get_page(path): return "a page"\n'
MIDDLEWARE = (
    '@app.middleware("http")\nasync def guard_request(request, call_next):\n'
    "    return {} if {} else await call_next(request)\n"
)


def launch_app(cluster, source, flags=""):
    (cluster.work_directory / "user.py").write_text(APP_PREAMBLE + source)
    if cluster.is_real_dapr:
        cluster.local_cluster.start_placement()
    host = cluster.add_host(
        ["sh", "-c", f'exec "{sys.executable}" -m uvicorn user:app --port $APP_PORT {flags}'], wait=False
    )
    cluster.client = cluster.local_cluster.add_client()
    cluster.client.wait_for_placement()
    wait_until(lambda: send_http_request(host.port, "GET", "/"), "the app to respond")
    return host


@pytest.mark.parametrize(
    "source",
    [
        CATCH_ALL.format("app") + ATTACH,
        "router = APIRouter()\n" + CATCH_ALL.format("router") + "app.include_router(router)\n" + ATTACH,
        "site = FastAPI()\n" + CATCH_ALL.format("site") + 'app.mount("/", site)\n' + ATTACH,
        ATTACH
        + CATCH_ALL.format("app")
        + "app.add_middleware(GZipMiddleware, minimum_size=1)\n"
        + MIDDLEWARE.format(None, False),
    ],
    ids=["catch-all route", "catch-all router", "mount at the root", "middleware"],
)
def test_the_kit_works_with_catch_all_routes_mounts_and_middleware(create_cluster, source):
    host = launch_app(cluster := create_cluster(), source)
    host.wait_until_ready()
    cluster.wait_until_listening(cluster.start_workers(["a"]))
    assert send_http_request(host.port, "GET", "/anything")[0] == 200
    assert "did not reach" not in host.app.log_path.read_text() and "Let Dapr" not in host.app.log_path.read_text()


def test_an_idle_connection_stays_open_past_the_default_timeout_of_uvicorn(create_cluster):
    host = launch_app(create_cluster(), ATTACH)
    with closing(HTTPConnection("127.0.0.1", host.port)) as connection:
        for idle_seconds in (0, 7):
            time.sleep(idle_seconds)
            connection.request("GET", "/dapr/config")
            assert b"WorkerActor" in connection.getresponse().read()


@pytest.mark.parametrize(
    ("source", "flags", "expected_message"),
    [
        (ATTACH + MIDDLEWARE.format("Response(status_code=401)", True), "", "/dapr/config got 401"),
        (
            "def deny_request(): raise HTTPException(403)\napp = FastAPI(dependencies=[Depends(deny_request)])\n"
            + ATTACH,
            "",
            "got 403",
        ),
        (
            '@app.get("/dapr/config")\ndef get_config(): return {"entities": ["Other"]}\n' + ATTACH,
            "",
            "the workers' types",
        ),
        (ATTACH + 'inner, app = app, FastAPI()\napp.mount("/", inner)\n', "", "not a mounted one"),
        (ATTACH, "--lifespan off", "leave the server's lifespan on"),
    ],
    ids=["middleware", "dependency", "own config", "mounted", "no lifespan"],
)
def test_the_log_reports_what_prevents_dapr_from_placing_workers(create_cluster, source, flags, expected_message):
    host = launch_app(create_cluster(), source, flags)
    assert wait_until(lambda: expected_message in host.app.log_path.read_text(), f"the reason in {host.app.log_path}")


def test_a_touch_that_middleware_answers_is_a_failure(create_cluster):
    host = launch_app(
        cluster := create_cluster(), ATTACH + MIDDLEWARE.format('Response("log in")', '"/actors" in request.url.path')
    )
    host.wait_until_ready()
    sweep_report = json.loads(cluster.run_command("sweep", "--json", **cluster.write_file_roster(["a"])).stdout)
    assert "did not reach the worker" in sweep_report["failures"][0]["detail"]


def test_a_worker_whose_deliveries_are_blocked_reports_that_it_is_not_listening(create_cluster):
    source = ATTACH + MIDDLEWARE.format("Response(status_code=403)", '"/Keepalive" in request.url.path')
    launch_app(cluster := create_cluster(), source).wait_until_ready()
    cluster.start_workers(["a"])
    cluster.publish_message("a", 1)
    reply = wait_until(
        lambda: not (reply := cluster.get_reply("a"))["listening"] and reply,
        "the worker to report that it is not listening",
    )
    assert "403" in reply["problem"] and reply["waiting"] == 1


def test_a_second_process_for_one_sidecar_is_rejected_with_the_reason(create_cluster):
    host = launch_app(create_cluster(), ATTACH, "--workers 2")
    try:
        assert wait_until(
            lambda: "another process already hosts WorkerActor" in host.app.log_path.read_text(),
            "the error in the app's log",
        )
    finally:
        host.app.child.terminate()  # SIGKILL would orphan its child processes.
        host.app.child.wait(30)


@pytest.mark.parametrize(
    ("patch_source", "expected_message"),
    [
        ("del Actor._on_pre_actor_method_internal", "pip install 'dapr>=1.19,"),
        ("del Actor._on_deactivate_internal", "Actor._on_deactivate_internal"),
        ("WorkerActor.max_attempts = 0", "WorkerActor.max_attempts must be"),
    ],
)
def test_attach_rejects_an_incompatible_sdk_or_an_invalid_setting(patch_source, expected_message):
    source = f"{APP_PREAMBLE}from dapr.actor import Actor\n{patch_source}\n{ATTACH}"
    result = subprocess.run(
        [sys.executable, "-c", source], cwd=ROOT, env=build_clean_env(), capture_output=True, text=True
    )
    assert result.returncode == 1 and expected_message in result.stderr


@pytest.mark.parametrize(
    "spec",
    [
        None,
        {
            "policies": {"retries": {"DefaultComponentInboundRetryPolicy": {}}},
            "targets": {"components": {"pubsub": {}}},
        },
    ],
    ids=["no policy", "a target that overrides the default"],
)
def test_start_refuses_on_redis_without_a_retry_policy_and_names_the_file(cluster_on_redis, spec):
    cluster_on_redis.remove_retry_policy()
    if spec:
        cluster_on_redis.add_resiliency(spec)
    status, body = cluster_on_redis.start().call_actor("a", "Start")
    assert status == 500 and b"components/redis/resiliency.yaml" in body
    assert not cluster_on_redis.get_reply("a")["running"] and not cluster_on_redis.count_streams()


def test_a_user_defined_default_retry_policy_is_accepted(cluster_on_redis):
    cluster_on_redis.remove_retry_policy()
    cluster_on_redis.add_resiliency(
        {"policies": {"retries": {"DefaultComponentInboundRetryPolicy": {"policy": "exponential"}}}}
    )
    cluster_on_redis.start().wait_until_listening(cluster_on_redis.start_workers(["a"]))


@pytest.mark.parametrize(
    "limit", [{"allowedTopics": "to-a"}, {"subscriptionScopes": "myapp=to-a"}, {"publishingScopes": "myapp=to-a"}]
)
def test_a_worker_does_not_listen_while_a_limit_on_topics_prevents_the_policy_check(cluster_on_redis, limit):
    cluster_on_redis.edit_component(**limit)
    reply = cluster_on_redis.start().get_reply("a", "Start")
    assert not reply["listening"] and "keepalive-probe-WorkerActor" in reply["problem"]
    sweep_report = json.loads(cluster_on_redis.run_command("sweep", "--json", **cluster_on_redis.kit_roster).stdout)
    assert "keepalive-probe-WorkerActor" in sweep_report["failures"][0]["detail"]


def test_a_worker_reports_the_flag_that_keeps_it_on_a_sidecar_that_is_shutting_down(cluster_on_redis):
    cluster_on_redis.local_cluster.sidecar_flags.append("--dapr-block-shutdown-duration=60s")
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a"])
    cluster.hosts[0].sidecar.process.terminate()
    assert wait_until(
        lambda: "--dapr-block-shutdown-duration" in cluster.get_reply("a").get("problem", ""),
        "the worker to report the flag",
    )


def test_a_failed_message_is_kept_where_the_dead_topic_is_not_allowed(cluster_on_redis):
    cluster_on_redis.edit_component(allowedTopics="to-a,keepalive-probe-WorkerActor")
    cluster = cluster_on_redis.start(MAX_ATTEMPTS=1)
    cluster.set_fault_settings(fail_first={"a": 1})
    cluster.start_workers(["a"])
    cluster.publish_message("a", 1)
    assert wait_until(lambda: cluster.get_reply("a", "KeepaliveFailed")["failed"], "a stored failed message") == 1


def test_when_the_connection_pool_is_exhausted_only_workers_that_receive_messages_report_listening(cluster_on_redis):
    cluster_on_redis.edit_component(poolSize=5)
    cluster = cluster_on_redis.start()
    listening_workers = []
    while (reply := cluster.get_reply(name := f"w{len(listening_workers)}", "Start"))["listening"]:
        listening_workers.append(name)
    assert 0 < len(listening_workers) < 6 and reply["problem"]
    for name in listening_workers:
        cluster.publish_message(name, 1)
    assert wait_until(
        lambda: all(cluster.handled_log.list_values(name) for name in listening_workers),
        "each listening worker to handle a message",
    )


def test_start_rejects_a_broker_that_loses_messages_with_any_settings(create_cluster):
    cluster = create_cluster(real=False)
    (path := cluster.components_directory / "pubsub.yaml").write_text(
        path.read_text().replace("in-memory", "aws.snssqs")
    )
    status, body = cluster.start().call_actor("a", "Start")
    assert status == 500 and b"one queue for all its topics" in body and not cluster.get_reply("a")["running"]
