import base64
from functools import partial
from types import SimpleNamespace

import pytest

from tests.integration.rosters.backends import PostgresBackend, SqliteBackend, run_sqlite
from tests.integration.rosters.reading import read_error, read_ids, read_roster

RUNNING = '{"status": "running"}'


@pytest.fixture(params=["postgres", "sqlite"])
def database(request, tmp_path):
    """Return a database with Dapr's state table, which holds the running worker `a`."""
    if request.param == "postgres":
        backend = PostgresBackend(server := request.getfixturevalue("postgres"), 1)
        execute = server.execute
    else:
        backend, execute = SqliteBackend(tmp_path / "state.db"), partial(run_sqlite, tmp_path / "state.db")
    backend.write_records([{"id": "a", "status": "running"}])
    return SimpleNamespace(env=backend.env, execute=execute, is_postgres=request.param == "postgres")


def test_a_pattern_is_literal_outside_its_placeholders(database):
    for key in (r"a%_!\:real", r"axy!\:decoy", r"A%_!\:decoy"):
        database.execute(f"INSERT INTO state (key, value) VALUES ('{key}', '{RUNNING}')")
    assert read_ids(**database.env | {"KEEPALIVE_RECORD_KEY": r"a%_!\:{id}"}) == {"real"}


def test_binary_values_are_decoded_and_expired_keys_are_skipped(database):
    encoded = base64.b64encode(RUNNING.encode()).decode()
    binary_column, expiry_column = (
        ("isbinary", "expiredate") if database.is_postgres else ("is_binary", "expiration_time")
    )
    value = f'"{encoded}"' if database.is_postgres else encoded
    for name, year in {"past": 2001, "future": 2999}.items():
        row = f"'myapp||worker:{name}', '{value}', true, '{year}-01-01 00:00:00'"
        database.execute(f"INSERT INTO state (key, value, {binary_column}, {expiry_column}) VALUES ({row})")
    assert read_ids(**database.env) == {"a", "future"}


def test_the_table_name_is_configurable(database):
    database.execute('ALTER TABLE state RENAME TO "App State"')
    assert "KEEPALIVE_ROSTER_TABLE" in read_error(**database.env)
    for name in ("App State", "public.App State" if database.is_postgres else "main.App State"):
        assert read_ids(**database.env, KEEPALIVE_ROSTER_TABLE=name) == {"a"}


def test_the_error_for_a_table_without_daprs_schema_suggests_the_query_setting(database):
    database.execute("CREATE TABLE jobs (id text)")
    assert "KEEPALIVE_ROSTER_QUERY" in read_error(**database.env, KEEPALIVE_ROSTER_TABLE="jobs")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT '0042' UNION SELECT 'b:c' WHERE 'x' LIKE '%'", {"0042", "b:c"}),
        ("SELECT 7 AS id, 'Mail' AS actor_type", {"7"}),
        ("WITH jobs AS (SELECT 'j' AS id, 'RUNNING' AS status) SELECT * FROM jobs", {"j"}),
        ("SELECT value FROM state", {"a"}),
        ("SELECT key FROM state WHERE false", set()),
    ],
)
def test_a_query_returns_ids_columns_or_json(database, query, expected):
    assert read_ids(**database.env, KEEPALIVE_ROSTER_QUERY=query) == expected


def test_a_query_may_return_json_as_bytes(postgres):
    (backend := PostgresBackend(postgres, 2)).write_records([{"id": "a", "status": "running"}])
    assert read_ids(**backend.env, KEEPALIVE_ROSTER_QUERY="SELECT value FROM state") == {"a"}


def test_two_columns_with_one_name_are_rejected(database):
    assert "two columns" in read_error(**database.env, KEEPALIVE_ROSTER_QUERY="SELECT 1 AS id, 2 AS id")


@pytest.mark.parametrize(
    "query", ["DELETE FROM state RETURNING key", "DROP TABLE state", "SELECT 1; COMMIT; DELETE FROM state"]
)
def test_a_query_cannot_write(database, query):
    assert read_roster(**database.env, KEEPALIVE_ROSTER_QUERY=query).summary.failed
    assert read_ids(**database.env) == {"a"}


def test_a_select_that_writes_fails_in_the_read_only_transaction(postgres):
    postgres.execute("CREATE SEQUENCE numbers")
    assert "read-only" in read_error(KEEPALIVE_ROSTER=postgres.url, KEEPALIVE_ROSTER_QUERY="SELECT nextval('numbers')")


def test_an_infinite_query_times_out(database, monkeypatch):
    for module in ("sql", "postgres"):
        monkeypatch.setattr(f"dapr_keepalive.rosters.{module}.REPLY_TIMEOUT_SECONDS", 0.2)
    infinite_query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
    assert "timeout" in read_error(**database.env, KEEPALIVE_ROSTER_QUERY=infinite_query)


def test_a_missing_sqlite_file_is_an_error_and_is_not_created(tmp_path):
    assert "check that it exists" in read_error(KEEPALIVE_ROSTER=f"sqlite:///{tmp_path / 'absent.db'}")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("statement", ["DELETE FROM kept", "DROP TABLE kept"])
def test_on_mysql_a_query_cannot_write_and_a_missing_table_is_reported(mysql, statement):
    mysql.execute("CREATE OR REPLACE TABLE kept AS SELECT 1 AS id")
    assert "READ ONLY" in read_error(KEEPALIVE_ROSTER=mysql.url, KEEPALIVE_ROSTER_QUERY=statement)
    assert mysql.execute("SELECT * FROM kept") == ((1,),)
    assert "KEEPALIVE_ROSTER_TABLE" in read_error(KEEPALIVE_ROSTER=mysql.url, KEEPALIVE_ROSTER_TABLE="absent")


def test_a_missing_collection_is_not_an_empty_roster(mongodb):
    assert "no collection 'absent'" in read_error(KEEPALIVE_ROSTER=mongodb.url, KEEPALIVE_ROSTER_TABLE="absent")
