"""Tests the startup, timer, watchdog and shutdown of the `serve` process."""

import os
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.rig.cluster import COMMAND, generate_ids, pause_process
from tests.rig.null_sidecar import start_null_sidecar


@pytest.fixture
def cluster(create_cluster):
    cluster = create_cluster(real=False)
    start_null_sidecar(cluster)
    return cluster


def test_the_service_sweeps_at_startup_and_on_the_timer_and_logs_one_line_per_sweep(cluster):
    service = cluster.start_service(interval=0.5, **cluster.write_file_roster(generate_ids(100)))
    wait_until(lambda: len(service.read_logs("sweep finished")) >= 4, "three ticks")
    lines = service.read_logs("sweep finished")
    assert [(line["trigger"], line["touched"]) for line in lines[:4]] == [("startup", 100)] + [("timer", 100)] * 3
    assert len(service.read_logs()) <= len(lines) + 4


def test_ticks_missed_while_the_process_is_paused_are_coalesced(cluster):
    service = cluster.start_service(interval=1, **cluster.write_file_roster(["a"])).wait_for_sweep()
    pause_process(service.process)
    initial_sweep_count = len(service.read_logs("sweep finished"))
    time.sleep(5)
    pause_process(service.process, False)
    resumed_at = time.monotonic()
    wait_until(lambda: len(service.read_logs("sweep finished")) > initial_sweep_count, "a tick")
    time.sleep(0.3)
    assert len(service.read_logs("sweep finished")) - initial_sweep_count <= 1 + (time.monotonic() - resumed_at) * 2


def test_the_service_listens_before_the_sidecar_starts_and_sweeps_afterwards(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.save_state({"workers": [{"id": name, "status": "running"} for name in generate_ids(5)]})
    cluster.client.process.kill()
    roster = {"KEEPALIVE_ROSTER": "dapr://app-records/workers", "KEEPALIVE_ACTOR_TYPE": "PlainActor"}
    service = cluster.start_service(**roster, KEEPALIVE_WATCHDOG_SECONDS=1, KEEPALIVE_PROBE_SECONDS=0)
    time.sleep(2)
    assert service.send_request("GET", "/healthz")[0] == 200 and not service.is_ready()
    cluster.client.process.start()
    assert wait_until(
        lambda: service.is_ready() and sorted(cluster.get_activity()["touches"]) == generate_ids(5), "the sweep"
    )


def test_the_service_opens_its_port_for_a_sidecar_that_waits_for_it(create_cluster):
    cluster, port = create_cluster(real=True).start(), allocate_port()
    cluster.client = cluster.local_cluster.add_client(f"--app-port={port}")
    cluster.local_cluster.start_process(
        "serve",
        [*COMMAND, "serve"],
        cluster.build_service_env(
            **cluster.write_file_roster(["a"], "PlainActor"), KEEPALIVE_LISTEN=f"127.0.0.1:{port}"
        ),
    )
    assert wait_until(lambda: cluster.get_activity()["touches"].get("a"), "the sweep")


def test_the_watchdog_exits_with_3_after_contact_is_lost(cluster):
    service = cluster.start_service(**cluster.write_file_roster(["a"]), KEEPALIVE_WATCHDOG_SECONDS=2)
    wait_until(service.is_ready, "contact")
    cluster.client.process.kill()
    assert service.process.child.wait(30) == 3


def test_sigterm_exits_with_0_despite_hung_calls_a_hung_load_and_a_waiting_poke(cluster):
    roster = cluster.write_file_roster(generate_ids(100, "hang"))
    service = cluster.start_service(**roster, KEEPALIVE_TOUCH_TIMEOUT_SECONDS=600)
    wait_until(lambda: service.get_status()["open_touches"] == 64, "the calls to hang")
    roster["KEEPALIVE_ROSTER"].unlink()
    os.mkfifo(roster["KEEPALIVE_ROSTER"])  # Opening it blocks indefinitely.
    with socket.create_connection(("127.0.0.1", service.port)) as poke_connection:
        poke_connection.sendall(b"POST /admin/poke HTTP/1.1\r\nHost: localhost\r\n\r\n")
        time.sleep(0.3)
        service.process.child.terminate()
        assert service.process.child.wait(5) == 0


def test_a_broken_signal_is_reported_and_the_timer_still_runs(cluster):
    signals = {"KEEPALIVE_PLACEMENT_URL": f"127.0.0.1:{allocate_port()}", "KEEPALIVE_NOTICES": "nowhere/topic"}
    service = cluster.start_service(interval=0.5, **cluster.write_file_roster(["a"]), **signals)
    wait_until(lambda: len(service.read_logs("signal broken; the timer still runs")) == 2, "both warnings")
    status = service.get_status()
    assert "no answer" in status["signals"]["placement"] and "nowhere/topic" in status["signals"]["notice"]
    assert status["totals"]["sweeps"]["timer"] >= 3 and service.is_ready()


def test_an_actor_that_holds_its_turn_is_reported_and_its_calls_never_overlap(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    with ThreadPoolExecutor() as pool:
        pool.submit(cluster.call_actor, "w7", "Hold", actor_type="PlainActor")
        wait_until(lambda: cluster.get_activity()["holding"], "the turn to be taken")
        pool.submit(cluster.call_actor, "w7", "Hold", actor_type="PlainActor")
        service = cluster.start_service(
            **cluster.write_file_roster(generate_ids(100), "PlainActor"), KEEPALIVE_TOUCH_TIMEOUT_SECONDS=3
        )
        reports = [service.send_poke() for _ in range(3)]
        max_concurrent_calls = cluster.get_activity()["most_at_once"]
        while cluster.get_activity()["holding"]["w7"]:
            cluster.release_held_calls()
            time.sleep(0.3)
    for report in reports:
        assert (report["touched"], [(each["id"], each["reason"]) for each in report["failures"]]) == (
            99,
            [("w7", "timeout")],
        )
    assert max_concurrent_calls == {"w7": 1}
    assert wait_until(lambda: not service.count_workers("failing"), "the overdue Touch to be answered")


def test_the_service_stores_nothing(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()
    cluster.save_state({"workers": ["a"], "worker:a": {"status": "running", "actorType": "PlainActor"}})

    def read_rows_and_file_names():
        with closing(sqlite3.connect(cluster.work_directory / "state.db")) as database:
            return database.execute("SELECT * FROM state").fetchall(), {
                path.name for path in cluster.work_directory.iterdir()
            }

    rows, files = read_rows_and_file_names()
    service = cluster.start_service(KEEPALIVE_ROSTER="dapr://app-records/workers")
    assert service.send_poke()["touched"] == 1
    assert read_rows_and_file_names() == (rows, files | {service.process.log_path.name})
