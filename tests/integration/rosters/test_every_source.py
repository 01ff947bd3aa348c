"""Tests the behaviour that all roster sources share."""

from contextlib import ExitStack

import pytest

from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.integration.rosters import backends
from tests.integration.rosters.reading import RosterReader, read_roster
from tests.rig.cluster import generate_ids
from tests.rig.redis_server import RedisServer

SOURCES = [
    *("dapr", "stand_in", "json", "jsonl", "yaml", "redis", "cluster"),
    *("postgres-1", "postgres-2", "postgres-query", "sqlite", "sqlite-query"),
    *("mysql", "mysql-query", "mongodb", "sentinel", "http", "http-lines", "invoke"),
]


@pytest.fixture(scope="module")
def redis_cluster(needs_redis, tmp_path_factory):
    with ExitStack() as stack:
        work_directory, bus_ports = tmp_path_factory.mktemp("cluster"), [allocate_port(), allocate_port()]
        flags = ["--cluster-enabled", "yes", "--cluster-port"]
        servers = [stack.enter_context(RedisServer(work_directory, *flags, str(bus_port))) for bus_port in bus_ports]
        yield backends.RedisClusterBackend(*servers, bus_ports[1])


@pytest.fixture
def sentinel(redis_server, tmp_path):
    server = RedisServer(tmp_path, password="watch")
    (config := tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {server.port}\nrequirepass watch\n"
        f"sentinel monitor main 127.0.0.1 {redis_server.port} 1\n"
    )
    server.process.command[1:] = [config, "--sentinel"]
    with server:
        yield server


@pytest.fixture(params=SOURCES)
def backend(request, tmp_path):
    get_fixture = request.getfixturevalue
    match request.param.split("-"):
        case ["dapr" | "stand_in" as runtime]:
            return backends.DaprBackend(get_fixture(f"{runtime}_cluster"))
        case ["redis"]:
            return backends.RedisBackend(get_fixture("redis_server"))
        case ["cluster"]:
            return get_fixture("redis_cluster")
        case ["postgres", layout]:
            return backends.PostgresBackend(get_fixture("postgres"), None if layout == "query" else int(layout))
        case ["sqlite", *query]:
            return backends.SqliteBackend(tmp_path / "app données.db", query=bool(query))
        case ["mysql", *query]:
            return backends.MysqlBackend(get_fixture("mysql"), query=bool(query))
        case ["mongodb"]:
            return backends.MongoBackend(get_fixture("mongodb"))
        case ["sentinel"]:
            return backends.SentinelBackend(get_fixture("redis_server"), get_fixture("sentinel").port, allocate_port())
        case ["http", *lines]:
            return backends.UrlBackend(
                get_fixture("web"), {"KEEPALIVE_ROSTER": f"{get_fixture('web').url}/workers"}, lines=bool(lines)
            )
        case ["invoke"]:
            cluster, app_id = get_fixture("dapr_cluster"), f"app{get_fixture('web').port}"
            cluster.local_cluster.add_client(
                f"--app-id={app_id}", f"--app-port={get_fixture('web').port}"
            ).wait_for_placement()
            wait_until(
                lambda: cluster.client.send_request("GET", f"invoke/{app_id}/method/x")[0] == 404,
                "the app to be reachable through Dapr",
            )
            return backends.UrlBackend(
                get_fixture("web"),
                cluster.build_service_env(KEEPALIVE_ROSTER=f"invoke://{app_id}/workers"),
                lines=False,
            )
        case [suffix]:
            return backends.FileBackend(tmp_path / f"workers.{suffix}")


def build_running_records(ids):
    return [{"id": name, "status": "running"} for name in ids]


def test_the_same_records_give_the_same_workers_and_summary(backend):
    ids = ["0042", "no", "1e3", "night shift", "São-Paulo", "a+b%_*"]
    backend.write_records(
        [
            *build_running_records(ids),
            {"id": "mailer", "actorType": "MailActor", "status": " RUNNING ", "routing": "Runtime"},
            {"id": "resting", "status": "stopped"},
            {"id": "inline", "status": "running", "routing": "local"},
        ]
    )
    reader = read_roster(**backend.env)
    assert reader.workers == {("MailActor", "mailer")} | {("WorkerActor", name) for name in ids}
    summary = reader.summary
    assert (summary.error, summary.records, summary.skipped) == (None, 9, {"not_running": 1, "not_routed": 1})
    assert summary.status_values == {"running": 8, "stopped": 1}
    assert summary.routing_values == {"missing": 7, "runtime": 1, "local": 1}


def test_each_load_matches_the_current_records_including_an_empty_store(backend):
    reader = RosterReader(**backend.env)
    for records, expected in [
        (build_running_records("abc"), "abc"),
        ([*build_running_records("ad"), {"id": "b", "status": "stopped"}], "ad"),
        ([], ""),
    ]:
        backend.write_records(records)
        assert (reader.load_roster().ids, reader.summary.error) == (set(expected), None)


def test_an_outage_in_the_middle_of_a_load_keeps_the_last_good_roster(backend):
    ids = generate_ids(1200 if isinstance(backend, backends.DaprBackend) else 12_000)
    backend.write_records(build_running_records(ids))
    reader = read_roster(**backend.env)
    assert reader.ids == set(ids)
    try:
        reader.load_roster(on_first_batch=backend.begin_outage)
        if isinstance(backend, backends.UrlBackend) or str(backend.env["KEEPALIVE_ROSTER"]).endswith(
            (".json", ".yaml")
        ):
            # These sources are read completely at the start of a load.
            assert (reader.ids, reader.summary.error) == (set(ids), None)
            reader.load_roster()
        else:
            assert 0 < reader.summary.records < len(ids)
        assert reader.summary.error
        assert (reader.ids, reader.summary.error is None) == (set(ids), False)
    finally:
        backend.end_outage()
    backend.write_records(build_running_records(["w1", "new"]))
    assert (reader.load_roster().ids, reader.summary.error is None) == ({"w1", "new"}, True)
