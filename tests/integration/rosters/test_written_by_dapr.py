"""Reads what real Dapr wrote, directly from each store."""

import json

import grpc
import pytest
from dapr.proto import api_service_v1, api_v1, common_v1

from dapr_keepalive.demo.processes import wait_until
from tests.integration.rosters.reading import read_ids, read_roster
from tests.rig.cluster import KIT_KEY


@pytest.mark.parametrize("store", ["redis", "sqlite", "postgres-v1", "postgres-v2", "mysql", "mongodb"])
def test_actor_state_and_app_state_need_only_two_settings(store, create_cluster, request):
    cluster = create_cluster(real=True, store="redis" if store == "redis" else "local")
    server = None if store in ("redis", "sqlite") else request.getfixturevalue(store.partition("-")[0])
    url = server.url if server else cluster.kit_roster["KEEPALIVE_ROSTER"]
    if store.startswith("postgres"):
        cluster.use_store("postgresql", store[-2:], connectionString=url)
        url += "?pool_max_conns=4"
    elif store == "mysql":
        server.execute("DROP TABLE IF EXISTS state")
        cluster.use_store(store, "v1", connectionString=server.connection_string)
    elif store == "mongodb":
        server.collection.drop()
        cluster.use_store(store, "v1", host=f"127.0.0.1:{server.port}", params="?replicaSet=one")
    cluster.start()

    cluster.start_workers(["0042", "night shift", "leaving"])
    assert cluster.call_actor("leaving", "Stop")[0] == 200
    for name, status in {"São-Paulo": "Running", "resting": "stopped"}.items():
        assert cluster.call_actor(name, "Save", {"status": status}, "PlainActor")[0] == 200
    reader = read_roster(KEEPALIVE_ROSTER=url, KEEPALIVE_RECORD_KEY=KIT_KEY)
    assert reader.summary.error is None
    assert reader.workers == {("WorkerActor", "0042"), ("WorkerActor", "night shift"), ("PlainActor", "São-Paulo")}
    assert read_ids(**cluster.build_service_env(KEEPALIVE_ROSTER="kit://WorkerActor")) == {"0042", "night shift"}

    running_record = {"status": "running"}
    cluster.save_state(
        {"worker:object": running_record, "worker:text": json.dumps(running_record), "worker:enum": {"status": 1}}
    )
    items = [
        {"key": f"worker:{name}", "value": running_record, "metadata": {"ttlInSeconds": seconds}}
        for name, seconds in {"brief": "1", "lasting": "3600"}.items()
    ]
    assert cluster.hosts[0].sidecar.send_request("POST", "state/statestore", items)[0] == 204
    with grpc.insecure_channel(f"127.0.0.1:{cluster.hosts[0].sidecar.grpc_port}") as channel:  # As the SDKs save.
        item = common_v1.StateItem(key="worker:bytes", value=json.dumps(running_record).encode())
        api_service_v1.DaprStub(channel).SaveState(api_v1.SaveStateRequest(store_name="statestore", states=[item]))
    env = {"KEEPALIVE_ROSTER": url, "KEEPALIVE_RECORD_KEY": "myapp||worker:{id}"}
    wait_until(lambda: "brief" not in read_ids(**env), "a key to expire")
    assert read_ids(**env) == {"object", "text", "lasting", "bytes"}
    assert read_ids(**env, KEEPALIVE_RUNNING_VALUES="1") == {"enum"}
