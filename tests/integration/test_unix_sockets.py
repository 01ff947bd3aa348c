"""Tests the service and the kit with sidecars that listen only on Unix sockets."""

import tempfile

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import run_command


def test_a_kit_worker_is_healed_with_both_sidecars_on_unix_sockets(cluster_on_redis):
    cluster = cluster_on_redis.start(hosts=0)
    # The path of a socket is limited to about 100 bytes, which pytest's directories exceed.
    directory = cluster.enter_context(tempfile.TemporaryDirectory(prefix="Sockets-"))
    cluster.local_cluster.sidecar_flags.append(f"--unix-domain-socket={directory}")

    def build_endpoint_env(app_id):
        return {
            "DAPR_HTTP_ENDPOINT": f"unix://{directory}/dapr-{app_id}-http.socket",
            "DAPR_GRPC_ENDPOINT": f"unix://{directory}/dapr-{app_id}-grpc.socket",
            "DAPR_HTTP_PORT": 0,
            "DAPR_GRPC_PORT": 0,
        }

    host = cluster.add_host(wait=False, **build_endpoint_env("myapp"))
    cluster.local_cluster.add_client()
    wait_until(lambda: cluster.call_actor("a", "Start")[0] == 200, "a Start")
    settings = {"KEEPALIVE_ROSTER": "kit://WorkerActor", "KEEPALIVE_NOTICES": "notices/keepalive"}
    service = cluster.start_service(**settings, **build_endpoint_env("keepalive")).wait_until_settled()
    assert service.count_workers("listening") == 1
    host.app.restart()
    cluster.publish_message("a", "after the restart")
    wait_until(lambda: cluster.handled_log.list_values("a") == ["after the restart"], "the message")
    assert cluster.run_command("doctor", **settings, **build_endpoint_env("keepalive")).returncode == 0


@pytest.mark.parametrize(
    ("env", "exit_status", "expected_text"),
    [
        ({"DAPR_HTTP_ENDPOINT": "unix://"}, 2, "DAPR_HTTP_ENDPOINT: "),
        ({"DAPR_HTTP_PORT": 0}, 2, "DAPR_HTTP_PORT: "),
        ({"DAPR_HTTP_ENDPOINT": "unix:///absent.socket"}, 1, "unix:///absent.socket"),
        ({"DAPR_HTTP_ENDPOINT": f"unix:///{'x' * 200}"}, 1, "unix:///xxx"),
    ],
)
def test_an_invalid_socket_endpoint_prints_one_line_that_names_it(env, exit_status, expected_text):
    result = run_command("failed", "WorkerActor", "a", **env)
    [line] = result.stderr.splitlines()
    assert result.returncode == exit_status and expected_text in line
