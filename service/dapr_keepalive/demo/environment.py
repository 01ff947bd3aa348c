"""Sets up the demo's sidecars, store and broker, with real Dapr and Redis if they are installed."""

import asyncio
import json
import shutil
import socket
import sys
from collections.abc import Mapping

from dapr_keepalive.demo.cluster import LOOPBACK, Host, LocalCluster, SidecarProcess, can_kit_use_redis
from dapr_keepalive.demo.processes import allocate_port

_REDIS_SETTINGS = {"poolSize": "200", "readTimeout": "30s", "processingTimeout": "2s", "redeliverInterval": "1000"}
_RETRY_POLICY = {
    "policies": {"retries": {"redelivery": {"policy": "constant", "duration": "100ms", "maxRetries": -1}}},
    "targets": {"components": {"pubsub": {"inbound": {"retry": "redelivery"}}}},
}


class DemoEnvironment:
    """`host` is the current host. Messages pass from one sidecar to another only with Redis."""

    host: Host
    client: SidecarProcess

    def __init__(self, cluster: LocalCluster) -> None:
        self.cluster = cluster
        self.redis_program = shutil.which("redis-server") if cluster.is_real_dapr and can_kit_use_redis() else None
        self.handled_log = cluster.work_directory / "handled.log"

    @property
    def description(self) -> str:
        if not self.cluster.is_real_dapr:
            return "the [bold]stand-in sidecar[/], which is not Dapr. With `dapr init --slim`, it uses Dapr"
        return f"[bold]real Dapr[/], with SQLite and {'Redis' if self.redis_program else 'the in-memory broker'}"

    @property
    def publisher(self) -> SidecarProcess:
        return self.client if self.redis_program else self.host.sidecar

    async def start(self) -> None:
        store_settings = {"connectionString": "state.db", "busyTimeout": "10s", "actorStateStore": "true"}
        self._write_component("statestore", "state.sqlite", store_settings)
        if self.redis_program:
            port = allocate_port()
            server = self.cluster.start_process(
                "redis", [self.redis_program, "--bind", LOOPBACK, "--port", str(port), "--save", ""]
            )
            self._write_component("pubsub", "pubsub.redis", {"redisHost": f"{LOOPBACK}:{port}", **_REDIS_SETTINGS})
            self._write_resource("Resiliency", "keepalive", _RETRY_POLICY)
            await asyncio.to_thread(server.wait_until, lambda: _is_port_open(port), "Redis")
        else:
            self._write_component("pubsub", "pubsub.in-memory", {})
        if self.cluster.is_real_dapr:
            self.cluster.start_placement()
        self.host = self._add_host()
        self.client = self.cluster.add_client()
        await asyncio.to_thread(self.host.wait_until_ready)
        await asyncio.to_thread(self.client.wait_for_placement)

    def kill_and_restart_host(self) -> None:
        """With Redis the sidecar is killed too, as when a pod is lost. Otherwise it holds the broker, and stays up."""
        self.host.app.kill()
        if self.redis_program:
            self.host.sidecar.process.restart()
        self.host.app.start()

    async def replace_host(self) -> None:
        """With Redis, start a new host before the old one gets SIGTERM. Otherwise restart the app."""
        old_host = self.host
        if self.redis_program:
            self.host = self._add_host()
            await asyncio.to_thread(self.host.wait_until_ready)
            await asyncio.sleep(1)
            old_host.sidecar.process.terminate()
        old_host.app.terminate()
        await asyncio.to_thread(old_host.app.wait)
        if not self.redis_program:
            old_host.app.start()
            await asyncio.to_thread(old_host.wait_until_ready)

    def _add_host(self) -> Host:
        return self.cluster.add_host(
            [sys.executable, "-m", "dapr_keepalive.demo.host"], {"DEMO_HANDLED_LOG": str(self.handled_log)}
        )

    def _write_component(self, name: str, component_type: str, settings: dict[str, str]) -> None:
        metadata = [{"name": setting, "value": value} for setting, value in settings.items()]
        self._write_resource("Component", name, {"type": component_type, "version": "v1", "metadata": metadata})

    def _write_resource(self, kind: str, name: str, spec: Mapping[str, object]) -> None:
        resource = {"apiVersion": "dapr.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.cluster.components_directory.mkdir(exist_ok=True)
        (self.cluster.components_directory / f"{name}.yaml").write_text(json.dumps(resource))


def _is_port_open(port: int) -> bool:
    socket.create_connection((LOOPBACK, port)).close()
    return True
