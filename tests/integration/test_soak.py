import json

import pytest

from tests.rig.scheduler import AUTHORITIES
from tests.soak.run import run_soak


@pytest.mark.wide
@pytest.mark.parametrize("authority", AUTHORITIES)
def test_a_short_soak_violates_no_invariant(create_cluster, authority):
    cluster = create_cluster(real=True, store="redis", authority=authority)
    summary = json.loads(run_soak(cluster, seconds=40, seed=2))
    assert summary["rounds"] >= 1 and summary["workers stopped"] >= 1 and summary["messages"] > 100
    assert summary["counted through routers"] > 100 and summary["subscribers stopped or deleted"] >= 1
