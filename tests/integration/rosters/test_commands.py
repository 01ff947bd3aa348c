"""The commands describe a roster, and never print its password."""

import json
import re
import subprocess
import sys

import pytest

from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.benchmarks import stores
from tests.benchmarks.stores import fill_redis
from tests.integration.rosters.reading import read_roster
from tests.rig.cluster import build_clean_env, map_in_parallel, run_command
from tests.rig.null_sidecar import start_null_sidecar
from tests.rig.postgres_server import PASSWORD
from tests.rig.redis_server import RedisServer


def test_workers_lists_the_roster_and_counts_skipped_records(tmp_path):
    (path := tmp_path / "w.yaml").write_text("[a, a, {id: b, status: Paused}, {status: running}]")
    text_result, json_result = map_in_parallel(
        lambda flags: run_command("workers", *flags, KEEPALIVE_ROSTER=path), [[], ["--json"]]
    )
    assert (text_result.returncode, json_result.returncode) == (0, 0)
    assert text_result.stdout.splitlines() == [
        "WorkerActor\ta",
        "",
        "Workers: 1, from 4 records",
        "Skipped: duplicate (1), not_running (1), malformed (1)",
        "Status values: paused (1)",
        "Routing values: missing (1)",
        "Bad record: record 4: it has no usable id in the field 'id'",
    ]
    listing = json.loads(json_result.stdout)
    assert listing["workers"] == [{"actor_type": "WorkerActor", "id": "a"}]
    assert listing["skipped"] == {"duplicate": 1, "not_running": 1, "malformed": 1}


def test_workers_all_lists_skipped_records_with_reasons_and_filters_by_actor_type(tmp_path):
    (path := tmp_path / "w.yaml").write_text("[a, a, {id: b, status: off}, {id: c, actorType: Mail}, {status: x}]")
    env = {"KEEPALIVE_ROSTER": path, "KEEPALIVE_ACTOR_TYPES": "WorkerActor, Billing"}
    assert run_command("workers", "--all", **env).stdout.splitlines()[:5] == [
        "WorkerActor\ta",
        "\t\tmalformed\trecord 5: it has no usable id in the field 'id'",
        "Mail\tc\tother_type",
        "WorkerActor\ta\tduplicate",
        "WorkerActor\tb\tnot_running",
    ]
    skipped = json.loads(run_command("workers", "--all", "--json", **env).stdout)["skipped_records"]
    assert skipped[1] == {"actor_type": "Mail", "id": "c", "reason": "other_type", "problem": ""}


def test_workers_are_listed_by_type_and_id(tmp_path):
    (path := tmp_path / "w.yaml").write_text("[c, {id: z, actorType: Mail}, {id: b, status: running}, a]")
    lines = run_command("workers", KEEPALIVE_ROSTER=path).stdout.splitlines()
    assert lines[:4] == ["Mail\tz", "WorkerActor\ta", "WorkerActor\tb", "WorkerActor\tc"]


def test_workers_warns_of_a_wrong_mapping_or_key(redis_server):
    env = fill_redis(redis_server, 2)
    assert "Status values: running (2)" in run_command("workers", **env, KEEPALIVE_RUNNING_VALUES="active").stderr
    assert "Dapr puts the app id first" in run_command("workers", KEEPALIVE_ROSTER=redis_server.url).stderr


@pytest.mark.parametrize(
    ("module", "scheme", "extra"),
    [("redis", "redis", "redis"), ("sqlalchemy", "postgresql", "sql"), ("psycopg", "postgresql", "sql")],
)
def test_a_missing_extra_reports_the_install_command(module, scheme, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from dapr_keepalive.cli import main; main()"
    env = build_clean_env(KEEPALIVE_ROSTER=f"{scheme}://127.0.0.1:{allocate_port()}")
    result = subprocess.run([sys.executable, "-c", code, "workers"], env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"pip install '.[{extra}]'" in result.stderr


@pytest.mark.parametrize(
    ("env", "setting"),
    [
        ({"KEEPALIVE_ROSTER": "workers.csv"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "oracle://127.0.0.1/app"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "kit://"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "invoke://app"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "mongodb://me:hidden"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "mysql://me:hidden"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "http://me:hidden"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "dapr://statestore"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "sqlite://state.db"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "redis://:hidden@127.0.0.1:port"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "postgresql://me:hidden@127.0.0.1:port/app"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "redis://:hidden"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "postgresql://me:hidden"}, "KEEPALIVE_ROSTER"),
        ({"KEEPALIVE_ROSTER": "w.json", "KEEPALIVE_ROSTER_QUERY": "SELECT 1"}, "KEEPALIVE_ROSTER_QUERY"),
        ({"KEEPALIVE_RECORD_KEY": "worker"}, "KEEPALIVE_RECORD_KEY"),
        ({"KEEPALIVE_RECORD_KEY": "myapp||{type}||{id}||state"}, "KEEPALIVE_RECORD_KEY"),
    ],
)
def test_an_invalid_roster_setting_raises_setting_error(env, setting):
    with pytest.raises(SettingError, match=f"^{setting}:") as error_info:
        read_roster(**env)
    assert "hidden" not in str(error_info.value)


@pytest.mark.parametrize("is_password_correct", [True, False], ids=["correct", "wrong"])
@pytest.mark.parametrize("store", ["redis", "postgres", "mysql", "mongodb"])
def test_a_password_never_appears_in_any_output(store, is_password_correct, create_cluster, request):
    cluster = create_cluster(real=False)
    start_null_sidecar(cluster)
    if store == "redis":
        request.getfixturevalue("needs_redis")
        server = cluster.enter_context(
            RedisServer(cluster.work_directory, "--requirepass", PASSWORD, password=PASSWORD)
        )
        env = fill_redis(server, 2) | {"KEEPALIVE_ROSTER": server.url.replace("//", f"//:{PASSWORD}@")}
    else:
        env = getattr(stores, f"fill_{store}")(request.getfixturevalue(store), 2)
    if not is_password_correct:
        env["KEEPALIVE_ROSTER"] = re.sub(r"\w+-s3cret-word", "wrong%40s3cret", env["KEEPALIVE_ROSTER"])

    service = cluster.start_service(**env)
    results = map_in_parallel(lambda command: cluster.run_command(command, **env), ["workers", "sweep", "doctor"])
    assert [result.returncode for result in results[:2]] == [0 if is_password_correct else 1] * 2
    assert (
        wait_until(lambda: service.get_status()["roster"]["last_load"], "the first load")["failed"]
        is not is_password_correct
    )
    requests = [
        ("POST", "/admin/poke"),
        ("GET", "/admin/status"),
        ("GET", "/"),
        ("GET", "/readyz"),
        ("GET", "/metrics"),
    ]
    outputs = [send_http_request(service.port, *method_and_path)[1].decode() for method_and_path in requests]
    outputs += [service.process.log_path.read_text(), *(result.stdout + result.stderr for result in results)]
    assert "***@127.0.0.1" in outputs[1]
    assert [output for output in outputs if "s3cret" in output] == []
