"""Runs the contract tests on real Dapr and on the stand-in. Where they differ, the stand-in must be fixed."""

import pytest

from dapr_keepalive.demo.cluster import is_dapr_installed
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar
from tests.rig.cluster import ClusterFixture

TOKEN = "contract-token"


@pytest.fixture(scope="package", params=["dapr", "stand-in"])
def cluster(request, tmp_path_factory):
    if request.param == "dapr" and not is_dapr_installed():
        pytest.skip("needs real Dapr: daprd and placement on PATH or in ~/.dapr/bin")
    with ClusterFixture(tmp_path_factory.mktemp("contract"), real=request.param == "dapr", token=TOKEN) as cluster:
        yield cluster.start(IDLE_SECONDS=3)


@pytest.fixture
async def sidecar(cluster):
    node = cluster.client
    async with Sidecar(Endpoint(f"http://127.0.0.1:{node.http_port}", f"127.0.0.1:{node.grpc_port}", TOKEN)) as sidecar:
        yield sidecar
