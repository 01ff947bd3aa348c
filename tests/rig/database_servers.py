"""Runs a real MariaDB or a real MongoDB on a free loopback port. Their data survives a kill."""

import getpass
import shutil
import subprocess

import pymongo
import pymysql

from dapr_keepalive.demo.processes import Process, allocate_port, wait_until

MARIADBD = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
MONGOD = shutil.which("mongod")
PASSWORD = "db-s3cret-word"


class _DatabaseServer:
    def __enter__(self):
        try:
            self.start()
            self.set_up()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()


class MysqlServer(_DatabaseServer):
    def __init__(self, work_directory):
        self.port = allocate_port()
        self.url = f"mysql://keeper:{PASSWORD}@127.0.0.1:{self.port}"
        self.connection_string = f"keeper:{PASSWORD}@tcp(127.0.0.1:{self.port})/?allowNativePasswords=true"
        (work_directory := work_directory / f"mysql-{self.port}").mkdir()
        flags = ["--no-defaults", f"--datadir={work_directory / 'data'}", f"--user={getpass.getuser()}"]
        flags += ["--innodb-log-file-size=16M", f"--tmpdir={work_directory}"]
        subprocess.run(["mariadb-install-db", *flags, "--skip-test-db"], check=True, capture_output=True)
        (work_directory / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS dapr_state_store;\n"
            f"GRANT ALL ON *.* TO keeper@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        )
        flags += ["--bind-address=127.0.0.1", f"--port={self.port}", "--socket=socket", "--skip-name-resolve"]
        flags += [f"--init-file={work_directory / 'init.sql'}", "--character-set-server=utf8mb4"]
        self.process = Process([MARIADBD, *flags], work_directory / "log", {})

    def set_up(self):
        pass

    def start(self):
        def is_ready():
            try:
                return self.execute("SELECT 1")
            except pymysql.OperationalError:
                return False

        self.process.start()
        self.process.wait_until(is_ready, "MariaDB to answer")

    def execute(self, statement, rows=None):
        credentials = {"user": "keeper", "password": PASSWORD, "database": "dapr_state_store", "autocommit": True}
        with (
            pymysql.connect(host="127.0.0.1", port=self.port, **credentials) as connection,
            connection.cursor() as cursor,
        ):
            cursor.execute(statement) if rows is None else cursor.executemany(statement, rows)
            return cursor.fetchall() if rows is None else None


class MongoServer(_DatabaseServer):
    """Runs a replica set with one member, because actor state needs transactions."""

    def __init__(self, work_directory):
        self.port = allocate_port()
        self.url = f"mongodb://keeper:{PASSWORD}@127.0.0.1:{self.port}/?authSource=admin"
        (work_directory := work_directory / f"mongo-{self.port}").mkdir()
        flags = ["--bind_ip=127.0.0.1", f"--port={self.port}", "--dbpath=.", "--replSet=one", "--nounixsocket"]
        self.process = Process([MONGOD, *flags, "--wiredTigerCacheSizeGB=0.5"], work_directory / "log", {})
        self._is_set_up = False

    def set_up(self):
        members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
        self.client.admin.command("replSetInitiate", {"_id": "one", "members": members})
        self._is_set_up = True
        self._wait_for_primary()
        self.client.admin.command("createUser", "keeper", pwd=PASSWORD, roles=["root"])

    def start(self):
        self.process.start()
        self.client = pymongo.MongoClient("127.0.0.1", self.port, directConnection=True, journal=True)
        self.collection = self.client.daprStore.daprCollection
        if self._is_set_up:
            self._wait_for_primary()

    def kill(self):
        self.client.close()
        super().kill()

    def _wait_for_primary(self):
        wait_until(lambda: self.client.admin.command("hello")["isWritablePrimary"], "MongoDB to take writes")
