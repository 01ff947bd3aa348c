"""Runs child processes, and allocates their loopback ports."""

import random
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dapr_keepalive.core.errors import KeepaliveError

PORTS = range(15_000, 32_000)
"""These are below the ephemeral range, so that a port is still free when its process restarts."""

_allocated_ports: set[int] = set()


def allocate_port() -> int:
    while True:
        port = random.SystemRandom().choice(PORTS)
        with socket.socket() as test_socket:
            try:
                test_socket.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port


def wait_until[T](condition: Callable[[], T | None], description: str, timeout: float = 40) -> T:
    """Poll `condition` and return its first true result. An `OSError` counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except OSError:
            pass
        if time.monotonic() > deadline:
            raise KeepaliveError(f"timed out after {timeout:g} s waiting for {description}")
        time.sleep(0.03)


class Process:
    """Keeps its command and environment, so that it can be killed and started again."""

    def __init__(self, command: Sequence[str | Path], log_path: Path, env: Mapping[str, str]) -> None:
        self.command = list(command)
        self.log_path = log_path
        self.env = dict(env)
        self.child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log_path.open("ab") as log_file:
            self.child = subprocess.Popen(
                self.command,
                cwd=self.log_path.parent,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        """Poll `condition`. If the process exits first, raise `KeepaliveError` with the end of its log."""

        def check_condition() -> object:
            if self.child and self.child.poll() is not None:
                log_tail = self.log_path.read_text(errors="replace")[-500:]
                raise KeepaliveError(f"the process exited during the wait for {description}: {log_tail}")
            return condition()

        wait_until(check_condition, description)

    def terminate(self) -> None:
        if self.child:
            self.child.terminate()

    def wait(self) -> None:
        if self.child:
            self.child.wait()

    def kill(self) -> None:
        if self.child:
            self.child.kill()
            self.child.wait()

    def restart(self) -> None:
        self.kill()
        self.start()
