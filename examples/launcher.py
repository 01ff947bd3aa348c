"""Runs an example's app, its sidecars and the service on loopback: on real Dapr if it is installed."""

import json
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dapr_keepalive.demo.cluster import LocalCluster, is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until

EXAMPLES_DIRECTORY = Path(__file__).resolve().parent


class RunningExample:
    def __init__(self, cluster: LocalCluster, name: str) -> None:
        self._cluster = cluster
        self._service_port = allocate_port()
        if cluster.is_real_dapr:
            cluster.start_placement()
        script = 'exec "$0" -m uvicorn --app-dir "$1" app:app --port $APP_PORT'
        self._host = cluster.add_host(["sh", "-c", script, sys.executable, str(EXAMPLES_DIRECTORY / name)])
        self._client = cluster.add_client()
        self._host.wait_until_ready()
        self._client.wait_for_placement()

    def post_to_sidecar(self, path: str, value: object = None) -> None:
        status_code, body = self._host.sidecar.send_request("POST", path, value)
        if status_code not in (200, 204):
            sys.exit(f"{path}: {body!r}")

    def read_state(self, actor_type: str, actor_id: str, key: str) -> object:
        """Return None if the actor has saved nothing under `key`, or is not active."""
        status_code, body = self._host.sidecar.send_request("GET", f"actors/{actor_type}/{actor_id}/state/{key}")
        return json.loads(body) if status_code == 200 else None

    def find_log_lines(self, text: str) -> list[str]:
        return [line for line in self._host.app.log_path.read_text().splitlines() if text in line]

    def start_service(self, roster: str) -> None:
        settings = {"KEEPALIVE_ROSTER": roster, "KEEPALIVE_LISTEN": f"127.0.0.1:{self._service_port}"}
        command = [sys.executable, "-m", "dapr_keepalive", "serve"]
        self._cluster.start_process("service", command, self._client.env | settings)
        self._wait_for_good_verdict()
        print(f"The service says: {self._get_status()['verdict']['headline']}.")

    def kill_app_and_wait_for_healing(self) -> None:
        def are_all_on_new_host() -> bool:
            return all(each["state"] == "listening" and each["host"] not in old_hosts for each in self._list_workers())

        old_hosts = {each["host"] for each in self._list_workers()}
        print("The app is killed, and starts again.")
        self._host.app.restart()
        wait_until(are_all_on_new_host, "the service to heal the workers")
        print(f"The service has healed all {len(self._list_workers())} workers.")

    def _wait_for_good_verdict(self) -> None:
        wait_until(lambda: self._get_status().get("verdict", {}).get("level") == "good", "a good verdict")

    def _list_workers(self) -> list[dict]:
        return json.loads(send_http_request(self._service_port, "GET", "/admin/workers")[1])["workers"]

    def _get_status(self) -> dict:
        return json.loads(send_http_request(self._service_port, "GET", "/admin/status")[1])


@contextmanager
def launch_example(name: str) -> Iterator[RunningExample]:
    """Run the app in the directory `name`. Leaving the block ends every process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    components_directory, is_real_dapr = EXAMPLES_DIRECTORY.parent / "components" / "local", is_dapr_installed()
    print(f"== examples/{name}, on {'real Dapr' if is_real_dapr else 'the stand-in, which is not Dapr'}", flush=True)
    with (
        tempfile.TemporaryDirectory() as work_directory,
        LocalCluster(Path(work_directory), components_directory, is_real_dapr=is_real_dapr) as cluster,
    ):
        yield RunningExample(cluster, name)
