"""Runs a real PostgreSQL on a free loopback port."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from dapr_keepalive.demo.processes import allocate_port, wait_until

_DEBIAN = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
INITDB = shutil.which("initdb") or (_DEBIAN[-1] if _DEBIAN else None)
PASSWORD = "pg-s3cret-word"


class PostgresServer:
    """Its data survives a kill. It has its own directory, because the server's user cannot read a test's."""

    def __init__(self):
        self.port = allocate_port()
        self.url = f"postgresql://keeper:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._child = None
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        self._work_directory = Path(tempfile.mkdtemp(prefix="keepalive-postgres-"))
        try:
            if self._user:
                os.chown(self._work_directory, self._user["user"], self._user["group"])
            (self._work_directory / "password").write_text(PASSWORD)
            (self._work_directory / "password").chmod(0o644)
            flags = ["-D", "data", "-U", "keeper", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
            command = [INITDB, *flags, "--no-locale", "--no-sync"]
            subprocess.run(command, cwd=self._work_directory, check=True, stdout=subprocess.DEVNULL, **self._user)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._work_directory)

    def start(self):
        def is_ready():
            try:
                return self.execute("SELECT 1")
            except psycopg.OperationalError:
                return False

        program = Path(INITDB).resolve().with_name("postgres")
        command = [program, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with (self._work_directory / "postgres.log").open("ab") as log:
            self._child = subprocess.Popen(command, cwd=self._work_directory, stdout=log, stderr=log, **self._user)
        wait_until(is_ready, "PostgreSQL to answer")

    def kill(self):
        """Send SIGQUIT, which unlike SIGKILL also ends the server's children."""
        if self._child:
            self._child.send_signal(signal.SIGQUIT)
            self._child.wait()

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def execute(self, statement, parameters=None):
        """Return the statement's rows, or None if it has no result set."""
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None
