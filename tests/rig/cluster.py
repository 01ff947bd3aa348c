"""Provides a cluster with the shipped components, on which tests run hosts and the service."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from dapr_keepalive.demo.cluster import LocalCluster, build_neutral_env, can_kit_use_redis, send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.streams import StreamClient
from tests.rig.brokers import BROKERS
from tests.rig.redis_server import RedisServer
from tests.rig.scheduler import SchedulerSet
from tests.rig.traffic import HandledLog

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "dapr_keepalive"]
APP_COMMAND = [sys.executable, "-m", "tests.rig.app"]
RELEASES = {"0.1.0": "07cea97", "0.2.0": "e3246bd"}
KIT_KEY = "myapp||{type}||{id}||keepalive"


def build_clean_env(**env):
    # The ports are closed, so that no test can reach a sidecar that it did not start.
    closed_ports = {"DAPR_HTTP_PORT": str(allocate_port()), "DAPR_GRPC_PORT": str(allocate_port())}
    return build_neutral_env() | closed_ports | {key: str(value) for key, value in env.items()}


def run_command(*arguments, **env):
    """Run `dapr-keepalive` with `arguments` until it exits."""
    return subprocess.run(
        [*COMMAND, *arguments], env=build_clean_env(**env), capture_output=True, text=True, timeout=120
    )


def create_stream_client(sidecar):
    return StreamClient(Endpoint("", f"127.0.0.1:{sidecar.grpc_port}"))


def read_shipped_settings(broker):
    component = yaml.safe_load((ROOT / "components" / broker / "pubsub.yaml").read_text())
    return {entry["name"]: entry["value"] for entry in component["spec"]["metadata"]}


def generate_ids(count, prefix="w"):
    return [f"{prefix}{number}" for number in range(count)]


def map_in_parallel(function, items, threads=16):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def pause_process(process, is_paused=True):
    process.child.send_signal(signal.SIGSTOP if is_paused else signal.SIGCONT)


@contextmanager
def pause_temporarily(process):
    pause_process(process)
    yield
    pause_process(process, False)


class RunningService:
    """Controls a process that runs `serve`."""

    def __init__(self, process, port, token):
        self.process, self.port = process, port
        self.headers = {"authorization": f"Bearer {token}"} if token else {}

    def send_request(self, method, path):
        status, body = send_http_request(self.port, method, path, **self.headers)
        return status, json.loads(body)

    def send_poke(self, path=""):
        return self.send_request("POST", f"/admin/poke{path}")[1]

    def get_status(self):
        return self.send_request("GET", "/admin/status")[1]

    def is_ready(self):
        return self.send_request("GET", "/readyz")[0] == 200

    def get_verdict(self):
        return self.get_status()["verdict"]

    def list_workers(self):
        """Return the status of each worker, by id."""
        return {worker["id"]: worker for worker in self.send_request("GET", "/admin/workers?limit=1000")[1]["workers"]}

    def wait_for_good_verdict(self, timeout=40):
        wait_until(
            lambda: self.get_verdict()["level"] == "good", f"a good verdict (see {self.process.log_path})", timeout
        )
        return self

    def wait_until_settled(self):
        """Wait until the signals work, and any incident from start-up has ended and takes no more evidence."""
        self.wait_for_sweep().wait_for_good_verdict()
        wait_until(lambda: not any(self.get_status()["signals"].values()), "the signals to start")
        wait_until(
            lambda: len(self.read_logs("incident ended")) >= len(self.get_status()["incidents"]), "incidents to end"
        )
        time.sleep(1.5)  # Each host gets a probe.
        return self

    def list_incidents(self):
        """Return the incidents other than start-up's, newest first."""
        return [incident for incident in self.get_status()["incidents"] if incident["cause"] != "found_deaf"]

    def count_workers(self, *states):
        return sum(type_status["states"][state] for type_status in self.get_status()["types"] for state in states)

    def wait_for_port(self):
        wait_until(lambda: self.send_request("GET", "/healthz"), f"the service's port (see {self.process.log_path})")
        return self

    def wait_for_sweep(self, timeout=40):
        """Poll the log, because polling the status of a large roster would slow the sweep."""
        log = self.process.log_path
        wait_until(lambda: "sweep finished" in log.read_text(), f"the first sweep (see {log})", timeout)
        return self

    def read_logs(self, event=None):
        lines = [json.loads(line) for line in self.process.log_path.read_text().splitlines()]
        return [line for line in lines if event in (None, line["event"])]


