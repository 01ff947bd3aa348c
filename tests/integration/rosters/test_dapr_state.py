"""The roster source handles the edge cases of Dapr's state API."""

import json
from urllib.parse import quote

import pytest

from tests.integration.rosters.backends import RedisBackend, run_sqlite
from tests.integration.rosters.reading import read_error, read_ids, read_roster
from tests.rig.cluster import generate_ids

RUNNING = {"status": "running"}


@pytest.fixture(params=["dapr_cluster", "stand_in_cluster"])
def cluster(request):
    return request.getfixturevalue(request.param)


def save_values(cluster, values):
    cluster.save_state(values, cluster.client)


def test_a_value_that_is_not_json_affects_only_its_own_worker(cluster):
    ids = generate_ids(9, "mixed")
    save_values(cluster, {"workers": ids} | {f"worker:{name}": RUNNING for name in ids})
    run_sqlite(
        cluster.work_directory / "state.db", "UPDATE state SET value = 'oops' WHERE key = 'keepalive||worker:mixed4'"
    )
    reader = read_roster(**cluster.build_service_env())
    assert (reader.ids, reader.summary.error) == (set(ids) - {"mixed4"}, None)
    assert reader.summary.problems[0].startswith("'worker:mixed4': it is not JSON")


def test_an_id_with_the_key_separator_or_no_record_is_the_only_one_skipped(cluster):
    save_values(cluster, {"workers": ["a||b", "ghost", "fine", {"id": "whole", **RUNNING}], "worker:fine": RUNNING})
    reader = read_roster(**cluster.build_service_env())
    assert (reader.ids, reader.summary.skipped) == ({"fine", "whole"}, {"malformed": 1, "no_record": 1})


def test_json_encoded_strings_are_decoded(cluster):
    index = ["text", json.dumps({"id": "inner", **RUNNING})]
    save_values(cluster, {"workers": json.dumps(index), "worker:text": json.dumps(RUNNING)})
    assert read_ids(**cluster.build_service_env()) == {"text", "inner"}


@pytest.mark.parametrize("key", ["fleet/eu", "fleet+eu", "fleet eu/a+b"])
def test_keys_with_a_slash_or_a_plus_are_read(cluster, key):
    save_values(cluster, {key: ["x+y"], "by/id+x+y": RUNNING})
    for url_key in (key, quote(key, safe="")):
        env = cluster.build_service_env(
            KEEPALIVE_ROSTER=f"dapr://statestore/{url_key}", KEEPALIVE_RECORD_KEY="by/id+{id}"
        )
        assert read_ids(**env) == {"x+y"}


def test_a_key_under_another_app_id_is_reported_and_the_shipped_component_reads_it(cluster):
    cluster.save_state({"theirs": ["app-1"], "worker:app-1": RUNNING})
    result = cluster.run_command("sweep", KEEPALIVE_ROSTER="dapr://statestore/theirs")
    assert result.returncode == 1
    assert "was not found" in result.stderr and "keyPrefix" in result.stderr
    assert read_ids(**cluster.build_service_env(KEEPALIVE_ROSTER="dapr://app-records/theirs")) == {"app-1"}


def test_an_unknown_store_and_an_index_that_is_not_a_list_are_reported(cluster):
    assert "nowhere" in read_error(**cluster.build_service_env(KEEPALIVE_ROSTER="dapr://nowhere/workers"))
    save_values(cluster, {"workers": {"a": RUNNING}})
    assert "must hold a JSON list" in read_error(**cluster.build_service_env())


def test_a_redis_outage_that_dapr_reports_key_by_key_removes_no_worker(cluster_on_redis):
    cluster = cluster_on_redis.start(hosts=0)
    ids = generate_ids(503)
    save_values(cluster, {"workers": ids} | {f"worker:{name}": RUNNING for name in ids})
    reader = read_roster(**cluster.build_service_env())
    reader.load_roster(on_first_batch=RedisBackend(cluster.redis).begin_outage)
    assert reader.summary.error.startswith("3 of the records could not be read")
    assert reader.ids == set(ids)
