"""Measures how fast each source loads, against a bare fetch and parse by its own library."""

import gc
import http.client
import json
import math
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from timeit import timeit

import aiohttp
import msgspec
import pymongo
import redis
import sqlalchemy as sa
import uvloop
import yaml

from dapr_keepalive.cli.commands import GC_THRESHOLD
from dapr_keepalive.core.model import Limits
from dapr_keepalive.core.roster.classify import Rules
from dapr_keepalive.core.roster.load import RosterLoad
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import allocate_port
from dapr_keepalive.keeper.loader import run_load
from dapr_keepalive.rosters.factory import RosterLocation, open_source
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.index import compute_index_shard, get_index_type
from tests.benchmarks import stores
from tests.benchmarks.figures import print_figure
from tests.benchmarks.gauges import read_peak_megabytes
from tests.rig.cluster import ClusterFixture, generate_ids
from tests.rig.database_servers import MARIADBD, MONGOD, MongoServer, MysqlServer
from tests.rig.null_sidecar import start_null_sidecar
from tests.rig.postgres_server import INITDB, PostgresServer
from tests.rig.redis_server import REDIS_SERVER, RedisServer
from tests.rig.web_server import WebServer, build_response

WORKER_COUNT, MILLION = 100_000, 1_000_000
ALLOWANCE_SECONDS = 4e-6 * WORKER_COUNT
decode_json = msgspec.json.Decoder().decode


def drain_iterator(values):
    deque(values, maxlen=0)


def fetch_json(env):
    decode_json(Path(env["KEEPALIVE_ROSTER"]).read_bytes())


def fetch_json_lines(env):
    with Path(env["KEEPALIVE_ROSTER"]).open("rb") as file:
        drain_iterator(map(decode_json, file))


def fetch_yaml(env):
    yaml.load(Path(env["KEEPALIVE_ROSTER"]).read_bytes(), yaml.CBaseLoader)


def fetch_redis(env):
    with redis.Redis.from_url(env["KEEPALIVE_ROSTER"]) as client:
        cursor = None
        while cursor != 0:
            cursor, keys = client.scan(cursor or 0, match="myapp||worker:*", count=1000)
            pipeline = client.pipeline(transaction=False)
            for key in keys:
                pipeline.hget(key, "data")
            drain_iterator(map(decode_json, pipeline.execute()))


def fetch_sql(env, value="value", key="key"):
    url = env["KEEPALIVE_ROSTER"].replace("postgresql:", "postgresql+psycopg:")
    query = sa.text(f"SELECT {key}, {value} FROM state WHERE {key} LIKE 'myapp||worker:%'")
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        for rows in connection.execution_options(yield_per=1000).execute(query).partitions(1000):
            drain_iterator(decode_json(value) for _, value in rows)


def fetch_mysql(env):
    url = env["KEEPALIVE_ROSTER"].replace("mysql:", "mysql+pymysql:") + "/dapr_state_store"
    fetch_sql({"KEEPALIVE_ROSTER": url}, key="id")


def fetch_mongodb(env):
    with pymongo.MongoClient(env["KEEPALIVE_ROSTER"]) as client:
        query = {"_id": {"$regex": r"^myapp\|\|worker:"}}
        drain_iterator(client.daprStore.daprCollection.find(query, {"value": True}, batch_size=1000))


def fetch_url(env):
    url = env["KEEPALIVE_ROSTER"]
    invoke_url = f"http://127.0.0.1:{env.get('DAPR_HTTP_PORT')}/v1.0/invoke/shop/method/workers"

    async def fetch_response():
        async with aiohttp.request("GET", invoke_url if url.startswith("invoke") else url) as response:
            decode_json(await response.read())

    uvloop.run(fetch_response())


