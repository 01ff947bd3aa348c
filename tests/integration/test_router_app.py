"""Tests `dapr-keepalive router` on real Dapr and Redis. The evidence is the log of the subscribed actors' own host."""

import base64
import json
import os
import signal
import sys
import time

import psutil
import pytest

from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.rig.cluster import ClusterFixture, generate_ids, map_in_parallel, run_command
from tests.rig.redis_server import REDIS_SERVER
from tests.rig.router_app import ROUTER_APP_ID, RouterApp, create_subscription

HOST_COMMAND = [sys.executable, "-m", "tests.rig.subscriber_host"]
ACTOR_TYPE = "Subscriber"
MAX_ATTEMPTS = 4


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The tests that share it use their own actor ids and topics, and end no process."""
    if not (is_dapr_installed() and REDIS_SERVER):
        pytest.skip("needs real Dapr and redis-server")
    with ClusterFixture(tmp_path_factory.mktemp("router"), real=True, store="redis") as cluster:
        yield cluster.start(command=HOST_COMMAND)


@pytest.fixture(scope="module")
def router(cluster):
    return RouterApp(cluster, ACTOR_TYPE)


@pytest.fixture
def own_cluster(cluster_on_redis):
    return cluster_on_redis.start(command=HOST_COMMAND)


def list_calls(cluster, actor_id):
    """Return the data of each call to the actor. That of a batch is a list."""
    bodies = cluster.handled_log.list_values(actor_id)
    return [[event["data"] for event in body] if isinstance(body, list) else body["data"] for body in bodies]


def wait_for_data(cluster, actor_id, data):
    def has_received():
        return any(call == data or (isinstance(call, list) and data in call) for call in list_calls(cluster, actor_id))

    wait_until(has_received, f"{actor_id!r} to receive {data!r}")


def wait_for_counts(router, actor_id, **expected):
    wait_until(lambda: expected.items() <= router.get_subscription(actor_id).items(), f"the counts {expected}")


def release_calls(cluster):
    send_http_request(cluster.hosts[0].port, "POST", "/release")


def manage_failed_messages(cluster, actor_id, *flags):
    result = cluster.run_command("failed", "KeepaliveRouter", f"{ACTOR_TYPE}:{actor_id}", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_subscription_is_created_replaced_and_deleted(cluster, router):
    assert router.send_request("GET", "one") == (404, {"detail": "Subscriber/one has no subscription"})
    status = {"state": "running", "listening": True, "waiting": 0, "waiting_seconds": 0, "failed": 0}
    assert router.subscribe_actor("one", "old") == create_subscription("old") | status
    router.subscribe_actor("witness", "old")
    cluster.publish_event("old", 1)
    wait_for_data(cluster, "one", 1)

    router.subscribe_actor("one", "new")
    assert router.get_subscription("one") == create_subscription("new") | status
    cluster.publish_event("old", "after the change")
    wait_for_data(cluster, "witness", "after the change")
    router.subscribe_actor("witness", "new")
    cluster.publish_event("new", 2)
    wait_for_data(cluster, "one", 2)

    assert router.send_request("DELETE", "one") == (204, None)
    cluster.publish_event("new", "after the removal")
    wait_for_data(cluster, "witness", "after the removal")
    assert [router.send_request(method, "one")[0] for method in ("GET", "DELETE")] == [404, 404]

    router.subscribe_actor("one", "new")
    cluster.publish_event("new", 3)
    wait_for_data(cluster, "one", 3)
    assert list_calls(cluster, "one") == [1, 2, 3]


def test_each_odd_id_gets_only_the_messages_that_match(cluster, router):
    ids = ["a b", "a+b", "é日本", "a:b", "a;b=c&d", " a ", "x" * 1013]
    for actor_id in ids:
        router.subscribe_actor(actor_id, "odd", match={"subject": [actor_id, "all"], "data.kind": "order"})
    for actor_id in ids:
        cluster.publish_event("odd", {"kind": "order", "for": actor_id}, subject=actor_id)
        cluster.publish_event("odd", {"kind": "other"}, subject=actor_id)
    cluster.redis.client.xadd("to-odd", {"data": b"\xff is not JSON"})
    wait_until(lambda: all(list_calls(cluster, actor_id) for actor_id in ids), "each actor's own message")
    cluster.publish_event("odd", {"kind": "order"}, subject="all")
    for actor_id in ids:
        wait_for_data(cluster, actor_id, {"kind": "order"})
        assert list_calls(cluster, actor_id) == [{"kind": "order", "for": actor_id}, {"kind": "order"}]


@pytest.mark.parametrize(
    ("actor_type", "actor_id", "reason"),
    [("A:B", "c", "cannot contain ':'"), ("A", "b/c", "'/'"), ("A", "x" * 1023, "1 to 1024 characters")],
    ids=["colon", "slash", "length"],
)
def test_an_actor_that_cannot_be_addressed_is_refused(router, actor_type, actor_id, reason):
    for method in ("PUT", "GET", "DELETE"):
        status, reply = router.send_request(method, actor_id, create_subscription("unused"), actor_type)
        assert status == 400 and reason in reply["detail"]


def test_each_kind_of_payload_arrives_as_a_cloudevent(cluster, router):
    def get_next_event(publish_payload, *arguments, **options):
        count = len(cluster.handled_log.list_values("payloads"))
        publish_payload(*arguments, **options)
        return wait_until(lambda: cluster.handled_log.list_values("payloads")[count:], "an event")[0]

    def publish_body(body, content_type):
        path = "/v1.0/publish/pubsub/to-payloads"
        assert send_http_request(cluster.client.http_port, "POST", path, body, content_type=content_type)[0] == 204

    def publish_without_envelope(body):
        cluster.redis.client.xadd("to-payloads", {"data": body})

    router.subscribe_actor("payloads", "payloads")
    event = get_next_event(cluster.publish_event, "payloads", {"n": [1, "é"]}, id="e1", subject="s", tenant="north")
    expected = {"specversion": "1.0", "id": "e1", "subject": "s", "tenant": "north", "data": {"n": [1, "é"]}}
    assert (expected | {"pubsubname": "pubsub", "topic": "to-payloads"}).items() <= event.items()
    event = get_next_event(publish_body, 'é "quoted"\n'.encode(), "text/plain")
    assert (event["datacontenttype"], event["data"]) == ("text/plain", 'é "quoted"\n')
    event = get_next_event(publish_body, bytes(range(256)), "application/octet-stream")
    assert base64.b64decode(event["data_base64"]) == bytes(range(256)) and "data" not in event
    event = get_next_event(publish_without_envelope, b'{"n": 712345678901234567891}')
    assert event["data"] == {"n": 712345678901234567891} and event["id"] and event["topic"] == "to-payloads"
    assert base64.b64decode(get_next_event(publish_without_envelope, b"\xff\x00")["data_base64"]) == b"\xff\x00"


@pytest.mark.parametrize(
    ("body", "expected_status", "reason"),
    [
        (b"", 400, "not valid"),
        (b'{"method": "OnMessage", "topics": [', 400, "not valid"),
        (create_subscription("kept", mtach={"subject": "a"}), 400, "unknown field `mtach`"),
        (create_subscription("kept", match={"subject": 7}), 400, "match"),
        (create_subscription("kept", match={"subject": ["a" * 20_000]}), 400, "the limit is 16384"),
        (create_subscription("kept", method="On/Message"), 400, "the method is not valid"),
        (create_subscription("k" * 50_000), 413, "over 48 KiB"),
        (create_subscription("kept", pubsub="absent"), 409, "no component called 'absent'"),
        (create_subscription("kept", metadata={"a": "b"}), 409, "metadata"),
    ],
    ids=["empty", "truncated", "field", "match", "large match", "method", "large body", "component", "metadata"],
)
def test_a_bad_subscription_is_refused_and_the_old_one_stays(cluster, router, body, expected_status, reason):
    for actor_id in ("kept", "neighbour"):
        router.subscribe_actor(actor_id, "kept")
    for actor_id in ("kept", "never"):
        status, reply = router.send_request("PUT", actor_id, body)
        assert status == expected_status and reason in reply["detail"], reply
    assert router.send_request("GET", "never")[0] == 404
    assert create_subscription("kept").items() <= router.get_subscription("kept").items()
    cluster.publish_event("kept", marker := os.urandom(4).hex())
    wait_for_data(cluster, "kept", marker)


def test_repeating_a_subscription_does_not_undo_an_operators_stop(cluster, router):
    def call_worker(method):
        assert cluster.call_actor(f"{ACTOR_TYPE}:stopped", method, actor_type="KeepaliveRouter")[0] == 200

    router.subscribe_actor("stopped", "stopped")
    call_worker("Stop")
    status, reply = router.send_request("PUT", "stopped", create_subscription("stopped"))
    assert (status, reply["state"], reply["listening"]) == (200, "stopped", False)
    cluster.publish_event("stopped", "kept")
    wait_for_counts(router, "stopped", waiting=1)
    assert list_calls(cluster, "stopped") == []
    call_worker("Start")
    wait_for_data(cluster, "stopped", "kept")


@pytest.mark.parametrize("batch", [False, True])
def test_an_actor_can_change_and_delete_its_subscription_during_a_delivery(cluster, router, batch):
    actor_id = f"own-{batch}"
    router.subscribe_actor(actor_id, f"{actor_id}-a", batch=batch)
    unchanged, changed = (create_subscription(f"{actor_id}-{suffix}", batch=batch) for suffix in "ab")

    def wait_for_statuses(expected):
        wait_until(lambda: cluster.handled_log.list_values(f"{actor_id} statuses") == expected, str(expected))

    cluster.publish_event(f"{actor_id}-a", {"requests": [["PUT", unchanged], ["GET", None], ["PUT", changed]]})
    wait_for_statuses([200, 200, 200])
    cluster.publish_event(f"{actor_id}-b", {"requests": [["DELETE", None], ["GET", None], ["PUT", unchanged]]})
    wait_for_statuses([200, 200, 200, 204, 404, 200])
    cluster.publish_event(f"{actor_id}-a", "last")
    wait_for_data(cluster, actor_id, "last")
    assert len(list_calls(cluster, actor_id)) == 3


def test_a_reply_with_dotnets_error_header_counts_as_an_error(cluster, router):
    router.subscribe_actor("header", "header")
    cluster.publish_event("header", "error header")
    wait_for_counts(router, "header", waiting=0, failed=1)
    assert "200 System.ArgumentException" in router.get_subscription("header")["last_error"]
    assert list_calls(cluster, "header") == ["error header"] * MAX_ATTEMPTS


def test_a_message_over_the_sidecars_body_limit_fails_and_the_next_arrives(cluster, router):
    """It fits the router's stream as it is, but does not fit a call in base64."""
    router.subscribe_actor("large", "large")
    cluster.redis.client.xadd("to-large", {"data": b"\xff" * 3_300_000})
    wait_for_counts(router, "large", failed=1)
    cluster.publish_event("large", "small")
    wait_for_data(cluster, "large", "small")
    assert list_calls(cluster, "large") == ["small"]


