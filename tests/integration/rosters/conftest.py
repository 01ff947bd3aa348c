import pytest

from dapr_keepalive.demo.cluster import is_dapr_installed
from tests.rig.cluster import ClusterFixture
from tests.rig.database_servers import MARIADBD, MONGOD, MongoServer, MysqlServer
from tests.rig.postgres_server import INITDB, PostgresServer
from tests.rig.redis_server import REDIS_SERVER, RedisServer
from tests.rig.web_server import WebServer


@pytest.fixture(scope="package")
def postgres_server():
    if not INITDB:
        pytest.skip("needs PostgreSQL: initdb on PATH or in /usr/lib/postgresql")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    postgres_server.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_server


@pytest.fixture(scope="package")
def mysql(tmp_path_factory):
    if not MARIADBD:
        pytest.skip("needs mariadbd on PATH")
    with MysqlServer(tmp_path_factory.mktemp("mysql")) as server:
        yield server


@pytest.fixture(scope="package")
def mongodb(tmp_path_factory):
    if not MONGOD:
        pytest.skip("needs mongod on PATH")
    with MongoServer(tmp_path_factory.mktemp("mongodb")) as server:
        yield server


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(scope="session")
def needs_redis():
    if not REDIS_SERVER:
        pytest.skip("needs redis-server on PATH")


@pytest.fixture
def redis_server(needs_redis, tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def dapr_cluster(tmp_path_factory):
    """The cluster is shared, because sidecars start slowly. Each test saves the keys that it reads."""
    if not is_dapr_installed():
        pytest.skip("needs real Dapr: daprd and placement on PATH or in ~/.dapr/bin")
    with ClusterFixture(tmp_path_factory.mktemp("dapr"), real=True) as cluster:
        yield cluster.start()


@pytest.fixture(scope="module")
def stand_in_cluster(tmp_path_factory):
    with ClusterFixture(tmp_path_factory.mktemp("stand-in"), real=False) as cluster:
        yield cluster.start()