def fetch_dapr_state(env):
    port = env["DAPR_HTTP_PORT"]
    ids = decode_json(send_http_request(port, "GET", "/v1.0/state/app-records/workers")[1])
    for start in range(0, len(ids), 500):
        request = {"keys": [f"worker:{name}" for name in ids[start : start + 500]], "parallelism": 16}
        decode_json(send_http_request(port, "POST", "/v1.0/state/app-records/bulk", msgspec.json.encode(request))[1])


def load_roster(env):
    async def read_source():
        url, port = env["KEEPALIVE_ROSTER"], env.get("DAPR_HTTP_PORT") or allocate_port()
        key = env.get("KEEPALIVE_RECORD_KEY", "worker:{id}")
        async with Sidecar(Endpoint(f"http://127.0.0.1:{port}", "")) as sidecar:
            source = open_source(RosterLocation(url, "roster", key, None, None), sidecar)
            return await run_load(RosterLoad(Scheduler(Limits()), Rules()), source)

    summary = uvloop.run(read_source())
    assert (summary.workers, summary.error) == (WORKER_COUNT, None), summary


def compare_load_times(name, env, fetch_baseline, run_count):
    """Return the target for the load, in seconds. Runs are interleaved, so that background load affects both."""
    min_seconds = {fetch_baseline: math.inf, load_roster: math.inf}
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)  # The CLI commands set the same threshold.
    for function in [fetch_baseline, load_roster] * run_count:
        gc.collect()
        started_at = time.perf_counter()
        function(env)
        min_seconds[function] = min(min_seconds[function], time.perf_counter() - started_at)
    gc.set_threshold(*thresholds)
    target_seconds = min_seconds[fetch_baseline] + ALLOWANCE_SECONDS
    print_figure(f"{name}: bare fetch and parse of {WORKER_COUNT:,}", min_seconds[fetch_baseline], "s")
    print_figure(f"{name}: load of {WORKER_COUNT:,}", min_seconds[load_roster], "s", at_most=target_seconds)
    return target_seconds


@contextmanager
def create_cluster(work_directory, name, **options):
    (work_directory / name).mkdir()
    with ClusterFixture(work_directory / name, **options) as cluster:
        yield cluster


def measure_million_load(name, work_directory, env):
    """Return the load's seconds, the maximum /healthz latency and the peak MB. The load starts as the port opens."""
    with create_cluster(work_directory, name, real=False) as cluster:
        start_null_sidecar(cluster)
        service = cluster.start_service(**env)
        started_at, max_latency = time.perf_counter(), 0.0
        connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)
        while not service.is_ready():
            for _ in range(5):
                requested_at = time.perf_counter()
                connection.request("GET", "/healthz")
                connection.getresponse().read()
                max_latency = max(max_latency, time.perf_counter() - requested_at)
                time.sleep(0.02)
        roster = service.get_status()["roster"]
        load_seconds = time.perf_counter() - started_at - roster["age_seconds"]
        connection.close()
        peak_megabytes = read_peak_megabytes(service.process)
    assert roster["last_load"]["workers"] == MILLION, roster
    return load_seconds, max_latency, peak_megabytes


def report_million_load(name, work_directory, env, target_seconds):
    load_seconds, max_latency, peak_megabytes = measure_million_load(name, work_directory, env)
    print_figure(f"{name}: load of {MILLION:,} by serve", load_seconds, "s", at_most=12 * target_seconds)
    print_figure(f"{name}: slowest /healthz meanwhile", max_latency * 1000, "ms", at_most=250)
    print_figure(f"{name}: peak memory", peak_megabytes, "MB", at_most=400)


