"""Runs a real RabbitMQ or a real Kafka on free loopback ports."""

import os
import shutil
import socket
import subprocess
import uuid
from base64 import urlsafe_b64encode
from pathlib import Path

import psutil

from dapr_keepalive.demo.processes import Process, allocate_port, wait_until

RABBITMQ_SERVER = shutil.which("rabbitmq-server")
KAFKA_LIBS = os.environ.get("KAFKA_LIBS")
"""It names the directory of Kafka's jars."""


class BrokerServer:
    default_address: str
    """The address in the shipped component."""

    def __init__(self, work_directory):
        self.port = allocate_port()
        self.work_directory = work_directory / f"{type(self).__name__.lower()}-{self.port}"
        self.work_directory.mkdir()
        self.processes = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            self.kill_process(process)

    def start_process(self, command, env, port):
        self.processes.append(process := Process(command, self.work_directory / "server.log", os.environ | env))
        process.start()
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() or True, f"{process.log_path}", 120)

    @staticmethod
    def kill_process(process):
        if process.child.poll() is None:
            for child in psutil.Process(process.child.pid).children(recursive=True):
                child.kill()
        process.kill()


class RabbitMQ(BrokerServer):
    default_address = "localhost:5672"
    skip_reason = None if RABBITMQ_SERVER else "needs rabbitmq-server on PATH"

    def start(self):
        program_directory, epmd_port = Path(RABBITMQ_SERVER).parent, allocate_port()
        (config := self.work_directory / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{self.port}\n")
        self._env = {
            "PATH": f"{program_directory}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.work_directory),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(allocate_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CTL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.work_directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.work_directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.work_directory / "logs"),
        }
        self.start_process([shutil.which("epmd", path=self._env["PATH"])], self._env, epmd_port)
        self.start_process([RABBITMQ_SERVER], self._env, self.port)

    def count_unacknowledged(self):
        """Return the number of messages that the broker has delivered to a sidecar and that are not acknowledged."""
        control = shutil.which("rabbitmqctl", path=self._env["PATH"])
        command = [control, "--silent", "list_queues", "messages_unacknowledged"]
        return sum(map(int, subprocess.check_output(command, env=os.environ | self._env).split()))

    def restart(self):
        self.stop()
        self.start_again()

    def start_again(self):
        self.start_process([RABBITMQ_SERVER], self._env, self.port)

    def stop(self):
        """Shut the server down gracefully, as for an upgrade."""
        server = psutil.Process(self.processes.pop().child.pid)
        for process in (process_tree := [server, *server.children(recursive=True)]):
            if "beam" in process.name():
                process.terminate()
        psutil.wait_procs(process_tree, 60)


class Kafka(BrokerServer):
    """Runs one node with Kafka's defaults, except for the replication factor."""

    default_address = "localhost:9092"
    advertised_port = None
    skip_reason = (
        None if KAFKA_LIBS and shutil.which("java") else "needs java, and Kafka's jars in the directory KAFKA_LIBS"
    )

    def start(self):
        controller = f"127.0.0.1:{allocate_port()}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://127.0.0.1:{self.port},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://127.0.0.1:{self.advertised_port or self.port}",
            "log.dirs": self.work_directory / "data",
            "offsets.topic.replication.factor": 1,
        }
        (config := self.work_directory / "server.properties").write_text(
            "".join(f"{k}={v}\n" for k, v in settings.items())
        )
        java = ["java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-cp", f"{KAFKA_LIBS}/*"]
        cluster_id = urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        format_command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", "-c", config]
        subprocess.run(format_command, check=True, capture_output=True)
        self._command = [*java, "kafka.Kafka", config]
        self.start_again()

    def start_again(self):
        self.start_process(self._command, {}, self.port)

    def stop(self):
        self.kill_process(self.processes.pop())


BROKERS = {"rabbitmq": RabbitMQ, "kafka": Kafka}
