"""Runs Dapr on loopback in one directory: the real programs if they are installed, and otherwise the stand-in."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self

from dapr_keepalive.demo.processes import Process, allocate_port
from dapr_keepalive.sidecar.versions import DEFAULT_VERSION, FIRST_TO_END_RETRIES_ON_REDIS, parse_version

LOOPBACK = "127.0.0.1"
HOST_APP_ID, SERVICE_APP_ID = "myapp", "keepalive"


def find_dapr_program(program: str) -> str | None:
    """Search PATH, and then the directory in which `dapr init --slim` installs `program`."""
    return shutil.which(program) or shutil.which(program, path=Path.home() / ".dapr" / "bin")


def is_dapr_installed() -> bool:
    return bool(find_dapr_program("daprd") and find_dapr_program("placement"))


@cache
def can_kit_use_redis() -> bool:
    """Return whether the installed Dapr is recent enough for kit workers on Redis."""
    output = subprocess.check_output([find_dapr_program("daprd") or "daprd", "--version"], text=True)
    return (parse_version(output) or DEFAULT_VERSION) >= FIRST_TO_END_RETRIES_ON_REDIS


def build_neutral_env() -> dict[str, str]:
    """Return the environment without the user's Dapr settings, which could point a child at a real sidecar."""
    excluded_prefixes = ("DAPR_", "KEEPALIVE_", "RUNTIME_WORKER_", "APP_", "NAMESPACE")
    return {key: value for key, value in os.environ.items() if not key.startswith(excluded_prefixes)}


def send_http_request(
    port: int, method: str, path: str, body: bytes | None = None, **headers: str
) -> tuple[int, bytes]:
    """Send one request to `port` on loopback, with `path` unchanged. Return the status and the body."""
    connection = HTTPConnection(LOOPBACK, port, timeout=60)
    try:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read()
    except HTTPException as error:
        raise ConnectionError(error) from error
    finally:
        connection.close()


@dataclass
class SidecarProcess:
    process: Process
    http_port: int
    grpc_port: int
    token: str | None

    @property
    def env(self) -> dict[str, str]:
        ports = {"DAPR_HTTP_PORT": str(self.http_port), "DAPR_GRPC_PORT": str(self.grpc_port)}
        return ports | ({"DAPR_API_TOKEN": self.token} if self.token else {})

    def send_request(self, method: str, path: str, value: Any = None) -> tuple[int, bytes]:
        body = None if value is None else json.dumps(value).encode()
        token = {"dapr_api_token": self.token} if self.token else {}
        return send_http_request(
            self.http_port, method, f"/v1.0/{path}", body, content_type="application/json", **token
        )

    def wait_for_placement(self, *, is_host: bool = False) -> None:
        def is_connected() -> bool:
            status, body = self.send_request("GET", "metadata")
            actors = json.loads(body).get("actorRuntime", {}) if status == 200 else {}
            return actors.get("placement") == "placement: connected" and bool(actors.get("hostReady") or not is_host)

        self.process.wait_until(is_connected, "a sidecar to connect to placement")


@dataclass
class Host:
    app: Process
    port: int
    sidecar: SidecarProcess

    def wait_until_ready(self) -> None:
        self.app.wait_until(lambda: send_http_request(self.port, "GET", "/dapr/config"), "a host to listen")
        self.sidecar.wait_for_placement(is_host=True)


