"""A message that fails every attempt is stored until it is retried or discarded."""

import base64
import json

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until


def create_failed_messages(cluster, values):
    cluster.start_workers(["a"])
    cluster.set_fault_settings(fail_first={"a": len(values)})
    for value in values:
        cluster.publish_message("a", value)
    wait_until(lambda: cluster.get_reply("a")["failed"] == len(values), "the messages to fail")
    return {
        json.loads(message["preview"]): message for message in cluster.get_reply("a", "KeepaliveFailed")["messages"]
    }


def test_failed_messages_survive_a_stop_and_a_kill_and_can_be_listed_retried_and_discarded(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(MAX_ATTEMPTS=1)
    failed_messages = create_failed_messages(cluster, ["one", "two", "three", "four"])
    assert list(failed_messages) == ["one", "two", "three", "four"]
    assert {name: failed_messages["one"][name] for name in ("topic", "error", "attempts", "bytes")} == {
        "topic": "to-a",
        "error": "RuntimeError('this handler is broken')",
        "attempts": 1,
        "bytes": 5,
    }
    wait_until(lambda: not cluster.count_stored_messages("a"), "the inbox to be empty")
    cluster.get_reply("a", "Stop")
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    assert cluster.get_reply("a", "KeepaliveFailed", {"offset": 3}) == {
        "failed": 4,
        "messages": [failed_messages["four"]],
    }
    assert cluster.get_reply("a", "KeepaliveDiscard", {"keys": [failed_messages["two"]["key"]]}) == {
        "discarded": 1,
        "failed": 3,
    }
    assert cluster.get_reply("a", "KeepaliveRetry", {"keys": [failed_messages["three"]["key"]]}) == {
        "retried": 1,
        "failed": 2,
    }
    assert cluster.get_reply("a")["waiting"] == 1 and not cluster.handled_log.list_values("a")
    cluster.get_reply("a", "Start")
    assert cluster.get_reply("a", "KeepaliveRetry") == {"retried": 2, "failed": 0}
    assert wait_until(
        lambda: cluster.handled_log.list_values("a") == ["three", "one", "four"], "the retried messages to be handled"
    )


def test_an_invalid_request_changes_nothing_and_reports_the_cause(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(MAX_ATTEMPTS=1)
    key = create_failed_messages(cluster, ["one"])["one"]["key"]
    for method, body, expected_error in [
        ("KeepaliveDiscard", {"keys": [key, "2024-01-01"]}, "no failed message has the key"),
        ("KeepaliveDiscard", {"key": key}, "unknown field `key`"),
        ("KeepaliveDiscard", {"keys": None}, "Expected `array`"),
        ("KeepaliveRetry", [key], "Expected `object`"),
        ("KeepaliveFailed", {"offset": -1}, "0 or more"),
    ]:
        status, reply = cluster.call_actor("a", method, body)
        assert status == 500 and expected_error in reply.decode()
    assert cluster.get_reply("a", "KeepaliveDiscard", {"keys": []}) == {"discarded": 0, "failed": 1}


def test_a_large_message_is_stored_intact_after_four_attempts_and_a_small_one_is_also_dead_lettered(cluster_on_redis):
    cluster, text = cluster_on_redis.start(), "消" * 1_100_000
    cluster.start_workers(["a", "b"])
    cluster.set_fault_settings(fail_first={"a": 4, "b": 4})
    body = json.dumps(text, ensure_ascii=False).encode()
    send_http_request(
        cluster.client.http_port, "POST", "/v1.0/publish/pubsub/to-a", body, content_type="application/json"
    )
    cluster.publish_message("b", "poison")
    wait_until(lambda: cluster.get_activity()["attempts"].get("b"), "the first attempt")
    cluster.publish_message("b", "next")
    wait_until(
        lambda: (
            cluster.get_reply("a", "KeepaliveFailed")["failed"] and cluster.handled_log.list_values("b") == ["next"]
        ),
        "both messages to exhaust their attempts",
    )
    assert cluster.get_activity()["attempts"] == {"a": 4, "b": 5}
    [dead_letter] = wait_until(cluster.list_dead_letters, "the dead letter")
    assert (dead_letter["keepaliveworker"], dead_letter["keepalivetopic"]) == ("b", "to-b")
    assert base64.b64decode(dead_letter["data_base64"]) == b'"poison"'
    assert max(len(cluster.redis.client.hget(key, "data")) for key in cluster.redis.client.keys("myapp||*")) < 400_000

    cluster.get_reply("a", "KeepaliveRetry")
    wait_until(lambda: cluster.handled_log.list_values("a") == [text], "the retried message to be handled")
    wait_until(
        lambda: len(cluster.redis.client.keys("myapp||WorkerActor||a||*")) == 5, "the message's parts to be deleted"
    )
