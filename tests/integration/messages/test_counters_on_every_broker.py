"""On real Dapr with each shipped component, a counter in actor state is exact through stalls, kills and actor moves."""

import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.integration.messages.test_stalls import read_counter_total
from tests.rig.cluster import APP_COMMAND, generate_ids, pause_temporarily
from tests.rig.traffic import Traffic


@pytest.mark.parametrize(
    "broker", ["redis", *(pytest.param(name, marks=pytest.mark.wide) for name in ("rabbitmq", "kafka"))]
)
def test_a_counter_is_exact_through_a_stall_a_kill_and_host_replacement(create_cluster, broker):
    cluster, workers = (
        create_cluster(real=True, store="redis", broker=broker).start(2, APP_COMMAND),
        generate_ids(8, "counting-"),
    )
    for worker in workers:
        cluster.get_reply(worker, "Start")
    cluster.start_service(**cluster.kit_roster).wait_for_sweep().wait_for_good_verdict()
    with Traffic(cluster, workers, 60) as traffic:
        with pause_temporarily(cluster.hosts[0].app):
            time.sleep(5)
        time.sleep(2)
        cluster.kill_host(cluster.hosts[1])
        time.sleep(2)
        cluster.replace_hosts(APP_COMMAND, delay_seconds=2)
    assert not traffic.wait_until_handled(90) and not traffic.refused_count
    wait_until(
        lambda: read_counter_total(cluster.redis, workers) >= len(traffic.sent_at),
        "the counters to reach the number of published messages",
    )
    time.sleep(4)  # A redelivery would arrive by now.
    assert read_counter_total(cluster.redis, workers) == len(traffic.sent_at)
