"""Tests the kit in a host process. Each failure mode that the kit handles has a test."""

import json
import socket
import sqlite3
import time
from contextlib import closing

import pytest

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import generate_ids


def get_status_flags(cluster, actor_id):
    reply = cluster.get_reply(actor_id)
    return reply["running"], reply["listening"], reply["healed"]


def rewrite_record(cluster, actor_id, value):
    with closing(sqlite3.connect(cluster.work_directory / "state.db", isolation_level=None)) as database:
        key = f"myapp||WorkerActor||{actor_id}||keepalive"
        assert database.execute("UPDATE state SET value = ? WHERE key = ?", [value, key]).rowcount == 1


def call_host(host, method, actor_id, path_suffix=""):
    """Simulate a call that Dapr has abandoned, which reaches `host` without the actor's turn lock."""
    connection = socket.create_connection(("127.0.0.1", host.port))
    connection.sendall(f"{method} /actors/WorkerActor/{actor_id}{path_suffix} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    return connection


def test_a_worker_starts_heals_and_stops(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    assert get_status_flags(cluster, "a") == (False, False, False)
    cluster.start_workers(["a", "a", "a b", "a+b"])
    first_host = cluster.get_reply("a")["host"]
    assert get_status_flags(cluster, "a") == (True, True, False)
    cluster.get_reply("a b", "Stop")
    cluster.wait_until_listening(["a", "a+b"])

    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    assert [get_status_flags(cluster, "a"), get_status_flags(cluster, "a")] == [(True, True, True), (True, True, False)]
    assert cluster.get_reply("a")["host"] != first_host
    assert (get_status_flags(cluster, "a b"), get_status_flags(cluster, "a+b")) == (
        (False, False, False),
        (True, True, True),
    )


def test_the_stored_record_keeps_its_format(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["on", "off"])
    cluster.get_reply("off", "Stop")
    with closing(sqlite3.connect(cluster.work_directory / "state.db")) as database:
        stored = dict(database.execute("SELECT key, value FROM state"))
    assert {key: value for key, value in stored.items() if "||WorkerActor||" in key} == {
        "myapp||WorkerActor||on||keepalive": '{"status":"running"}',
        "myapp||WorkerActor||off||keepalive": '{"status":"stopped"}',
    }
    root, page = (
        json.loads(stored[f"myapp||WorkerActorKeepaliveIndex||8||keepalive-index{suffix}"]) for suffix in ("", "-0")
    )
    assert (root["version"], root["pages"], [name for name, _ in page]) == (9, 1, ["on"])


def test_a_touch_of_a_listening_worker_does_not_read_its_record(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    rewrite_record(cluster, "a", "not json")
    assert get_status_flags(cluster, "a") == (True, True, False)


def test_a_reminder_reaches_a_worker(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    reminder = b'{"data": "", "dueTime": "1s", "period": "1s"}'
    status, body = send_http_request(
        cluster.hosts[0].port, "PUT", "/actors/WorkerActor/a/method/remind/daily", reminder
    )
    assert (status, cluster.get_activity()["touches"]) == (200, {"a": 1}), body


def test_messages_are_delivered_unmodified(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    values = ["2024-13-45 is no date", "10m", {"when": "2024-01-01"}, "ü" * 400_000]
    for value in values:
        cluster.publish_message("a", value)
    path = "/v1.0/publish/pubsub/to-a"
    send_http_request(
        cluster.hosts[0].sidecar.http_port, "POST", path, b"\xff\x00", content_type="application/octet-stream"
    )
    assert wait_until(lambda: cluster.handled_log.list_values("a") == [*values, "ff00"], "the messages")


def test_a_second_start_applies_a_change_of_topics(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.set_fault_settings(topics={"a": ["old", "to-a", "to-a"]})
    cluster.start_workers(["a"])
    assert {"old", "to-a"} <= set(cluster.list_subscriptions()) and cluster.count_streams() == {"a": 1}
    cluster.set_fault_settings(topics={})
    cluster.start_workers(["a"])
    cluster.wait_until_listening(["a"])
    wait_until(lambda: "old" not in cluster.list_subscriptions(), "the old subscription to close")


def test_a_sidecar_restart_rebuilds_each_subscription_once_unless_the_worker_was_stopped_meanwhile(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    running_ids = cluster.start_workers([*generate_ids(5), "stopped"])[:5]
    for _ in range(2):
        cluster.hosts[0].sidecar.process.kill()
        wait_until(lambda: not cluster.count_streams(), "the streams to close")
        rewrite_record(cluster, "stopped", '{"status":"stopped"}')
        cluster.hosts[0].sidecar.process.start()
        cluster.wait_until_listening(running_ids)
    assert [len(cluster.handled_log.list_values(name)) for name in running_ids] == [2] * 5
    assert set(cluster.get_activity()["activations"].values()) == {1}
    assert get_status_flags(cluster, "stopped") == (False, False, False)


def test_a_worker_that_cannot_subscribe_reports_not_listening_and_retries(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.set_fault_settings(pubsub={"a": "nowhere"})
    assert not cluster.get_reply("a", "Start")["listening"]
    report = json.loads(cluster.run_command("sweep", "--json", **cluster.kit_roster).stdout)
    assert [each["reason"] for each in report["failures"]] == ["not_listening"]
    cluster.set_fault_settings(pubsub={})
    cluster.wait_until_listening(["a"])


@pytest.mark.parametrize("delay_setting", ["activation_seconds", "topics_seconds"])
def test_a_slow_abandoned_activation_cannot_resubscribe_a_stopped_worker(dapr_or_stand_in, delay_setting):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    cluster.set_fault_settings(**{delay_setting: {"a": 1}})
    with call_host(cluster.hosts[0], "PUT", "a", "/method/Touch") as abandoned_connection:
        wait_until(lambda: cluster.get_activity()["activations"], "the activation to begin")
        cluster.get_reply("a", "Stop")
        assert b" 200 " in abandoned_connection.recv(1000)
    assert wait_until(lambda: not cluster.count_streams(), "no subscription") and get_status_flags(cluster, "a") == (
        False,
        False,
        False,
    )


def test_deactivation_does_not_wait_for_a_self_heal_which_is_then_retried(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    cluster.set_fault_settings(topics_seconds={"a": 3})
    with call_host(cluster.hosts[0], "PUT", "a", "/method/Touch") as touch_connection:
        wait_until(lambda: cluster.get_activity()["activations"], "the self-heal to begin")
        assert send_http_request(cluster.hosts[0].port, "DELETE", "/actors/WorkerActor/a")[0] == 200
        assert not cluster.get_activity()["touches"]
        touch_connection.recv(1000)
    cluster.wait_until_listening(["a"])
    assert cluster.get_activity()["activations"] == {"a": 2}


def test_stop_does_not_wait_for_a_delivery_and_no_message_is_handled_after_it(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    cluster.set_fault_settings(handler_seconds={"a": 0.3})
    for value in ("first", "stop", "too late"):
        cluster.publish_message("a", value)
    wait_until(lambda: not cluster.count_streams(), "the worker to stop itself")
    time.sleep(0.7)
    assert cluster.handled_log.list_values("a") == ["first", "stop"] and get_status_flags(cluster, "a") == (
        False,
        False,
        False,
    )


@pytest.mark.parametrize("handler_seconds", [0, 1.5], ids=["from memory", "from the inbox"])
def test_a_message_that_stops_its_worker_does_so_once(cluster_on_redis, handler_seconds):
    cluster = cluster_on_redis.start()
    cluster.start_workers(["a"])
    cluster.set_fault_settings(handler_seconds={"a": handler_seconds})
    cluster.publish_message("a", "stop")
    wait_until(lambda: not cluster.count_streams(), "the worker to stop itself")
    cluster.set_fault_settings(handler_seconds={})
    cluster.start_workers(["a"])
    time.sleep(4)  # Redis would redeliver an unacknowledged message within this time.
    cluster.wait_until_listening(["a"])
    assert cluster.handled_log.list_values("a").count("stop") == 1


def test_a_failed_delivery_is_retried_and_its_partial_state_is_discarded(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.start_workers(["a"])
    cluster.set_fault_settings(fail_first={"a": 2})
    cluster.publish_message("a", 1)
    wait_until(lambda: cluster.handled_log.list_values("a") == [1], "the third attempt")
    assert cluster.hosts[0].sidecar.send_request("GET", "actors/WorkerActor/a/state/half-made")[0] == 204


def test_when_an_old_and_a_new_activation_overlap_only_the_owner_stays_subscribed(cluster_on_redis):
    cluster = cluster_on_redis.start(hosts=2)
    ids = cluster.start_workers(["quiet", "talkative"])
    for name in ids:
        [non_owner_host] = [host for host in cluster.hosts if name not in cluster.count_streams(host)]
        with call_host(non_owner_host, "PUT", name, "/method/Touch") as late_connection:
            late_connection.recv(1000)
    assert cluster.count_streams() == dict.fromkeys(ids, 2)
    for number in range(10):
        cluster.publish_message("talkative", number)
    cluster.wait_until_listening(ids)
    assert wait_until(lambda: set(range(10)) <= set(cluster.handled_log.list_values("talkative")), "every message", 60)


def test_a_host_publishes_a_start_notice_and_debounces_deactivation_notices(cluster_on_redis):
    cluster = cluster_on_redis.start(NOTICES="notices/keepalive", IDLE_SECONDS=2)
    cluster.start_workers(generate_ids(30))
    wait_until(lambda: len(cluster.get_activity()["deactivations"]) == 30, "the idle timeout")
    time.sleep(1)
    causes = [json.loads(fields[b"data"])["data"]["cause"] for _, fields in cluster.redis.client.xrange("keepalive")]
    assert causes[0] == "started" and set(causes[1:]) == {"deactivated"} and len(causes) < 10


def test_the_watchdog_exits_the_host_only_when_enabled(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start(WATCHDOG_SECONDS=1)
    host = cluster.hosts[0]
    time.sleep(1)
    host.sidecar.process.kill()
    assert host.app.child.wait(30) == 3
    host.app.env["WATCHDOG_SECONDS"] = "0"
    cluster.restart_host(host)
    host.sidecar.process.kill()
    time.sleep(2)
    assert host.app.child.poll() is None


def test_each_type_can_have_its_own_touch_method(create_cluster):
    cluster = create_cluster().start()
    roster = cluster.write_file_roster(["a", {"id": "b", "actorType": "PlainActor"}])
    service = cluster.start_service(**roster, KEEPALIVE_TOUCH_METHOD="Ping, PlainActor = Report").wait_for_sweep()
    workers = service.send_request("GET", "/admin/workers")[1]["workers"]
    assert {each["id"]: each["state"] for each in workers} == {"a": "reached", "b": "listening"}
