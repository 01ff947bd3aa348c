"""Wraps each store that can hold a roster, with methods to write records and to simulate an outage."""

import json
import sqlite3
from contextlib import closing
from itertools import batched

import yaml
from redis.crc import key_slot

from dapr_keepalive.demo.processes import wait_until
from tests.benchmarks.stores import MYSQL_COLUMNS, POSTGRES_COLUMNS, RECORD_KEY, SQLITE_COLUMNS
from tests.rig.web_server import build_response


def to_key_value_pairs(records):
    return [(f"myapp||worker:{record['id']}", json.dumps(record)) for record in records]


def run_sqlite(path, statement, rows=((),)):
    with closing(sqlite3.connect(path, timeout=10)) as database, database:
        database.executemany(statement, rows)


class FileBackend:
    """An open file cannot become unavailable, so the outage is a partial write."""

    def __init__(self, path):
        self.path = path
        self.env = {"KEEPALIVE_ROSTER": path}

    def write_records(self, records):
        if self.path.suffix == ".jsonl":
            self.path.write_text("\n".join(map(json.dumps, records)) or "[]")
        else:
            dump = json.dumps(records) if self.path.suffix == ".json" else yaml.dump(records, Dumper=yaml.CSafeDumper)
            self.path.write_text(dump)

    def begin_outage(self):
        text = self.path.read_text()
        self.path.write_text(text[: text.index("running", len(text) * 3 // 4)] + '"')

    def end_outage(self):
        """Do nothing, because the next `write_records` ends the outage."""


class RedisBackend:
    def __init__(self, server):
        self.server = server
        self.env = {"KEEPALIVE_ROSTER": server.url, **RECORD_KEY}

    def write_records(self, records):
        pipeline = self.server.client.pipeline(transaction=False).flushall()
        for key, value in to_key_value_pairs(records):
            pipeline.hset(key, mapping={"data": value, "version": 1})
        pipeline.execute()

    def begin_outage(self):
        self.server.process.kill()

    def end_outage(self):
        self.server.start()


class RedisClusterBackend:
    """Two primaries share the hash slots."""

    def __init__(self, first, second, second_bus_port):
        self.servers = first, second
        self.env = {"KEEPALIVE_ROSTER": first.url, **RECORD_KEY}
        first.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        second.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        first.client.execute_command("CLUSTER", "MEET", "127.0.0.1", second.port, second_bus_port)
        self._wait_until_ready()

    def _wait_until_ready(self):
        wait_until(
            lambda: all(server.client.cluster("INFO")["cluster_state"] == "ok" for server in self.servers),
            "the cluster",
        )

    def write_records(self, records):
        pipelines = [server.client.pipeline(transaction=False).flushall() for server in self.servers]
        for key, value in to_key_value_pairs(records):
            pipelines[key_slot(key.encode()) // 8192].hset(key, mapping={"data": value, "version": 1})
        for pipeline in pipelines:
            pipeline.execute()

    def begin_outage(self):
        self.servers[1].process.kill()

    def end_outage(self):
        self.servers[1].start()
        self._wait_until_ready()


class PostgresBackend:
    """`version` is that of Dapr's component. Without it, the records are in a table of the user's own."""

    def __init__(self, server, version=None):
        self.server, self.version = server, version
        source_settings = RECORD_KEY if version else {"KEEPALIVE_ROSTER_QUERY": "SELECT * FROM state;"}
        self.env = {"KEEPALIVE_ROSTER": server.url, **source_settings}

    def write_records(self, records):
        columns = POSTGRES_COLUMNS.get(self.version, "id text, actor_type text, status text, routing text")
        self.server.execute(f"DROP TABLE IF EXISTS state; CREATE TABLE state ({columns})")
        target = "state (key, value)" if self.version else "state"
        with self.server.connect() as connection, connection.cursor().copy(f"COPY {target} FROM STDIN") as copy:
            for row in to_key_value_pairs(records) if self.version else to_rows(records):
                copy.write_row((row[0], row[1].encode()) if self.version == 2 else row)

    def begin_outage(self):
        self.server.kill()

    def end_outage(self):
        self.server.start()


class MysqlBackend:
    def __init__(self, server, *, query=False):
        self.server, self.query = server, query
        self.begin_outage, self.end_outage = server.kill, server.start
        source_settings = {"KEEPALIVE_ROSTER_QUERY": "SELECT * FROM state WHERE id LIKE '%';"} if query else RECORD_KEY
        self.env = {"KEEPALIVE_ROSTER": server.url, **source_settings}

    def write_records(self, records):
        """The records are padded, so that the socket's buffers cannot hold the whole result before an outage."""
        records = [record | {"note": "x" * 1500} for record in records]
        if self.query:
            self.server.execute(
                "CREATE OR REPLACE TABLE state (id TEXT, actor_type TEXT, status TEXT, routing TEXT, note TEXT)"
            )
            rows = [(*row, record["note"]) for row, record in zip(to_rows(records), records, strict=True)]
            self.server.execute("INSERT INTO state VALUES (%s, %s, %s, %s, %s)", rows)
        else:
            self.server.execute(f"CREATE OR REPLACE TABLE state ({MYSQL_COLUMNS})")
            self.server.execute("INSERT INTO state (id, value) VALUES (%s, %s)", to_key_value_pairs(records))


class MongoBackend:
    def __init__(self, server):
        self.server = server
        self.begin_outage, self.end_outage = server.kill, server.start
        self.env = {"KEEPALIVE_ROSTER": server.url, **RECORD_KEY}

    def write_records(self, records):
        self.server.collection.drop()
        documents = [{"_id": f"myapp||worker:{record['id']}", "value": record} for record in records]
        self.server.collection.insert_many([{"_id": "another app's"}, *documents])


class SentinelBackend(RedisBackend):
    """The first Sentinel in the URL is down."""

    def __init__(self, server, sentinel_port, closed_port):
        super().__init__(server)
        hosts = f"127.0.0.1:{closed_port},127.0.0.1:{sentinel_port}"
        self.env["KEEPALIVE_ROSTER"] = f"redis://{hosts}/0?sentinelMasterName=main&sentinelPassword=watch"


class UrlBackend:
    """A reply is downloaded completely at the start of a load, so the outage truncates the next one."""

    def __init__(self, server, env, *, lines):
        self.server, self.env, self.lines = server, env, lines

    def write_records(self, records):
        lines = build_response("\n".join(map(json.dumps, records)) or "[]", "application/x-ndjson")
        self.server.replies["/workers"] = lines if self.lines else build_response(json.dumps(records))

    def begin_outage(self):
        self.server.replies["/workers"] = self.server.replies["/workers"][:-5000]

    def end_outage(self):
        """Do nothing, because the next `write_records` ends the outage."""


class SqliteBackend:
    def __init__(self, path, *, query=False):
        self.path, self.query = path, query
        source_settings = {"KEEPALIVE_ROSTER_QUERY": "SELECT * FROM state;"} if query else RECORD_KEY
        self.env = {"KEEPALIVE_ROSTER": f"sqlite:///{path}", **source_settings}

    def write_records(self, records):
        self.path.unlink(missing_ok=True)
        if self.query:
            run_sqlite(self.path, "CREATE TABLE state (id TEXT, actor_type, status, routing)")
            run_sqlite(self.path, "INSERT INTO state VALUES (?, ?, ?, ?)", to_rows(records))
        else:
            run_sqlite(self.path, f"CREATE TABLE state ({SQLITE_COLUMNS})")
            run_sqlite(self.path, "INSERT INTO state (key, value) VALUES (?, ?)", to_key_value_pairs(records))

    def begin_outage(self):
        """Truncate the file, as if the disk had lost its pages."""
        self.path.write_bytes(b"")

    def end_outage(self):
        """Do nothing, because the next `write_records` ends the outage."""


class DaprBackend:
    """The roster is read through the service's sidecar, and the outage kills that sidecar."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.env = cluster.build_service_env(KEEPALIVE_ROSTER="dapr://statestore/workers")

    def write_records(self, records):
        values = {f"worker:{record['id']}": record for record in records}
        values["workers"] = [record["id"] for record in records]
        for items in batched(values.items(), 100, strict=False):  # The store's timeout covers a whole request.
            self.cluster.save_state(dict(items), self.cluster.client)

    def begin_outage(self):
        self.cluster.client.process.kill()

    def end_outage(self):
        self.cluster.client.process.start()
        self.cluster.client.wait_for_placement()


def to_rows(records):
    return [tuple(map(record.get, ("id", "actorType", "status", "routing"))) for record in records]
