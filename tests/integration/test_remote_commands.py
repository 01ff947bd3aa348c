"""Tests the commands that call a running service, and the version, help and schema that it reports."""

import json
import subprocess
import sys
from importlib.metadata import version

import jsonschema
import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from dapr_keepalive.settings.model import Settings
from tests.rig.cluster import build_clean_env, generate_ids, map_in_parallel, run_command

TOKEN = "admin-s3cret"


def start_service(cluster, name, roster, **env):
    (cluster.work_directory / name).write_text(json.dumps(roster))
    service = cluster.start_service(KEEPALIVE_ROSTER=name, KEEPALIVE_ADMIN_TOKEN=TOKEN, **env)
    wait_until(lambda: service.is_ready() and service.get_status()["sweeps"], "the first sweep")
    service.env = {"KEEPALIVE_LISTEN": f"0.0.0.0:{service.port}", "KEEPALIVE_ADMIN_TOKEN": TOKEN}
    return service


@pytest.fixture(scope="module")
def healthy_service(cluster):
    return start_service(cluster, "healthy.json", ["listen a+é"], KEEPALIVE_LOG_LEVEL="Warning")


@pytest.fixture(scope="module")
def degraded_service(cluster):
    return start_service(cluster, "degraded.json", ["listen", "fail", "slow", "gone"])


def test_status_exits_1_unless_the_verdict_is_good(healthy_service, degraded_service):
    healthy_result, degraded_result = (
        run_command("status", **each.env) for each in (healthy_service, degraded_service)
    )
    assert (healthy_result.returncode, healthy_result.stdout.splitlines()[0]) == (0, "1 worker listening, none failing")
    assert (
        degraded_result.returncode == 1
        and "1 actor_error" in degraded_result.stdout
        and "1 no_host" in degraded_result.stdout
    )
    assert "The service started at" in degraded_result.stdout and "A host was lost" not in degraded_result.stdout
    json_result = run_command(
        "status", "--json", f"--url=127.0.0.1:{degraded_service.port}", KEEPALIVE_ADMIN_TOKEN=TOKEN
    )
    assert (json_result.returncode, json.loads(json_result.stdout)["verdict"]["level"]) == (1, "bad")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["poke", "WorkerActor", b"\xff"], "'ID': it is not UTF-8"),
        (["poke", "", ""], "'TYPE': it is empty"),
        (["poke", "WorkerActor", ""], "'ID': it is empty"),
        (["poke", "WorkerActor/listen", "x"], "'TYPE': Dapr cannot address"),
        (["poke", "WorkerActor", "x" * 2000], "'ID': it is longer than 1024"),
        (["poke", "--url", ""], "--url"),
        (["failed", b"\xff", "a"], "'TYPE': it is not UTF-8"),
        (["failed", "--discard"], "--discard needs a selection"),
        (["failed", "WorkerActor", "", "--discard"], "'ID': it is empty"),
        (["failed", "WorkerActor", "a", "--key", "", "--discard"], "'--key': it is empty"),
        (["failed", "WorkerActor", "--key", "1", "--discard"], "--key needs TYPE and ID"),
        (["inspect", "WorkerActor"], "Missing argument 'ID'"),
        (["stop", "WorkerActor"], "either an ID or --all"),
        (["start", "WorkerActor", "a", "--config", "absent.json"], "'--config'"),
        (["start", "WorkerActor", "a", "--config", "/dev/null"], "--config: the file is empty"),
        (["doctor", "--app-id", b"\xff"], "'--app-id': it is not UTF-8"),
        (["doctor", "--resources-path", "absent\x1b[31m"], "'--resources-path'"),
        (["status", "--verbose"], "--verbose"),
    ],
)
def test_an_invalid_argument_prints_one_line_that_names_it(healthy_service, arguments, expected_text):
    result = run_command(*arguments, **healthy_service.env)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "") and expected_text in line and line.isprintable()


def test_poke_sweeps_or_touches_one_worker(healthy_service, degraded_service):
    cases = [
        (healthy_service, []),
        (healthy_service, ["WorkerActor", "listen a+é"]),
        (degraded_service, []),
        (degraded_service, ["WorkerActor", "nobody"]),
    ]
    sweep_result, single_result, failing_result, unknown_result = map_in_parallel(
        lambda case: run_command("poke", *case[1], **case[0].env), cases
    )
    assert (
        sweep_result.returncode,
        single_result.returncode,
        failing_result.returncode,
        unknown_result.returncode,
    ) == (0, 0, 1, 1)
    assert (
        "Touched 1 of 1" in sweep_result.stdout
        and "listening" in single_result.stdout
        and "\x1b" not in failing_result.stdout
    )
    assert (
        "not in the roster" in unknown_result.stderr
        and run_command("poke", "WorkerActor", **healthy_service.env).returncode == 2
    )


