"""On real Dapr: a message that can never be handled ends as a failed message, and its worker continues."""

import json
import time

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, generate_ids
from tests.rig.postgres_server import INITDB, PostgresServer
from tests.rig.traffic import Traffic


def list_failures(cluster, worker):
    messages = cluster.get_reply(worker, "KeepaliveFailed")["messages"]
    return [(json.loads(message["preview"]), message["attempts"], message["error"]) for message in messages]


@pytest.mark.skipif(not INITDB, reason="needs PostgreSQL: initdb on PATH or in /usr/lib/postgresql")
def test_a_request_that_dapr_always_refuses_fails_its_message_and_an_outage_does_not(cluster_on_redis):
    postgres = cluster_on_redis.enter_context(PostgresServer())
    cluster_on_redis.use_store("postgresql", "v1", connectionString=postgres.url)
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    values = dict(zip(generate_ids(3, "fragile-"), ["save U+0000", "save an empty key", "publish 4.3 MB"], strict=True))
    cluster.start_workers([*values, "counting"])
    for worker, value in values.items():
        cluster.publish_message(worker, value)
        wait_until(lambda name=worker: cluster.get_reply(name)["waiting"], "the message to arrive")
        cluster.publish_message(worker, "next")
    wait_until(
        lambda: all("next" in cluster.handled_log.list_values(worker) for worker in values), "the next messages", 60
    )
    for worker, value in values.items():
        assert [failure[:2] for failure in list_failures(cluster, worker)] == [(value, 4)]

    postgres.kill()
    cluster.publish_message("counting", 1)
    time.sleep(12)
    postgres.start()
    wait_until(
        lambda: postgres.execute("SELECT value FROM state WHERE key LIKE '%||count'") == [(1,)],
        "the counter to be saved",
    )
    assert not list_failures(cluster, "counting")


def test_a_message_that_kills_its_host_fails_after_five_crashes_and_no_other_does(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    poisoned_worker, *other_workers = cluster.start_workers(generate_ids(3, "fragile-"))
    cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    app = cluster.hosts[0].app

    def has_failed_message():
        if app.child.poll() is not None:
            app.start()
        return cluster.list_dead_letters()

    with Traffic(cluster, other_workers, 20) as traffic:
        cluster.publish_message(poisoned_worker, "crash")
        wait_until(has_failed_message, "the message to fail", 180)
    assert not traffic.wait_until_handled(60)
    cluster.wait_until_listening([poisoned_worker, *other_workers])
    [(value, _, error)] = list_failures(cluster, poisoned_worker)
    assert (
        value == "crash"
        and "ended 5 times" in error
        and cluster.handled_log.list_values(poisoned_worker).count("crashing") == 5
    )
    assert not any(list_failures(cluster, worker) for worker in other_workers)


def test_a_handler_that_hangs_is_cancelled_at_its_timeout_so_stop_and_delete_return(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND, HANDLER_TIMEOUT=0.5)
    cluster.start_workers(["fragile"])
    cluster.publish_message("fragile", "hang")
    [(value, attempt_count, error)] = wait_until(lambda: list_failures(cluster, "fragile"), "the message to fail")
    assert (value, attempt_count) == ("hang", 4) and "handler_timeout of 0.5 s" in error
    cluster.publish_message("fragile", "hang")
    assert not cluster.get_reply("fragile", "Stop")["running"] and not cluster.get_reply("fragile", "Delete")["failed"]


def test_sigterm_terminates_an_app_whose_handler_hangs_and_the_message_stays_stored(cluster_on_redis):
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    cluster.start_workers(["fragile"])
    cluster.publish_message("fragile", "hang")
    wait_until(lambda: cluster.count_stored_messages("fragile"), "the handler to hang")
    cluster.hosts[0].app.terminate()
    assert cluster.hosts[0].app.child.wait(20) is not None
    assert (
        cluster.count_stored_messages("fragile") == 1 and "Traceback" not in cluster.hosts[0].app.log_path.read_text()
    )
