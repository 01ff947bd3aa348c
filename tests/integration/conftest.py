import pytest

from tests.rig.browser import browser, open_page  # noqa: F401 - these are fixtures
from tests.rig.cluster import ClusterFixture
from tests.rig.null_sidecar import start_null_sidecar


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield a cluster with the null sidecar, which is enough for most tests of the service's routes."""
    with ClusterFixture(tmp_path_factory.mktemp("cluster"), real=False) as cluster:
        start_null_sidecar(cluster)
        yield cluster


@pytest.fixture
def kit_cluster(create_cluster):
    """Return a started cluster whose sidecars have a token, and whose workers fail a message at its first attempt."""
    return create_cluster(token="api-s3cret").start(MAX_ATTEMPTS=1)