def test_a_connection_or_authorization_error_names_the_setting_in_one_line(cluster, healthy_service):
    cases = [
        (["status"], {"KEEPALIVE_LISTEN": f"127.0.0.1:{allocate_port()}"}, "KEEPALIVE_LISTEN"),
        (["poke", f"--url=127.0.0.1:{allocate_port()}"], {}, "--url"),
        (["status", f"--url=127.0.0.1:{cluster.client.http_port}"], {}, "does not answer like"),
        (["status", "--url=http://me:s3cret@127.0.0.1"], {}, "--url"),
        (["poke"], healthy_service.env | {"KEEPALIVE_ADMIN_TOKEN": "wrong-s3cret"}, "KEEPALIVE_ADMIN_TOKEN"),
        (["failed", "Orders", "eu"], {"KEEPALIVE_LISTEN": f"127.0.0.1:{allocate_port()}"}, "DAPR_HTTP_PORT"),
    ]
    for (_, _, expected_text), result in zip(
        cases, map_in_parallel(lambda case: run_command(*case[0], **case[1]), cases, 2), strict=True
    ):
        [line] = result.stderr.splitlines()
        assert result.returncode and expected_text in line and "s3cret" not in line and not result.stdout


def test_failed_lists_retries_and_discards(create_cluster):
    cluster = create_cluster().start(MAX_ATTEMPTS=1)
    cluster.start_workers(["a"])
    cluster.set_fault_settings(fail_first={"a": 105 + 5})
    for value in generate_ids(105):
        cluster.publish_message("a", value)
    wait_until(lambda: cluster.get_reply("a")["failed"] == 105, "the messages to fail")
    listing = cluster.run_command("failed", "WorkerActor", "a").stdout
    assert listing.count("this handler is broken") == 105 and "105 failed messages" in listing
    assert "Retried 105" in cluster.run_command("failed", "WorkerActor", "a", "--retry").stdout
    wait_until(lambda: len(cluster.handled_log.list_values("a")) == 100, "the retries")
    assert "Discarded 5" in cluster.run_command("failed", "WorkerActor", "a", "--discard").stdout
    assert cluster.get_reply("a")["failed"] == 0
    assert "uses the kit" in cluster.run_command("failed", "PlainActor", "a").stderr
    assert cluster.run_command("failed", "WorkerActor", "a", "--retry", "--discard").returncode == 2


def test_every_reported_version_is_the_package_version(healthy_service):
    package_version = version("dapr-keepalive")
    assert (
        run_command("--version").stdout == f"dapr-keepalive {package_version}\n"
        and healthy_service.get_status()["version"] == package_version
    )
    assert (
        f'keepalive_build_info{{version="{package_version}"}} 1'.encode()
        in send_http_request(healthy_service.port, "GET", "/metrics")[1]
    )
    assert package_version.encode() in send_http_request(healthy_service.port, "GET", "/", **healthy_service.headers)[1]


def test_the_log_level_takes_effect(healthy_service, degraded_service):
    assert {line["level"] for line in healthy_service.read_logs()} == {"warning"} and degraded_service.read_logs(
        "sweep finished"
    )


def test_serves_help_lists_every_setting_and_needs_no_uvloop():
    code = "import sys; sys.modules['uvloop'] = None; from dapr_keepalive.cli import main; main()"

    def run_without_uvloop(*arguments, **env):
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], env=build_clean_env(**env), capture_output=True, text=True
        )

    text = run_without_uvloop("serve", "--help").stdout
    assert all(name.upper() in text for name in Settings.model_fields) and "KEEPALIVE_MAX_IN_FLIGHT=64" in text
    assert "No such file" in run_without_uvloop("workers", KEEPALIVE_ROSTER="absent.json").stderr


def test_each_reply_matches_its_schema_which_only_an_admin_may_read(degraded_service):
    assert send_http_request(degraded_service.port, "GET", "/openapi.json")[0] == 401
    api = degraded_service.send_request("GET", "/openapi.json")[1]
    worker_route = "/admin/poke/{actor_type}/{actor_id}"
    requests = [("GET", path, path) for path in ("/healthz", "/readyz", "/admin/status", "/admin/workers")]
    requests += [("POST", "/admin/poke", path) for path in ("/admin/poke", "/admin/poke?wait=false")]
    requests += [("POST", worker_route, f"/admin/poke/WorkerActor/{name}") for name in ("fail", "nobody")]
    for method, route, path in requests:
        status, reply = degraded_service.send_request(method, path)
        schema = api["paths"][route][method.lower()]["responses"][str(status)]["content"]["application/json"]["schema"]
        jsonschema.validate(reply, schema | {"components": api["components"]})
        assert reply.keys() == api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"].keys()
