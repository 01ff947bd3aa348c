"""Fills each store with running workers `w0`, `w1`, … and returns the settings that read them.

Each function replaces the previous call's records. Where a store can generate the records, it does, for speed.
"""

import json
import sqlite3
from contextlib import closing

RECORD = '{"id":"w%s","status":"running","routing":"runtime"}'
KEY_PREFIX = "myapp||worker:w"
RECORD_KEY = {"KEEPALIVE_RECORD_KEY": "myapp||worker:{id}"}

POSTGRES_COLUMNS = {
    1: "key text PRIMARY KEY, value jsonb NOT NULL, isbinary boolean NOT NULL DEFAULT false, expiredate timestamptz",
    2: "key text PRIMARY KEY, value bytea NOT NULL, expires_at timestamptz",
}
SQLITE_COLUMNS = "key TEXT PRIMARY KEY, value TEXT, is_binary BOOLEAN DEFAULT false, expiration_time TIMESTAMP"
MYSQL_COLUMNS = "id VARCHAR(255) PRIMARY KEY, value JSON, isbinary BOOLEAN DEFAULT false, expiredate TIMESTAMP NULL"

_REDIS_SCRIPT = """
for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do
    redis.call('HSET', ARGV[3] .. n, 'data', string.format(ARGV[4], n), 'version', 1)
end
"""


def fill_redis(server, count):
    server.client.flushall()
    for start_index in range(0, count, 50_000):
        server.client.eval(_REDIS_SCRIPT, 0, start_index, min(start_index + 50_000, count) - 1, KEY_PREFIX, RECORD)
    return {"KEEPALIVE_ROSTER": server.url, **RECORD_KEY}


def fill_postgres(server, count, version=2):
    """`version` is the version of Dapr's PostgreSQL component."""
    value = "format(%s::text, n)::jsonb" if version == 1 else "convert_to(format(%s::text, n), 'UTF8')"
    server.execute(f"DROP TABLE IF EXISTS state; CREATE UNLOGGED TABLE state ({POSTGRES_COLUMNS[version]})")
    server.execute(
        f"INSERT INTO state (key, value) SELECT %s::text || n, {value} FROM generate_series(0, %s::int) n",
        [KEY_PREFIX, RECORD, count - 1],
    )
    server.execute("VACUUM ANALYZE state")
    return {"KEEPALIVE_ROSTER": server.url, **RECORD_KEY}


def fill_mysql(server, count):
    server.execute(f"CREATE OR REPLACE TABLE state ({MYSQL_COLUMNS})")
    record = f"REPLACE('{RECORD}', '%s', seq)"
    server.execute(
        f"INSERT INTO state (id, value) SELECT CONCAT('{KEY_PREFIX}', seq), {record} FROM seq_0_to_{count - 1}"
    )
    return {"KEEPALIVE_ROSTER": server.url, **RECORD_KEY}


def fill_mongodb(server, count):
    server.collection.drop()
    for start_index in range(0, count, 50_000):
        numbers = range(start_index, min(start_index + 50_000, count))
        server.collection.insert_many({"_id": f"{KEY_PREFIX}{n}", "value": json.loads(RECORD % n)} for n in numbers)
    return {"KEEPALIVE_ROSTER": server.url, **RECORD_KEY}


def fill_sqlite(work_directory, count):
    (path := work_directory / "roster.db").unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"CREATE TABLE state ({SQLITE_COLUMNS})")
        database.execute(
            "WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers LIMIT ?) "
            "INSERT INTO state (key, value) SELECT ? || n, printf(?, n) FROM numbers",
            [count, KEY_PREFIX, RECORD],
        )
    return {"KEEPALIVE_ROSTER": f"sqlite:///{path}", **RECORD_KEY}


def fill_file(work_directory, count, suffix=".jsonl"):
    """`suffix` is .json, .jsonl or .yaml."""
    with (path := work_directory / f"roster{suffix}").open("w") as file:
        if suffix == ".json":
            file.write("[" + ",\n".join(RECORD % number for number in range(count)) + "]")
        else:
            entry = "- id: w%s\n  status: running\n  routing: runtime\n" if suffix == ".yaml" else RECORD + "\n"
            file.writelines(entry % number for number in range(count))
    return {"KEEPALIVE_ROSTER": str(path)}