def test_a_message_that_raises_is_retried_and_then_kept_and_a_batch_isolates_it(own_cluster):
    cluster, router = own_cluster, RouterApp(own_cluster, ACTOR_TYPE)
    for actor_id, batch in {"single": False, "batch": True}.items():
        router.subscribe_actor(actor_id, "all", batch=batch)
    assert cluster.call_actor(f"{ACTOR_TYPE}:batch", "Stop", actor_type="KeepaliveRouter")[0] == 200
    for count, data in enumerate([1, "poison", 2], start=1):  # Dapr reorders messages that it reads together.
        cluster.publish_event("all", data)
        wait_for_counts(router, "batch", waiting=count)
    assert cluster.call_actor(f"{ACTOR_TYPE}:batch", "Start", actor_type="KeepaliveRouter")[0] == 200
    for actor_id in ("single", "batch"):
        wait_for_counts(router, actor_id, waiting=0, failed=1)
        assert "this message is poison" in router.get_subscription(actor_id)["last_error"]
        [failed] = manage_failed_messages(cluster, actor_id)["messages"]
        assert failed["attempts"] == MAX_ATTEMPTS and "this message is poison" in failed["error"]
    assert list_calls(cluster, "single") == [1, *["poison"] * MAX_ATTEMPTS, 2]
    assert list_calls(cluster, "batch") == [[1, "poison", 2], [1], *[["poison"]] * MAX_ATTEMPTS, [2]]

    release_calls(cluster)
    for actor_id, expected in {"single": "poison", "batch": ["poison"]}.items():
        call_count = len(list_calls(cluster, actor_id))
        assert manage_failed_messages(cluster, actor_id, "--retry")["retried"] == 1
        wait_for_counts(router, actor_id, waiting=0, failed=0)
        assert list_calls(cluster, actor_id)[call_count:] == [expected]


