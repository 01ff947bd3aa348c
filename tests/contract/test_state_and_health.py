"""Tests the parts of Dapr's state, health and streaming APIs that the product relies on."""

import json
import sqlite3
from contextlib import closing

import pytest

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.sidecar.hostconfig import parse_host_config
from dapr_keepalive.sidecar.metadata import read_metadata
from dapr_keepalive.sidecar.streams import StreamClient


def get_bulk_state(cluster, *keys):
    return cluster.client.send_request("POST", "state/app-records/bulk", {"keys": keys})


def open_database(cluster):
    return closing(sqlite3.connect(cluster.work_directory / "state.db", isolation_level=None))


def test_outbound_health_needs_no_token(cluster):
    assert send_http_request(cluster.client.http_port, "GET", "/v1.0/healthz/outbound")[0] == 204


async def test_metadata_shows_placement_the_components_and_the_app_port(cluster, sidecar):
    metadata = await read_metadata(sidecar)
    assert metadata.is_connected and metadata.app_connection_properties.port is None
    assert {each.name for each in metadata.components} == {"statestore", "app-records", "pubsub"}
    host_metadata = json.loads(cluster.hosts[0].sidecar.send_request("GET", "metadata")[1])
    assert host_metadata["appConnectionProperties"]["port"] == cluster.hosts[0].port


async def test_a_hosts_config_can_be_read_through_service_invocation(sidecar):
    config = parse_host_config(await sidecar.call_api("GET", "invoke/myapp/method/dapr/config", timeout=10))
    assert config.get_idle_timeout("WorkerActor") == 3


def test_another_apps_key_reads_as_missing_unless_the_component_sets_its_prefix(cluster):
    cluster.save_state({"theirs": [1]})
    assert cluster.client.send_request("GET", "state/statestore/theirs") == (204, b"")
    assert cluster.client.send_request("GET", "state/app-records/theirs") == (200, b"[1]")


def test_an_unknown_store_is_a_400(cluster):
    status, body = cluster.client.send_request("GET", "state/nowhere/key")
    assert (status, json.loads(body)["errorCode"]) == (400, "ERR_STATE_STORE_NOT_FOUND")


def test_a_key_with_a_slash_or_a_plus_is_read_when_escaped(cluster):
    cluster.save_state({"a/b+c": 1})
    assert cluster.client.send_request("GET", "state/app-records/a%2Fb%2Bc") == (200, b"1")


def test_bulk_get_omits_the_data_of_a_missing_key_and_does_not_parse_a_string_value(cluster):
    cluster.save_state({"object": {"a": 1}, "string": '{"a": 1}'})
    items = json.loads(get_bulk_state(cluster, "object", "string", "absent")[1])
    assert {item["key"]: item.get("data") for item in items} == {
        "object": {"a": 1},
        "string": '{"a": 1}',
        "absent": None,
    }


def test_one_value_that_is_not_json_empties_a_bulk_reply(cluster):
    cluster.save_state({"good": 1, "bad": 1})
    with open_database(cluster) as connection:
        connection.execute("UPDATE state SET value = 'not json' WHERE key = 'myapp||bad'")
    assert get_bulk_state(cluster, "good", "bad") == (200, b"")
    assert cluster.client.send_request("GET", "state/app-records/bad") == (200, b"not json")


def test_one_key_with_a_double_pipe_fails_the_whole_bulk_get(cluster):
    assert get_bulk_state(cluster, "good", "a||b")[0] == 400


def test_actor_state_is_stored_under_app_type_id_and_key(cluster):
    assert cluster.call_actor("saver", "Save", {"status": "running"}, "PlainActor")[0] == 200
    with open_database(cluster) as connection:
        [(value, is_binary)] = connection.execute(
            "SELECT value, is_binary FROM state WHERE key = ? AND expiration_time IS NULL",
            ["myapp||PlainActor||saver||keepalive"],
        )
    assert (json.loads(value), is_binary) == ({"status": "running"}, 0)


async def test_the_in_memory_broker_gives_each_stream_a_copy_and_dead_letters_a_rejected_message(cluster, sidecar):
    async with StreamClient(sidecar.endpoint) as streams:
        acknowledging_stream = await streams.open_stream("pubsub", "news")
        rejecting_stream = await streams.open_stream("pubsub", "news", dead_letter_topic="refused")
        dead_letter_stream = await streams.open_stream("pubsub", "refused", metadata={"rawPayload": "true"})
        await sidecar.call_api("POST", "publish/pubsub/news", b'{"n":1}', timeout=10)
        for stream in (acknowledging_stream, rejecting_stream):
            event = await anext(aiter(stream))
            assert json.loads(event.data) == {"n": 1}
            (stream.acknowledge if stream is acknowledging_stream else stream.request_retry)(event.id)
        dead_letter = json.loads((await anext(aiter(dead_letter_stream))).data)
    assert (dead_letter["id"], dead_letter["topic"]) == (event.id, "news")


async def test_a_stream_on_an_unknown_component_fails_with_the_component_name(sidecar):
    async with StreamClient(sidecar.endpoint) as streams:
        with pytest.raises(SidecarError, match=r"nowhere.* not found"):
            await streams.open_stream("nowhere", "news")
