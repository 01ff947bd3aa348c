"""Shards split a roster with no gap and no overlap, and every result names its shard."""

import json
from urllib.parse import quote

from dapr_keepalive.demo.cluster import send_http_request
from tests.rig.cluster import generate_ids, map_in_parallel
from tests.rig.null_sidecar import start_null_sidecar

# Each worker's shard index, of 3 shards. Two releases run concurrently in an upgrade, so these must never change.
EXPECTED_SHARDS = {
    ("WorkerActor", "w0"): 0,
    ("WorkerActor", "w1"): 2,
    ("WorkerActor", "w2"): 0,
    ("WorkerActor", "w3"): 2,
    ("WorkerActor", "007"): 2,
    ("WorkerActor", "7"): 2,
    ("WorkerActor", "a b"): 1,
    ("WorkerActor", "größe"): 1,
    ("WorkerActor", "注文-1"): 1,
    ("WorkerActor", "🙂"): 0,
    ("Mailer", "w0"): 2,
    ("Mailer", "w1"): 2,
}


def build_worker_path(worker):
    return "".join(f"/{quote(part)}" for part in worker)


def write_roster(cluster, workers):
    return cluster.write_file_roster({"actorType": actor_type, "id": name} for actor_type, name in workers)


def test_every_worker_is_in_exactly_one_shard_for_any_hash_seed(create_cluster):
    cluster = create_cluster(real=False)
    all_workers = [*EXPECTED_SHARDS, *(("Bulk", name) for name in generate_ids(3000))]
    roster = write_roster(cluster, all_workers)

    def list_shard_workers(shard_index):
        result = cluster.run_command(
            "workers", "--json", **roster, KEEPALIVE_SHARD=f"{shard_index}/3", PYTHONHASHSEED=shard_index
        )
        assert result.returncode == 0, result.stderr
        listing = json.loads(result.stdout)
        assert listing["skipped"] == {"other_shard": len(all_workers) - len(listing["workers"])}
        return [(each["actor_type"], each["id"]) for each in listing["workers"]]

    shards = map_in_parallel(list_shard_workers, range(3))
    assert sorted(worker for shard in shards for worker in shard) == sorted(all_workers)
    assert {
        worker: shard_index for shard_index, shard in enumerate(shards) for worker in shard if worker in EXPECTED_SHARDS
    } == EXPECTED_SHARDS
    assert all(900 < len(shard) < 1100 for shard in shards)


def test_a_poke_the_page_and_the_metrics_report_their_shard(create_cluster):
    start_null_sidecar(cluster := create_cluster(real=False))
    service = cluster.start_service(**write_roster(cluster, EXPECTED_SHARDS), KEEPALIVE_SHARD="1/3").wait_for_sweep()
    shard_workers = [worker for worker, shard_index in EXPECTED_SHARDS.items() if shard_index == 1]

    report = service.send_poke()
    assert (report["shard"], report["workers"], report["touched"]) == ("1/3", len(shard_workers), len(shard_workers))
    assert service.send_poke("?wait=false")["shard"] == "1/3"
    assert service.send_poke(build_worker_path(shard_workers[0]))["shard"] == "1/3"
    assert b"shard 1/3" in send_http_request(service.port, "GET", "/")[1]
    assert b'keepalive_shards{shard="1/3"} 3.0' in send_http_request(service.port, "GET", "/metrics")[1]

    other_shard_worker = next(worker for worker in EXPECTED_SHARDS if worker not in shard_workers)
    status, reply = service.send_request("POST", f"/admin/poke{build_worker_path(other_shard_worker)}")
    assert status == 404 and "shard" in reply["detail"]