def test_hung_actors_delay_no_other_and_then_get_their_backlog_in_order(own_cluster):
    cluster, router = own_cluster, RouterApp(own_cluster, ACTOR_TYPE)
    hung_ids = generate_ids(40, "hung")
    map_in_parallel(lambda actor_id: router.subscribe_actor(actor_id, "all", batch=actor_id == "hung0"), hung_ids)
    cluster.publish_event("all", "hang")
    wait_until(lambda: all(list_calls(cluster, actor_id) for actor_id in hung_ids), "each actor to hang")
    router.subscribe_actor("healthy", "all")
    for number in range(10):
        cluster.publish_event("all", number)
        wait_for_data(cluster, "healthy", number)
    assert router.get_subscription("hung1")["waiting"] == 11

    release_calls(cluster)
    for actor_id in hung_ids:
        wait_for_data(cluster, actor_id, 9)
    assert all(list_calls(cluster, actor_id) == ["hang", *range(10)] for actor_id in hung_ids[1:])
    batches = list_calls(cluster, "hung0")
    assert [data for batch in batches for data in batch] == ["hang", *range(10)] and len(batches) < 11


@pytest.mark.parametrize("lost_part", ["app", "app and sidecar"])
def test_an_actor_whose_host_is_down_uses_no_attempt(own_cluster, lost_part):
    cluster, router, host = own_cluster, RouterApp(own_cluster, ACTOR_TYPE), own_cluster.hosts[0]
    router.subscribe_actor("a", "all")
    host.app.kill() if lost_part == "app" else cluster.kill_host(host)
    cluster.publish_event("all", "poison")
    wait_until(lambda: "outage" in router.get_subscription("a").get("problem", ""), "the outage to be reported")
    assert {"listening": False, "waiting": 1, "failed": 0}.items() <= router.get_subscription("a").items()

    host.app.start() if lost_part == "app" else cluster.restart_host(host)
    wait_for_counts(router, "a", waiting=0, failed=1, listening=True)
    assert list_calls(cluster, "a") == ["poison"] * MAX_ATTEMPTS


