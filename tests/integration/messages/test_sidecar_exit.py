"""An app that exits ends its sidecar only if that sidecar's own shutdown is stuck on Redis streams."""

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids, pause_process

FORCED_EXIT_LOG = "Force shutdown requested"
"""Dapr logs this before it exits with 1."""


@pytest.fixture
def cluster(cluster_on_redis):
    return cluster_on_redis.start(1, APP_COMMAND)


def start_busy_workers(cluster):
    """Pause the app with a message in flight for each worker, and return the workers."""
    workers = cluster.start_workers(generate_ids(30))
    pause_process(cluster.hosts[0].app)
    for worker in workers:
        cluster.publish_message(worker, "in flight")
    wait_until(
        lambda: all(cluster.redis.client.xpending(f"to-{worker}", "myapp")["pending"] for worker in workers),
        "the sidecar to read each message",
    )
    return workers


def test_a_sidecar_that_is_stuck_in_its_shutdown_is_ended_and_no_message_is_lost(cluster):
    workers, host = start_busy_workers(cluster), cluster.hosts[0]
    host.sidecar.process.child.terminate()
    wait_until(lambda: host.sidecar.send_request("GET", "healthz")[0] == 500, "the sidecar to begin its shutdown")
    host.app.child.terminate()
    pause_process(host.app, False)

    assert host.sidecar.process.child.wait(90) == 1
    assert FORCED_EXIT_LOG in host.sidecar.process.log_path.read_text()
    assert "shutdown is stuck" in host.app.log_path.read_text()
    cluster.add_host(APP_COMMAND)
    cluster.start_service(**cluster.kit_roster)
    assert wait_until(
        lambda: all(cluster.handled_log.list_values(worker) for worker in workers), "each message to be handled"
    )


def test_an_idle_sidecar_completes_its_own_shutdown(cluster):
    cluster.start_workers(generate_ids(30))
    cluster.terminate_host(host := cluster.hosts[0])
    assert host.sidecar.process.child.returncode == 0
    assert FORCED_EXIT_LOG not in host.sidecar.process.log_path.read_text()


def test_a_sidecar_that_is_not_shutting_down_outlives_its_app(cluster):
    start_busy_workers(cluster)
    host = cluster.hosts[0]
    host.app.child.terminate()
    pause_process(host.app, False)
    host.app.child.wait(90)
    assert FORCED_EXIT_LOG not in host.sidecar.process.log_path.read_text()
    assert host.sidecar.send_request("GET", "metadata")[0] == 200
