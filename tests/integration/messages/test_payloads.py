"""A payload of any content type reaches the handler as it was published."""

import hashlib
import json
import random

import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until

EVENT_TEMPLATE = b'{"specversion":"1.0","id":"1","source":"s","type":"t",%s}'
PAYLOAD_CASES = [
    # Each case has the content type, the body, the `rawPayload` flag, and the expected data if it is not the body.
    ("application/json", b'{"celsius": 21}', True, None),
    ("application/json", b'{"id": 7, "data": [1], "topic": "other"}', True, None),
    ("application/octet-stream", b"\xff\x00 not even text", True, None),
    ("application/json", b'{"n":712345678901234567}', False, None),
    ("application/json", b"[1e400,0.10000000000000000001]", False, None),
    ("application/json", b"null", False, None),
    ("application/json", b'"2024-13-45"', False, None),
    ("application/vnd.shop+json", b'{"order": 7}', False, None),
    ("application/yaml", b"a: 1\nb: <2>\n", False, None),
    ("application/x-www-form-urlencoded", b"a=1&b=2", False, None),
    ("text/plain", "zürich\x00".encode(), False, None),
    ("text/plain", b"", False, None),
    ("application/octet-stream", random.Random(1).randbytes(2_500_000), False, None),
    ("application/cloudevents+json", EVENT_TEMPLATE % b'"data":{"a":1}', False, b'{"a":1}'),
    ("application/cloudevents+json", EVENT_TEMPLATE % b'"datacontenttype":"a/b+json","data":[2]', False, b"[2]"),
]


def publish_payload(sidecar, content_type, body, is_raw=False, topic="to-a"):
    path = f"/v1.0/publish/pubsub/{topic}" + ("?metadata.rawPayload=true" if is_raw else "")
    status, reply = send_http_request(sidecar.http_port, "POST", path, body, content_type=content_type)
    assert status == 204, reply


def wait_for_messages(cluster, count):
    return wait_until(
        lambda: len(messages := cluster.get_activity()["seen"].get("a", ())) >= count and messages,
        f"the handler to record {count} messages",
    )


@pytest.mark.parametrize("delivery_path", ["direct", "through the inbox"])
@pytest.mark.parametrize("store", ["local", "redis"])
def test_the_handler_receives_the_published_bytes(create_cluster, store, delivery_path):
    cluster = create_cluster(real=True, store=store).start()
    cluster.set_fault_settings(metadata={"a": {"rawPayload": "true"}})
    cluster.start_workers(["a"])
    cluster.set_fault_settings(record={"a": True}, handler_seconds={"a": 0 if delivery_path == "direct" else 60})
    for content_type, body, is_raw, _ in PAYLOAD_CASES:
        publish_payload(cluster.hosts[0].sidecar, content_type, body, is_raw)
    if delivery_path == "through the inbox":
        wait_until(lambda: cluster.count_stored_messages("a") == len(PAYLOAD_CASES), "the inbox to store every message")
        cluster.hosts[0].app.restart()
        cluster.hosts[0].wait_until_ready()
        cluster.set_fault_settings(record={"a": True})
        cluster.get_reply("a")
    expected_digests = {hashlib.sha256(data or body).hexdigest() for _, body, _, data in PAYLOAD_CASES}
    wait_until(
        lambda: {message["sha256"] for message in wait_for_messages(cluster, len(PAYLOAD_CASES))} >= expected_digests,
        "each payload to be handled",
    )
    assert {message["sha256"] for message in wait_for_messages(cluster, 0)} == expected_digests


def test_different_events_with_one_id_are_all_handled_and_leak_no_slot(cluster_on_redis):
    cluster_on_redis.use_components_of_dapr_init()
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a"])
    cluster.set_fault_settings(handler_seconds={"a": 0.05})
    for number in range(28):
        event = {"id": f"event-{number // 2}", "datacontenttype": "application/json", "data": number}
        publish_payload(cluster.client, "application/cloudevents+json", json.dumps(event).encode())
    wait_until(lambda: sorted(cluster.handled_log.list_values("a")) == list(range(28)), "all 28 messages to be handled")
    wait_until(lambda: not cluster.redis.client.xpending("to-a", "myapp")["pending"], "the acknowledgements")