class LocalCluster:
    """Leaving its `with` block kills every process that it started."""

    def __init__(
        self, work_directory: Path, components_directory: Path, *, is_real_dapr: bool, token: str | None = None
    ) -> None:
        self.work_directory = work_directory
        self.components_directory = components_directory
        self.is_real_dapr = is_real_dapr
        self.token = token
        self.sidecar_flags: list[str] = []
        self.placement_port, self.placement_health_port, self.placement_metrics_port = (
            allocate_port() for _ in range(3)
        )
        self._processes: list[Process] = []
        self._stand_in_client: SidecarProcess | None = None
        self._config_path = work_directory / "dapr-config.yaml"
        # Dapr's default way to find other sidecars is multicast, which would leave this machine.
        resolver = {"component": "sqlite", "version": "v1", "configuration": {"connectionString": "names.db"}}
        spec = {"nameResolution": resolver, "tracing": {"samplingRate": "0"}}
        self.update_configuration(spec)
        for name in ("names.db", "state.db") if is_real_dapr else ():
            # If two sidecars create one database concurrently, one finds it locked and exits.
            with closing(sqlite3.connect(work_directory / name)) as database:
                database.execute("PRAGMA journal_mode = WAL")

    def update_configuration(self, spec: dict[str, Any]) -> None:
        """Merge `spec` into the Configuration of the sidecars that start from now on."""
        old_spec = json.loads(self._config_path.read_text())["spec"] if self._config_path.exists() else {}
        header = {"apiVersion": "dapr.io/v1alpha1", "kind": "Configuration", "metadata": {"name": "local"}}
        self._config_path.write_text(json.dumps(header | {"spec": old_spec | spec}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes):
            process.kill()

    def start_process(self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Process:
        process = Process(
            command, self.work_directory / f"{name}-{len(self._processes)}.log", build_neutral_env() | dict(env or {})
        )
        self._processes.append(process)
        process.start()
        return process

    def start_placement(self, *flags: str) -> Process:
        return self.start_process(
            "placement",
            [
                str(find_dapr_program("placement")),
                f"--port={self.placement_port}",
                f"--listen-address={LOOPBACK}",
                f"--healthz-port={self.placement_health_port}",
                f"--healthz-listen-address={LOOPBACK}",
                f"--initial-cluster=dapr-placement-0={LOOPBACK}:{allocate_port()}",
                f"--metrics-listen-address={LOOPBACK}",
                f"--metrics-port={self.placement_metrics_port}",
                *flags,
            ],
        )

    def add_host(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> Host:
        """Start a sidecar and `command`, whose app must listen on APP_PORT. The stand-in supports only one host."""
        port = allocate_port()
        sidecar = (
            self._start_daprd(HOST_APP_ID, f"--app-port={port}") if self.is_real_dapr else self._start_stand_in(port)
        )
        return Host(
            self.start_process("app", command, {**sidecar.env, "APP_PORT": str(port), **(env or {})}), port, sidecar
        )

    def add_client(self, *flags: str) -> SidecarProcess:
        """Return a sidecar for the service. With the stand-in, call `add_host` first."""
        return self._stand_in_client or self._start_daprd(SERVICE_APP_ID, *flags)

    def _start_daprd(self, app_id: str, *flags: str) -> SidecarProcess:
        http_port, grpc_port = allocate_port(), allocate_port()
        command = [
            str(find_dapr_program("daprd")),
            f"--app-id={app_id}",
            f"--dapr-listen-addresses={LOOPBACK}",
            f"--dapr-http-port={http_port}",
            f"--dapr-grpc-port={grpc_port}",
            f"--dapr-internal-grpc-listen-address={LOOPBACK}",
            f"--dapr-internal-grpc-port={allocate_port()}",
            f"--placement-host-address={LOOPBACK}:{self.placement_port}",
            f"--resources-path={self.components_directory}",
            f"--config={self._config_path}",
            "--enable-metrics=false",
            "--log-level=warn",
            *self.sidecar_flags,
            *flags,
        ]
        process = self.start_process(f"daprd-{app_id}", command, {"DAPR_HOST_IP": LOOPBACK, **self._token_env})
        return SidecarProcess(process, http_port, grpc_port, self.token)

    def _start_stand_in(self, app_port: int) -> SidecarProcess:
        host_port, client_port, grpc_port = allocate_port(), allocate_port(), allocate_port()
        arguments = map(str, (self.components_directory, app_port, host_port, client_port, grpc_port))
        process = self.start_process(
            "stand-in", [sys.executable, "-m", "dapr_keepalive.demo.standin", *arguments], self._token_env
        )
        self._stand_in_client = SidecarProcess(process, client_port, grpc_port, self.token)
        return SidecarProcess(process, host_port, grpc_port, self.token)

    @property
    def _token_env(self) -> dict[str, str]:
        return {"DAPR_API_TOKEN": self.token} if self.token else {}