def measure_dapr_sources(work_directory, web_server):
    with create_cluster(work_directory, "dapr", real=True, store="redis") as cluster:
        stores.fill_redis(cluster.redis, WORKER_COUNT)
        cluster.redis.client.hset(
            "myapp||workers", mapping={"data": json.dumps(generate_ids(WORKER_COUNT)), "version": 1}
        )
        cluster.local_cluster.sidecar_flags = ["--max-body-size=16Mi"]
        cluster.start()
        state_env = cluster.build_service_env(KEEPALIVE_ROSTER="dapr://app-records/workers")
        compare_load_times("dapr:// on Redis", state_env, fetch_dapr_state, 5)

        cluster.local_cluster.add_client("--app-id=shop", f"--app-port={web_server.port}").wait_for_placement()
        compare_load_times(
            "invoke://", cluster.build_service_env(KEEPALIVE_ROSTER="invoke://shop/workers"), fetch_url, 5
        )

        for shard, ids in groupby(sorted(generate_ids(WORKER_COUNT), key=compute_index_shard), compute_index_shard):
            assert (
                cluster.call_actor(shard, "Enter", {"ids": list(ids), "at": 1}, get_index_type("WorkerActor"))[0] == 200
            )
        index_env = cluster.build_service_env(KEEPALIVE_ROSTER="kit://WorkerActor")
        cluster.hosts[0].app.restart()
        cluster.hosts[0].wait_until_ready()
        timings = [
            (timeit(partial(load_roster, index_env), number=1), timeit(partial(load_roster, state_env), number=1))
            for _ in range(4)
        ]
        index_seconds, state_seconds = map(min, zip(*timings, strict=True))
        print_figure("kit://: the first load after its host restarts", timings[0][0], "s", at_most=state_seconds)
        print_figure(f"kit://: load of {WORKER_COUNT:,}", index_seconds, "s", at_most=state_seconds)


def run(work_directory):
    def measure_source(name, fill_store, fetch_baseline, *, run_count=5, include_million=True):
        target_seconds = compare_load_times(name, fill_store(WORKER_COUNT), fetch_baseline, run_count)
        if include_million:
            report_million_load(name, work_directory, fill_store(MILLION), target_seconds)

    measure_source("JSON", partial(stores.fill_file, work_directory, suffix=".json"), fetch_json, include_million=False)
    measure_source("JSON Lines", partial(stores.fill_file, work_directory), fetch_json_lines)
    measure_source(
        "YAML",
        partial(stores.fill_file, work_directory, suffix=".yaml"),
        fetch_yaml,
        run_count=1,
        include_million=False,
    )
    measure_source("SQLite", partial(stores.fill_sqlite, work_directory), fetch_sql)
    with ExitStack() as stack:
        if INITDB:
            fill_store = partial(stores.fill_postgres, stack.enter_context(PostgresServer()))
            measure_source(
                "PostgreSQL v1",
                partial(fill_store, version=1),
                partial(fetch_sql, value="value::text"),
                include_million=False,
            )
            measure_source("PostgreSQL v2", fill_store, fetch_sql)
        else:
            print("  skipped PostgreSQL: it is not installed")
    for name, program, server_type, fill_store, fetch_baseline in (
        ("MySQL", MARIADBD, MysqlServer, stores.fill_mysql, fetch_mysql),
        ("MongoDB", MONGOD, MongoServer, stores.fill_mongodb, fetch_mongodb),
        ("Redis", REDIS_SERVER, RedisServer, stores.fill_redis, fetch_redis),
    ):
        if not program:
            print(f"  skipped {name}: it is not installed")
            continue
        with server_type(work_directory) as server:
            measure_source(name, partial(fill_store, server), fetch_baseline)
    with WebServer() as web_server:
        web_server.replies["/workers"] = build_response(
            Path(stores.fill_file(work_directory, WORKER_COUNT, ".json")["KEEPALIVE_ROSTER"]).read_bytes()
        )
        compare_load_times("http://", {"KEEPALIVE_ROSTER": f"{web_server.url}/workers"}, fetch_url, 5)
        if is_dapr_installed() and REDIS_SERVER:
            measure_dapr_sources(work_directory, web_server)
        else:
            print("  skipped dapr://, invoke:// and kit://: they need Dapr and Redis")