class ClusterFixture(ExitStack):
    """`store` names a directory in components/. `broker` names one whose pub/sub replaces the store's.

    `authority` is the program that places actors: "placement" or "scheduler". Only the store and the broker run until
    `start` is called.
    """

    def __init__(self, work_directory, *, real, store="local", broker=None, token=None, authority="placement"):
        super().__init__()
        self.work_directory, self.is_real_dapr = work_directory, real
        self.redis = self.enter_context(RedisServer(work_directory, durable=True)) if store == "redis" else None
        self.components_directory = work_directory / "components"
        self.components_directory.mkdir()
        for path in (ROOT / "components" / store).glob("*.yaml"):
            address = f"127.0.0.1:{self.redis.port}" if self.redis else ""
            (self.components_directory / path.name).write_text(path.read_text().replace("localhost:6379", address))
        self.broker = self.enter_context(BROKERS[broker](work_directory)) if broker in BROKERS else None
        if self.broker:
            text = (ROOT / "components" / broker / "pubsub.yaml").read_text()
            address = f"127.0.0.1:{self.broker.port}"
            (self.components_directory / "pubsub.yaml").write_text(text.replace(self.broker.default_address, address))
            self.remove_retry_policy()
        self.handled_log = HandledLog(work_directory / "handled.jsonl")
        self.local_cluster = self.enter_context(
            LocalCluster(work_directory, self.components_directory, is_real_dapr=real, token=token)
        )
        self.authority = authority
        self.placement = self.scheduler = self.client = None
        self.hosts = []

    def edit_component(self, name="pubsub", **settings):
        """Change `settings` for the sidecars that start from now on. A value of None removes the setting."""
        component = yaml.safe_load((path := self.components_directory / f"{name}.yaml").read_text())
        values = {entry["name"]: entry["value"] for entry in component["spec"]["metadata"]} | settings
        component["spec"]["metadata"] = [
            {"name": key, "value": str(value)} for key, value in values.items() if value is not None
        ]
        path.write_text(yaml.safe_dump(component))

    def add_resiliency(self, spec):
        """It applies to the sidecars that start from now on."""
        resource = {
            "apiVersion": "dapr.io/v1alpha1",
            "kind": "Resiliency",
            "metadata": {"name": "policy"},
            "spec": spec,
        }
        (self.components_directory / "policy.yaml").write_text(yaml.safe_dump(resource))

    def remove_retry_policy(self):
        """It applies to the sidecars that start from now on."""
        (self.components_directory / "resiliency.yaml").unlink(missing_ok=True)

    def use_store(self, store_type, version, **settings):
        """Replace the actor store, for the hosts that start from now on. The service's sidecar has no access to it."""
        (self.components_directory / "app-records.yaml").unlink()
        metadata = [{"name": name, "value": value} for name, value in (settings | {"actorStateStore": "true"}).items()]
        component = {"apiVersion": "dapr.io/v1alpha1", "kind": "Component", "metadata": {"name": "statestore"}}
        spec = {"type": f"state.{store_type}", "version": version, "metadata": metadata}
        (self.components_directory / "statestore.yaml").write_text(
            json.dumps(component | {"scopes": ["myapp"], "spec": spec})
        )

    def use_components_of_dapr_init(self):
        self.edit_component(**dict.fromkeys(read_shipped_settings("redis").keys() - {"redisHost"}))

    def unpack_release(self, version="0.1.0"):
        """Return the environment in which a host runs the released kit, or None if git lacks that commit."""
        command = ["git", "archive", RELEASES[version], "service", "components"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True)
        if archive.returncode:
            return None
        (work_directory := self.work_directory / "release").mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=work_directory, check=True)
        return {"PYTHONPATH": f"{work_directory / 'service'}{os.pathsep}{ROOT}"}

    def start(self, hosts=1, command=None, placement_flags=("--metadata-enabled",), **env):
        """Start placement, the hosts, and a sidecar for the service."""
        if self.authority == "scheduler":
            self.start_scheduler("--placement-enabled")
            self.local_cluster.sidecar_flags.append("--placement-host-address=")
        elif self.is_real_dapr:
            self.placement = self.local_cluster.start_placement(*placement_flags)
        added = [self.add_host(command, wait=False, **env) for _ in range(hosts)]
        self.client = self.local_cluster.add_client()
        for host in added:
            host.wait_until_ready()
        self.client.wait_for_placement()
        return self

    def start_scheduler(self, *flags, **options):
        """Sidecars that start from now on connect to it."""
        self.scheduler = SchedulerSet(self.local_cluster, *flags, **options)
        self.local_cluster.sidecar_flags.append(self.scheduler.sidecar_flag)
        return self.scheduler

    def add_host(self, command=None, *, wait=True, **env):
        env = {
            key: str(value) for key, value in ({"PYTHONPATH": ROOT, "HANDLED_LOG": self.handled_log.path} | env).items()
        }
        self.hosts.append(host := self.local_cluster.add_host(command or [sys.executable, "-m", "tests.rig.host"], env))
        if wait:
            host.wait_until_ready()
        return host

    def build_service_env(self, **env):
        return (self.client.env if self.client else {}) | {key: str(value) for key, value in env.items()}

    def start_service(self, *, interval=None, command=COMMAND, **env):
        """Start `serve`, and return as soon as its port is open."""
        port = allocate_port()
        env = self.build_service_env(KEEPALIVE_LISTEN=f"127.0.0.1:{port}", PYTHONPATH=ROOT) | self.build_service_env(
            **env
        )
        if interval:
            command = [sys.executable, "-m", "tests.rig.serve"]
            env["RUNTIME_WORKER_POKE_INTERVAL_SECONDS"] = str(interval)
        process = self.local_cluster.start_process("serve", [*command, "serve"], build_clean_env(**env))
        return RunningService(process, port, env.get("KEEPALIVE_ADMIN_TOKEN")).wait_for_port()

    def run_command(self, *arguments, **env):
        return run_command(*arguments, **self.build_service_env(**env))

    def write_file_roster(self, ids, actor_type="WorkerActor"):
        """Write `ids` to a roster file, and return the settings that read it."""
        (path := self.work_directory / "workers.json").with_suffix(".new").write_text(json.dumps(list(ids)))
        path.with_suffix(".new").replace(path)
        return {"KEEPALIVE_ROSTER": path, "KEEPALIVE_ACTOR_TYPE": actor_type}

    @property
    def kit_roster(self):
        """The settings that read the kit's own records."""
        url = self.redis.url if self.redis else f"sqlite:///{self.work_directory / 'state.db'}"
        return {"KEEPALIVE_ROSTER": url, "KEEPALIVE_RECORD_KEY": KIT_KEY}

    @property
    def placement_url(self):
        return f"http://127.0.0.1:{self.local_cluster.placement_health_port}"

    @property
    def metrics_url(self):
        """The metrics ports of both authorities, as the Helm chart names them."""
        placement_url = f"http://127.0.0.1:{self.local_cluster.placement_metrics_port}"
        return f"{placement_url},{self.scheduler.metrics_urls}" if self.scheduler else placement_url

    def get_active_ids(self):
        """Return the ids of the actors that the live hosts report as active."""
        return {name for host in self.list_live_hosts() for name in self.get_activity(host)["active"]}

    def save_state(self, values, sidecar=None):
        """Save `values` through `sidecar`, which defaults to the first host's."""
        items = [{"key": key, "value": value} for key, value in values.items()]
        status, body = (sidecar or self.hosts[0].sidecar).send_request("POST", "state/statestore", items)
        assert status == 204, body

    def call_actor(self, actor_id, method, value=None, actor_type="WorkerActor"):
        if method == "Start" and self.redis and not self.broker and not can_kit_use_redis():
            pytest.skip("kit workers on Redis need Dapr 1.18.5 or later")
        return self.client.send_request(
            "POST", f"actors/{actor_type}/{quote(actor_id, safe='')}/method/{method}", value
        )

    def start_workers(self, ids):
        for status, body in map_in_parallel(lambda actor_id: self.call_actor(actor_id, "Start"), ids):
            assert status == 200 and json.loads(body)["listening"], body
        return ids

    def start_subscribers(self, ids, topic, *, by_subject=False):
        """Each gets every message on `to-TOPIC`, or with `by_subject` those whose subject is its id."""

        def start_subscriber(actor_id):
            options = {"match": {"subject": actor_id}} if by_subject else {"fanout": True}
            reply = self.get_reply(actor_id, "Start", {f"to-{topic}": options})
            assert reply["listening"], reply

        map_in_parallel(start_subscriber, ids)
        return ids

    def publish_event(self, topic, value, **attributes):
        """Publish a CloudEvent with `attributes` to `to-TOPIC`."""
        sidecar = self.client if self.redis else self.hosts[0].sidecar
        event = {"specversion": "1.0", "id": os.urandom(8).hex(), "time": datetime.now(UTC).isoformat(), "data": value}
        event |= {"source": "test", "type": "test", "datacontenttype": "application/json"} | attributes
        status, body = send_http_request(
            sidecar.http_port,
            "POST",
            f"/v1.0/publish/pubsub/to-{topic}",
            json.dumps(event).encode(),
            content_type="application/cloudevents+json",
        )
        assert status == 204, body

    def publish_message(self, actor_id, value):
        """The in-memory broker is local to a sidecar, so without Redis this publishes through the first host's."""
        sidecar = self.client if self.redis else self.hosts[0].sidecar
        status, body = sidecar.send_request("POST", f"publish/pubsub/{quote(f'to-{actor_id}', safe='')}", value)
        assert status == 204, body

    def get_activity(self, host=None):
        return json.loads(send_http_request((host or self.hosts[0]).port, "GET", "/activity")[1])

    def set_fault_settings(self, host=None, **fault_settings):
        send_http_request((host or self.hosts[0]).port, "POST", "/fault-settings", json.dumps(fault_settings).encode())

    def release_held_calls(self):
        send_http_request(self.hosts[0].port, "POST", "/release")

    def list_live_hosts(self):
        return [host for host in self.hosts if host.app.child.poll() is None]

    def list_subscriptions(self, host=None):
        """Return the topics that the sidecars report as subscribed. A sidecar that is down has none."""
        topics = []
        for target_host in [host] if host else self.hosts:
            with suppress(OSError):
                status, body = target_host.sidecar.send_request("GET", "metadata")
                topics += (
                    [entry["topic"] for entry in json.loads(body).get("subscriptions", ())] if status == 200 else []
                )
        return topics

    def count_streams(self, host=None):
        """Return the number of open subscriptions of each worker."""
        return Counter(topic.removeprefix("to-") for topic in self.list_subscriptions(host) if topic.startswith("to-"))

    def wait_until_listening(self, ids, timeout=40):
        """Wait until each worker has exactly one subscription, and has handled a new message that is published once."""
        wait_until(lambda: self.count_streams() == dict.fromkeys(ids, 1), "exactly one subscription each", timeout)
        marker = os.urandom(4).hex()
        map_in_parallel(lambda actor_id: self.publish_message(actor_id, marker), ids)

        def have_all_handled():
            return {name for name, value, _ in self.handled_log.read_entries() if value == marker} == set(ids)

        wait_until(have_all_handled, "each worker to handle a message", timeout)

    def count_stored_messages(self, actor_id):
        """Return the number of messages in the worker's inbox, according to its latest index in the store."""
        prefix = f"myapp||WorkerActor||{actor_id}||keepalive-inbox-index-"
        if self.redis:
            values = {key.decode(): self.redis.client.hget(key, "data") for key in self.redis.client.keys(prefix + "*")}
        else:
            with closing(sqlite3.connect(self.work_directory / "state.db")) as database:
                values = dict(database.execute("SELECT key, value FROM state WHERE key LIKE ?", [prefix + "%"]))
        latest = max(values, key=lambda key: int(key.removeprefix(prefix)), default=None)
        return sum(end - first for _, first, end in json.loads(values.get(latest) or "{}").get("waiting", ()))

    def list_dead_letters(self):
        return [json.loads(fields[b"data"]) for _, fields in self.redis.client.xrange("keepalive-dead-WorkerActor")]

    def get_reply(self, actor_id, method="Touch", value=None):
        status, body = self.call_actor(actor_id, method, value)
        assert status == 200, body
        return json.loads(body)

    def kill_host(self, host):
        host.app.kill()
        host.sidecar.process.kill()

    def terminate_host(self, host):
        """Send SIGTERM to the app and its sidecar, as Kubernetes does. Return the seconds until the app exited."""
        started_at = time.monotonic()
        for process in (host.app, host.sidecar.process):
            process.child.terminate()
        host.app.child.wait(90)
        exit_seconds = time.monotonic() - started_at
        host.sidecar.process.child.wait(90)
        return exit_seconds

    def replace_hosts(self, command=None, delay_seconds=3, **env):
        """Terminate each host once a replacement is ready. Return the seconds that each old app took to exit."""
        seconds = []
        for old_host in self.list_live_hosts():
            self.add_host(command, **env)
            time.sleep(delay_seconds)
            seconds.append(self.terminate_host(old_host))
            time.sleep(delay_seconds)
        return seconds

    def restart_host(self, host):
        host.sidecar.process.start()
        host.app.start()
        host.wait_until_ready()