def test_the_service_heals_a_killed_router_and_no_message_is_lost(own_cluster):
    cluster, router = own_cluster, RouterApp(own_cluster, ACTOR_TYPE)
    ids = generate_ids(3)
    for actor_id in ids:
        router.subscribe_actor(actor_id, "all")
    cluster.publish_event("all", "hang")
    wait_until(lambda: all(list_calls(cluster, actor_id) for actor_id in ids), "each actor to hang")
    cluster.kill_host(router.host)
    release_calls(cluster)
    for number in range(5):
        cluster.publish_event("all", number)
    cluster.restart_host(router.host)
    assert cluster.list_subscriptions(router.host) == []

    service = cluster.start_service(KEEPALIVE_ROSTER="kit://KeepaliveRouter")
    for actor_id in ids:
        wait_until(lambda each=actor_id: set(list_calls(cluster, each)) == {"hang", *range(5)}, "every message")
        wait_until(lambda each=actor_id: list_calls(cluster, each).count("hang") == 2, "the unconfirmed call's repeat")
    assert sorted(service.wait_for_good_verdict().list_workers()) == [f"{ACTOR_TYPE}:{each}" for each in ids]

    cluster.kill_host(router.host)
    cluster.restart_host(router.host)
    cluster.publish_event("all", "while the service runs")
    for actor_id in ids:
        wait_for_data(cluster, actor_id, "while the service runs")