def test_the_handler_receives_the_concrete_topic_and_every_attribute(create_cluster):
    cluster = create_cluster(real=True).start()
    cluster.set_fault_settings(topics={"a": ["meter.*"]}, record={"a": True})
    cluster.start_workers(["a"])
    event = EVENT_TEMPLATE % b'"subject":"kitchen","tenant":712345678901234567,"data":21'
    publish_payload(cluster.hosts[0].sidecar, "application/cloudevents+json", event, topic="meter.7")
    [message] = wait_for_messages(cluster, 1)
    assert (message["id"], message["topic"]) == ("1", ["pubsub", "meter.7"])
    assert (message["attributes"]["subject"], message["attributes"]["tenant"]) == ("kitchen", 712345678901234567)


def test_the_handler_receives_the_broker_metadata_that_dapr_forwards(cluster_on_redis):
    cluster, traceparent = cluster_on_redis.start(), "00-" + "1" * 32 + "-" + "2" * 16 + "-01"
    cluster.set_fault_settings(record={"a": True})
    cluster.start_workers(["a"])
    cluster.redis.client.xadd("to-a", {"data": "x", "metadata": json.dumps({"traceparent": traceparent, "other": "1"})})
    assert wait_for_messages(cluster, 1)[0]["metadata"] == {"traceparent": traceparent, "traceid": traceparent}


@pytest.mark.wide
def test_a_topics_metadata_reaches_the_broker(create_cluster):
    cluster = create_cluster(real=True, store="redis", broker="rabbitmq").start()
    cluster.set_fault_settings(
        topics={name: ["to-all"] for name in "ab"}, metadata={name: {"queueName": name} for name in "ab"}
    )
    cluster.start_workers(["a", "b"])
    cluster.publish_message("all", "a copy for each")
    assert wait_until(
        lambda: cluster.handled_log.list_values("a") == cluster.handled_log.list_values("b") == ["a copy for each"],
        "each worker to handle a copy",
    )


def test_an_expired_message_goes_to_the_dead_topic_unhandled(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a"])
    for number, year in enumerate((2020, 2920)):
        event = EVENT_TEMPLATE % f'"data":{number},"expiration":"{year}-01-01T00:00:00Z"'.encode()
        publish_payload(cluster.client, "application/cloudevents+json", event)
    wait_until(
        lambda: cluster.handled_log.list_values("a") == [1] and cluster.list_dead_letters(),
        "one handled message and one dead letter",
    )
    assert [(message["keepalivetopic"], message["data_base64"]) for message in cluster.list_dead_letters()] == [
        ("to-a", "MA==")
    ]


def test_a_message_that_exceeds_the_size_limit_only_with_its_envelope_is_handled(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.set_fault_settings(record={"a": True})
    cluster.start_workers(["a"])
    publish_payload(cluster.client, "text/plain", body := b"<" * 1_500_000)
    assert wait_for_messages(cluster, 1)[0]["sha256"] == hashlib.sha256(body).hexdigest()


def test_an_undeliverable_message_stays_pending_is_reported_and_blocks_no_other_message(cluster_on_redis):
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a"])
    cluster.redis.client.xadd("to-a", {"data": random.Random(1).randbytes(5_000_000)})
    wait_until(
        lambda: "--max-body-size" in cluster.get_reply("a").get("problem", ""), "the worker to report the problem", 60
    )
    cluster.publish_message("a", "next")
    wait_until(lambda: "next" in cluster.handled_log.list_values("a"), "the next message", 120)
    assert cluster.redis.client.xpending("to-a", "myapp")["pending"]


def test_no_payload_stops_the_services_notices(cluster_on_redis):
    cluster = cluster_on_redis.start()
    service = cluster.start_service(
        **cluster.write_file_roster(["a"], "PlainActor"), KEEPALIVE_NOTICES="notices/keepalive"
    )
    duplicate_events = [EVENT_TEMPLATE % b'"data":1'] * 30
    for burst in (
        duplicate_events,
        [b""],
        [b"\xff"],
        [EVENT_TEMPLATE % b'"data_base64":"?"'],
        [b"x" * 5_000_000],
        [b"the last"],
    ):
        wait_until(lambda: service.is_ready() and not service.get_status()["signals"]["notice"], "the subscription")
        sweep_count = service.get_status()["totals"]["sweeps"].get("notice", 0)
        for body in burst:
            cluster.redis.client.xadd("keepalive", {"data": body})
        wait_until(lambda n=sweep_count: service.get_status()["totals"]["sweeps"].get("notice", 0) > n, "a sweep")
    assert wait_until(lambda: not service.get_status()["signals"]["notice"], "the subscription")
