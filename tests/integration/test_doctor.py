"""Tests `doctor` on real Dapr, with a failure of each check."""

import json
import re
import sys

import pytest

from dapr_keepalive.demo.cluster import is_dapr_installed
from dapr_keepalive.demo.processes import allocate_port
from dapr_keepalive.doctor.gap import estimate_worst_gap
from dapr_keepalive.settings.model import Settings
from tests.rig.cluster import ClusterFixture, map_in_parallel

pytestmark = pytest.mark.skipif(not is_dapr_installed(), reason="needs real Dapr")

TOKEN = "api-s3cret"
# Status is {Stopped, Running} and Routing is {Local, Runtime}, with zero values omitted.
RECORDS = {
    f"order-{n}": {"Id": f"order-{n}", "ActorType": "OrderWorker"}
    | ({"Status": 1} if n % 4 == 0 else {})
    | ({"Routing": 1} if n % 5 else {})
    for n in range(5000)
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ClusterFixture(tmp_path_factory.mktemp("doctor"), real=True, token=TOKEN) as cluster:
        cluster.write_file_roster(["order-4"])
        yield cluster.start(command=[sys.executable, "-m", "tests.integration.legacy_host"])


def run_doctor(cluster, *arguments, **env):
    valid_env = {
        "KEEPALIVE_ROSTER": cluster.work_directory / "workers.json",
        "KEEPALIVE_ACTOR_TYPE": "OrderWorker",
        "KEEPALIVE_TOUCH_METHOD": "TouchAsync",
    }
    result = cluster.run_command("doctor", *arguments, **valid_env | env)
    assert "s3cret" not in result.stdout and not result.stderr
    return result


def assert_broken(result, check_name, *expected_texts):
    preceding_output, _, broken_output = result.stdout.partition("BROKEN  ")
    first_line, *advice = broken_output.splitlines()
    assert result.returncode == 1 and preceding_output.startswith("ok") and first_line.startswith(check_name), (
        result.stdout
    )
    assert advice and all(line.strip().startswith("->") for line in advice), result.stdout
    assert all(text in broken_output for text in expected_texts), result.stdout


def test_a_valid_setup_passes_each_check_and_ends_with_the_deaf_gap(cluster):
    signals = {"KEEPALIVE_PLACEMENT_URL": cluster.placement_url, "KEEPALIVE_NOTICES": "pubsub/notices"}
    result = run_doctor(cluster, "--app-id=myapp", **signals)
    check_names = re.findall(r"^ok +(.+?)  ", result.stdout, re.MULTILINE)
    assert result.returncode == 0, result.stdout
    assert check_names == [
        "settings",
        "sidecar",
        "token",
        "placement",
        "roster",
        "touch",
        *["signal"] * 3,
        "idle timeout",
    ]
    assert re.search(r"deaf gap +at worst 600 s.*\n +-> Return `host` and `healed`.*\n\Z", result.stdout)


def test_an_invalid_setting_exits_2_before_any_check(cluster):
    result = cluster.run_command("doctor", KEEPALIVE_SHARD="2/2")
    assert (result.returncode, result.stdout) == (2, "") and result.stderr.startswith("KEEPALIVE_SHARD: ")


def test_doctor_stops_at_the_failed_check_and_prints_advice(cluster):
    sidecar_without_placement = cluster.local_cluster.add_client("--app-id=alone", "--placement-host-address=")
    cases = [
        ("sidecar", {"DAPR_HTTP_PORT": allocate_port()}, ["no answer", "dapr run"]),
        ("token", {"DAPR_API_TOKEN": "wrong-s3cret"}, ["DAPR_API_TOKEN"]),
        ("placement", sidecar_without_placement.env, ["--placement-host-address"]),
        ("store", {"KEEPALIVE_ROSTER": "dapr://nowhere/workers"}, ["'nowhere'", "dapr://statestore/workers"]),
        ("roster", {"KEEPALIVE_ROSTER": "/nowhere/workers.json"}, ["workers.json", "KEEPALIVE_ROSTER"]),
        ("touch", {"KEEPALIVE_ACTOR_TYPE": "Misspelled"}, ["no_host", "spelling", "KEEPALIVE_ACTOR_TYPE"]),
        ("signal", {"KEEPALIVE_PLACEMENT_URL": f"127.0.0.1:{allocate_port()}"}, ["KEEPALIVE_PLACEMENT_URL"]),
        ("signal", {"KEEPALIVE_NOTICES": "nowhere/notices"}, ["KEEPALIVE_NOTICES", "nowhere"]),
        ("idle timeout", {"RUNTIME_WORKER_POKE_INTERVAL_SECONDS": 1800}, ["after 1200 s", "actorIdleTimeout"]),
    ]
    # The cases run in parallel, because several of them wait for a timeout.
    results = map_in_parallel(lambda case: run_doctor(cluster, "--app-id=myapp", **case[1]), cases, threads=5)
    for (check_name, _, expected_texts), result in zip(cases, results, strict=True):
        assert_broken(result, check_name, *expected_texts)


def test_an_unknown_app_id_is_named(cluster):
    assert_broken(run_doctor(cluster, "--app-id=nobody"), "idle timeout", "'nobody'", "--app-id")


@pytest.mark.parametrize(
    ("probe", "notices", "full_replies", "gap", "advice"),
    [
        (0, "p/t", True, 600, "KEEPALIVE_PROBE_SECONDS"),
        (1, None, True, 600, "KEEPALIVE_PLACEMENT_URL"),
        (1, "p/t", True, 2, "shorter sweep"),
    ],
)
def test_the_deaf_gap_is_the_interval_unless_signals_detect_every_loss(probe, notices, full_replies, gap, advice):
    settings = Settings.model_construct(keepalive_probe_seconds=probe, keepalive_notices=notices)
    finding = estimate_worst_gap(settings, has_full_replies=full_replies)
    assert finding.text.startswith(f"at worst {gap} s") and advice in finding.advice[0]


def test_following_the_advice_from_the_defaults_ends_in_a_successful_sweep(cluster):
    values = {"workers": list(RECORDS)} | {f"worker:{name}": record for name, record in RECORDS.items()}
    # One transaction, since the parallel writes of a bulk save starve each other on SQLite.
    operations = [{"operation": "upsert", "request": {"key": key, "value": value}} for key, value in values.items()]
    assert (
        cluster.hosts[0].sidecar.send_request("POST", "state/statestore/transaction", {"operations": operations})[0]
        == 204
    )
    env = {}
    steps = [
        (["keyPrefix", "KEEPALIVE_ROSTER=dapr://app-records/workers"], "dapr://app-records/workers"),
        (["KEEPALIVE_RUNNING_VALUES", "Status values: missing (3750), 1 (1250)"], "1"),
        (["KEEPALIVE_ROUTED_VALUES", "numeric enum: 1 (4000), missing (1000)"], "1"),
        (["KEEPALIVE_TOUCH_METHOD", "TouchAsync"], "TouchAsync"),
    ]
    for expected_texts, value in steps:
        result = cluster.run_command("doctor", **env)
        assert result.returncode == 1 and all(text in result.stdout for text in expected_texts), result.stdout
        env[re.search(r"KEEPALIVE_\w+", " ".join(expected_texts))[0]] = value

    result = cluster.run_command("sweep", "--json", **env)
    assert (result.returncode, result.stderr, json.loads(result.stdout)["touched"]) == (0, "", 1000)
    assert cluster.get_activity() == sorted(
        name for name, each in RECORDS.items() if {"Status", "Routing"} <= each.keys()
    )


def test_a_store_that_is_not_marked_for_actors_is_named(create_cluster):
    cluster = create_cluster(real=True)
    cluster.edit_component("statestore", actorStateStore=None)
    cluster.local_cluster.start_placement()
    cluster.add_host(wait=False)
    cluster.client = cluster.local_cluster.add_client()
    cluster.client.wait_for_placement()
    result = cluster.run_command(
        "doctor", f"--resources-path={cluster.components_directory}", **cluster.write_file_roster(["a"])
    )
    broken_checks = re.findall(r"^BROKEN +(\w+).*?actorStateStore", result.stdout, re.MULTILINE | re.DOTALL)
    # Dapr 1.17 still places such a host's actors, and only their state calls fail.
    expected = ["components"] if "Dapr 1.17." in result.stdout else ["components", "touch"]
    assert result.returncode == 1 and broken_checks == expected, result.stdout