def test_sigterm_waits_for_an_open_call_and_exits_with_0(own_cluster):
    cluster, router = own_cluster, RouterApp(own_cluster, ACTOR_TYPE)
    router.subscribe_actor("a", "all")
    cluster.publish_event("all", "hang")
    wait_for_data(cluster, "a", "hang")
    (app := router.host.app).child.send_signal(signal.SIGTERM)
    wait_until(lambda: "to-all" not in cluster.list_subscriptions(router.host), "the router's stream to close")
    time.sleep(2.5)  # An app that did not wait would exit meanwhile.
    assert app.child.poll() is None
    release_calls(cluster)
    assert app.child.wait(30) == 0
    assert json.loads(app.log_path.read_text().splitlines()[-1])["event"] == "stopped"


def test_only_its_own_sidecar_can_use_the_app(create_cluster):
    cluster = create_cluster(real=True, store="redis", token="dapr-secret").start(command=HOST_COMMAND)
    router = RouterApp(cluster, ACTOR_TYPE, APP_API_TOKEN="app-secret")
    router.subscribe_actor("a", "all")

    port = router.host.port
    for method, path in [
        ("DELETE", f"/subscriptions/{ACTOR_TYPE}/a"),
        ("PUT", f"/actors/KeepaliveRouter/{ACTOR_TYPE}:a/method/Delete"),
        ("GET", "/healthz"),
    ]:
        for headers in ({}, {"dapr_api_token": "dapr-secret"}, {"dapr_api_token": "é"}):
            assert send_http_request(port, method, path, **headers)[0] == 401
    assert send_http_request(port, "GET", "/healthz", dapr_api_token="app-secret")[0] == 200
    invoke_path = f"/v1.0/invoke/{ROUTER_APP_ID}/method/subscriptions/{ACTOR_TYPE}/a"
    assert send_http_request(cluster.client.http_port, "DELETE", invoke_path)[0] == 401
    connections = psutil.Process(router.host.app.child.pid).net_connections()
    assert [tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN] == [("127.0.0.1", port)]

    assert cluster.client.send_request("POST", "publish/pubsub/to-all", "hello")[0] == 204
    wait_for_data(cluster, "a", "hello")
    assert "secret" not in router.host.app.log_path.read_text()


def test_a_subscription_on_redis_is_refused_without_the_retry_policy(cluster_on_redis):
    cluster_on_redis.remove_retry_policy()
    router = RouterApp(cluster_on_redis.start(command=HOST_COMMAND), ACTOR_TYPE)
    status, reply = router.send_request("PUT", "a", create_subscription("all"))
    assert status == 409 and "resiliency.yaml" in reply["detail"]


def test_a_missing_or_busy_port_is_named(router):
    for env in ({}, {"APP_PORT": router.host.port}):
        result = run_command("router", **env)
        assert result.returncode == 2 and result.stderr.startswith("APP_PORT: ")


def test_a_second_process_on_one_sidecar_exits_with_the_reason(router):
    result = run_command("router", APP_PORT=allocate_port(), **router.host.sidecar.env)
    assert result.returncode == 1 and "another process already hosts KeepaliveRouter" in result.stderr
