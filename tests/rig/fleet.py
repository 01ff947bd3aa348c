"""Sets up kit workers with failed messages, and reads their records from the store."""

import json
import sqlite3
from contextlib import closing

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import map_in_parallel

ADMIN_TOKEN = "fleet-s3cret"
KIT_ROSTER = {"KEEPALIVE_ROSTER": "kit://WorkerActor"}


def start_operated_service(cluster, **env):
    """Start `serve` with a token. `service.env` has the settings with which a command finds it."""
    service = cluster.start_service(**KIT_ROSTER | {"KEEPALIVE_ADMIN_TOKEN": ADMIN_TOKEN} | env).wait_for_sweep()
    service.env = {"KEEPALIVE_LISTEN": f"127.0.0.1:{service.port}", "KEEPALIVE_ADMIN_TOKEN": ADMIN_TOKEN}
    return service


def create_failed_messages(cluster, values_by_id):
    """Have each worker fail its values, and handle any later attempt. The host needs MAX_ATTEMPTS=1."""
    attempts = cluster.get_activity()["attempts"]
    cluster.set_fault_settings(
        fail_first={name: attempts.get(name, 0) + len(values_by_id[name]) for name in values_by_id}
    )

    def fail_values(actor_id):
        expected_count = cluster.get_reply(actor_id, "KeepaliveFailed")["failed"] + len(values_by_id[actor_id])
        for value in values_by_id[actor_id]:
            cluster.publish_message(actor_id, value)
        wait_until(
            lambda: cluster.get_reply(actor_id, "KeepaliveFailed")["failed"] == expected_count, "the messages to fail"
        )

    map_in_parallel(fail_values, values_by_id)


def wait_for_failed_count(service, count):
    wait_until(
        lambda: sum(each["messages_failed"] for each in service.get_status()["types"]) == count,
        f"the service to count {count} failed messages",
    )


def list_failed_values(cluster, actor_id):
    """Ask the worker itself, without the service."""
    return [json.loads(message["preview"]) for message in cluster.get_reply(actor_id, "KeepaliveFailed")["messages"]]


def read_state(cluster, key_pattern):
    """Return the rows of the SQLite store whose keys match the LIKE pattern."""
    with closing(sqlite3.connect(cluster.work_directory / "state.db")) as database:
        return dict(database.execute("SELECT key, value FROM state WHERE key LIKE ?", [key_pattern]))


def read_record_statuses(cluster):
    records = read_state(cluster, "myapp||WorkerActor||%||keepalive")
    return {key.split("||")[2]: json.loads(value)["status"] for key, value in records.items()}


def list_running_ids(cluster):
    return sorted(name for name, status in read_record_statuses(cluster).items() if status == "running")


def find_traces(cluster, actor_id):
    """Return the keys in the store that belong to `actor_id`, or whose values mention it."""
    return [key for key, value in read_state(cluster, "%").items() if actor_id in key + str(value)]
