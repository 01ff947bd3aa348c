"""Runs `dapr-keepalive router` beside its own sidecar, and calls it as another app does."""

import json
from urllib.parse import quote

import pytest

from dapr_keepalive.demo.cluster import Host, can_kit_use_redis, send_http_request
from dapr_keepalive.demo.processes import allocate_port
from tests.rig.cluster import COMMAND

ROUTER_APP_ID = "keepalive-router"


def create_subscription(topic, method="OnMessage", *, batch=False, **options):
    """Return the body that subscribes to `to-TOPIC`. `options` are those of the topic."""
    return {"method": method, "topics": [{"pubsub": "pubsub", "name": f"to-{topic}", **options}], "batch": batch}


class RouterApp:
    """It needs a cluster on real Dapr that has been started. `env` is for both the app and its sidecar.

    `flags` are for the sidecar.
    """

    def __init__(self, cluster, actor_type="WorkerActor", command=(*COMMAND, "router"), flags=(), **env):
        if cluster.redis and not cluster.broker and not can_kit_use_redis():
            pytest.skip("the router on Redis needs Dapr 1.18.5 or later")
        self._cluster, self._actor_type = cluster, actor_type
        port, local_cluster = allocate_port(), cluster.local_cluster
        sidecar = local_cluster._start_daprd(ROUTER_APP_ID, f"--app-port={port}", *flags)
        if env:
            sidecar.process.env |= env
            sidecar.process.restart()
        process = local_cluster.start_process("router", command, env | sidecar.env | {"APP_PORT": str(port)})
        self.host = Host(process, port, sidecar)
        self.wait_until_ready()

    def wait_until_ready(self):
        self.host.wait_until_ready()
        self.host.app.wait_until(lambda: self.send_request("GET", "absent")[0] == 404, "the router to be invoked")

    def send_request(self, method, actor_id, body=None, actor_type=None):
        """Return the status and the JSON reply, or None for an empty one. A `body` in bytes is sent unchanged."""
        path = "/".join(quote(name, safe="") for name in (actor_type or self._actor_type, actor_id))
        client = self._cluster.client
        status, reply = send_http_request(
            client.http_port,
            method,
            f"/v1.0/invoke/{ROUTER_APP_ID}/method/subscriptions/{path}",
            body if body is None or isinstance(body, bytes) else json.dumps(body).encode(),
            content_type="application/json",
            **({"dapr_api_token": client.token} if client.token else {}),
        )
        return status, json.loads(reply or "null")

    def subscribe_actor(self, actor_id, topic, **options):
        status, reply = self.send_request("PUT", actor_id, create_subscription(topic, **options))
        assert status == 200 and reply["listening"], reply
        return reply

    def get_subscription(self, actor_id, actor_type=None):
        status, reply = self.send_request("GET", actor_id, actor_type=actor_type)
        assert status == 200, reply
        return reply
