import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from dapr_keepalive.demo import processes
from dapr_keepalive.demo.cluster import is_dapr_installed
from tests.rig.brokers import BROKERS
from tests.rig.cluster import ClusterFixture
from tests.rig.redis_server import REDIS_SERVER
from tests.rig.scheduler import can_scheduler_place_actors

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if runner := os.environ.get("PYTEST_XDIST_WORKER"):  # Each process has its own ports, so none reuses another's.
    processes.PORTS = processes.PORTS[int(runner.removeprefix("gw")) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]


@pytest.fixture
def create_cluster(tmp_path):
    """Yield a factory of `ClusterFixture`s that end with the test. `real` defaults to whether Dapr is installed."""
    with ExitStack() as stack:

        def create_fixture(*, real=None, store="local", broker=None, **options):
            if real and not is_dapr_installed():
                pytest.skip("needs real Dapr: daprd and placement on PATH or in ~/.dapr/bin")
            if options.get("authority") == "scheduler" and not can_scheduler_place_actors():
                pytest.skip("needs the scheduler of Dapr 1.19 or later, on PATH or in ~/.dapr/bin")
            if store == "redis" and not REDIS_SERVER:
                pytest.skip("needs redis-server on PATH")
            if broker in BROKERS and BROKERS[broker].skip_reason:
                pytest.skip(BROKERS[broker].skip_reason)
            real = is_dapr_installed() if real is None else real
            return stack.enter_context(ClusterFixture(tmp_path, real=real, store=store, broker=broker, **options))

        yield create_fixture


@pytest.fixture(params=["dapr", "stand-in"])
def dapr_or_stand_in(request, create_cluster):
    """Return a cluster that is not started. The test runs once on real Dapr and once on the stand-in."""
    return create_cluster(real=request.param == "dapr")


@pytest.fixture
def cluster_on_redis(create_cluster):
    """Return a cluster on real Dapr and Redis that is not started."""
    return create_cluster(real=True, store="redis")
