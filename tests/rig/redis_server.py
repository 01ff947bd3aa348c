"""Runs a real Redis on a free loopback port."""

import shutil

import redis

from dapr_keepalive.demo.processes import Process, allocate_port, wait_until

REDIS_SERVER = shutil.which("redis-server")


class RedisServer:
    """With `durable`, its data survives a kill."""

    def __init__(self, work_directory, *flags, durable=False, **client_options):
        self.port = allocate_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        work_directory = work_directory / f"redis-{self.port}"
        work_directory.mkdir(parents=True)
        command = [REDIS_SERVER, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--appendonly", "yes" if durable else "no", *flags]
        self.process = Process(command, work_directory / "redis.log", {})
        self.client = redis.Redis("127.0.0.1", self.port, **client_options)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()

    def start(self):
        def is_ready():
            try:
                return self.client.ping()
            except redis.RedisError:
                return False

        self.process.start()
        wait_until(is_ready, "Redis to answer")
