"""Tests the commands that inspect and change kit workers."""

import json
import os
import pty
import signal
import subprocess
import time
from functools import partial

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import COMMAND, build_clean_env, generate_ids, run_command
from tests.rig.fleet import (
    create_failed_messages,
    find_traces,
    list_failed_values,
    list_running_ids,
    read_record_statuses,
    start_operated_service,
    wait_for_failed_count,
)

ESCAPES = "\x1b]0;title\x07\x9b31m\u202e"


def get_output(service, *arguments):
    """Run a command that can reach the service but no sidecar, and return its output."""
    result = run_command(*arguments, **service.env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_error_line(result, expected_status=1):
    [line] = (line for line in result.stderr.splitlines() if not line.startswith("Waiting for"))
    assert (result.returncode, result.stdout) == (expected_status, "")
    return line


def test_start_inspect_stop_and_delete_print_users_text_as_text(kit_cluster, tmp_path):
    cluster, service = kit_cluster, start_operated_service(kit_cluster)
    (config_path := tmp_path / "config.json").write_text(json.dumps({"note": f"c0nfidential{ESCAPES}"}))
    assert "Started WorkerActor/é 1. It is listening" in get_output(
        service, "start", "WorkerActor", "é 1", "--create", "--config", config_path
    )
    assert cluster.get_activity()["configs"]["é 1"] == json.loads(config_path.read_text())
    create_failed_messages(cluster, {"é 1": [ESCAPES]})
    wait_for_failed_count(service, 1)

    summary = get_output(service, "inspect", "WorkerActor", "é 1")
    assert all(text in summary for text in ("is listening", "pubsub/to-é 1", "1 failed", "this handler is broken"))
    with_config = get_output(service, "inspect", "WorkerActor", "é 1", "--config")
    as_json = get_output(service, "inspect", "WorkerActor", "é 1", "--config", "--json")
    assert "c0nfidential" in with_config and "c0nfidential" not in summary
    assert json.loads(as_json)["config"] == json.loads(config_path.read_text())
    listing = get_output(service, "failed")
    assert (
        "1 failed message of 1 worker" in listing and (with_config + as_json + listing).replace("\n", "").isprintable()
    )

    assert json.loads(get_output(service, "stop", "WorkerActor", "é 1", "--json"))["running"] is False
    assert read_record_statuses(cluster) == {"é 1": "stopped"}
    assert "WorkerActor: 1 stopped" in run_command("status", **service.env).stdout
    assert get_output(service, "delete", "WorkerActor", "é 1") == "Deleted WorkerActor/é 1.\n"
    assert not read_record_statuses(cluster)


def test_a_refused_start_is_one_readable_line(kit_cluster, tmp_path):
    service = start_operated_service(kit_cluster)
    (config_path := tmp_path / "config.json").write_text('"refuse"')
    command = ["start", "WorkerActor", "new", "--config", config_path]
    assert "new: no such worker. To create it, give --create" in get_error_line(run_command(*command, **service.env))
    line = get_error_line(run_command(*command, "--create", **service.env))
    assert line == "WorkerActor/new: Start failed: ValueError: the worker refuses this configuration"
    assert not read_record_statuses(kit_cluster)


def test_failed_selects_keys_through_the_sidecar_or_the_service_and_a_type_through_the_service(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["a", "b"])
    create_failed_messages(cluster, {"a": ["a1", "a2", "a3"], "b": ["b1"]})
    service = start_operated_service(cluster)
    by_sidecar = json.loads(cluster.run_command("failed", "WorkerActor", "a", "--json").stdout)
    assert by_sidecar == json.loads(get_output(service, "failed", "WorkerActor", "a", "--json"))
    first_key, second_key, _ = (message["key"] for message in by_sidecar["messages"])

    result = cluster.run_command("failed", "WorkerActor", "a", "--key", first_key, "--discard", "--json")
    assert json.loads(result.stdout) == {"discarded": 1, "failed": 2}
    text = get_output(service, "failed", "WorkerActor", "a", "--key", second_key, "--retry")
    assert text == "Retried 1 message. Left: 1.\n" and list_failed_values(cluster, "a") == ["a3"]
    assert "Retried 2 messages of 2 workers" in get_output(service, "failed", "WorkerActor", "--retry")
    wait_until(lambda: len(cluster.handled_log.read_entries()) == 3, "the retried messages to be handled")
    assert (cluster.handled_log.list_values("a"), cluster.handled_log.list_values("b")) == (["a2", "a3"], ["b1"])


def test_an_unknown_worker_key_or_type_exits_1_with_its_name_and_leaves_nothing(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["a"])
    service = start_operated_service(cluster)
    for arguments, expected_text in [
        (["failed", "WorkerActor", "mistyped"], "WorkerActor/mistyped: no such worker"),
        (["failed", "WorkerActor", "mistyped", "--retry"], "WorkerActor/mistyped: no such worker"),
        (["failed", "WorkerActor", "a", "--key", "mistyped", "--discard"], "no failed message 'mistyped'"),
        (["inspect", "WorkerActor", "mistyped"], "WorkerActor/mistyped: no such worker"),
        (["stop", "WorkerActor", "mistyped"], "WorkerActor/mistyped: no such worker"),
        (["delete", "WorkerActor", "mistyped"], "WorkerActor/mistyped: no such worker"),
        (["resume", "mistyped"], "mistyped: no such actor type"),
    ]:
        assert expected_text in get_error_line(cluster.run_command(*arguments, **service.env))
    assert not find_traces(cluster, "mistyped")


def test_failed_on_a_worker_in_a_long_handler_says_that_it_waits_and_times_out(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["busy"])
    cluster.set_fault_settings(handler_seconds={"busy": 200})
    cluster.publish_message("busy", "long")
    wait_until(lambda: cluster.get_activity()["attempts"].get("busy"), "the handler to start")
    result = cluster.run_command("failed", "WorkerActor", "busy", KEEPALIVE_TOUCH_TIMEOUT_SECONDS=3)
    assert result.stderr.startswith("Waiting for WorkerActor/busy") and "no answer within 3 s" in get_error_line(result)


def test_an_interrupted_pause_ends_and_a_second_run_completes_it(kit_cluster):
    cluster = kit_cluster
    ids = sorted(cluster.start_workers(generate_ids(40)))
    service = start_operated_service(cluster, KEEPALIVE_MAX_TOUCHES_PER_SECOND=8)
    command = [*COMMAND, "pause", "WorkerActor"]
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job inherits it as ignored.
    env = build_clean_env(**service.env)
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        assert "of 40 workers" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Run the command again" in process.stderr.read() and process.wait() == 130
    [line] = wait_until(lambda: service.read_logs("bulk change ended"), "the service to end the job")
    time.sleep(1)
    running_count = len(list_running_ids(cluster))
    assert 0 < running_count < 40 and line["done"] < 40
    assert f"Paused {running_count} workers" in get_output(service, "pause", "WorkerActor")
    assert not list_running_ids(cluster)
    assert json.loads(get_output(service, "resume", "WorkerActor", "--json"))["changed"] == 40
    assert list_running_ids(cluster) == ids


def test_a_bulk_command_names_its_shard_and_each_failure(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(generate_ids(12))
    service = start_operated_service(cluster, KEEPALIVE_SHARD="1/2")
    refusing_ids, shard_size = sorted(service.list_workers())[:2], len(service.list_workers())
    assert f"Paused {shard_size} workers in shard 1/2 only" in get_output(service, "pause", "WorkerActor")
    cluster.set_fault_settings(topics=dict.fromkeys(refusing_ids, 7))
    result = run_command("resume", "WorkerActor", **service.env)
    assert result.returncode == 1 and all(f"WorkerActor/{name}  actor_error" in result.stdout for name in refusing_ids)
    cluster.set_fault_settings(topics={})
    assert "Resumed 2 workers" in get_output(service, "resume", "WorkerActor") and len(list_running_ids(cluster)) == 12


def test_on_a_terminal_delete_and_a_discard_for_a_type_ask_first(kit_cluster):
    cluster = kit_cluster
    cluster.start_workers(["a"])
    create_failed_messages(cluster, {"a": ["one"]})
    service = start_operated_service(cluster)

    def run_with_answer(answer, *arguments):
        controller, terminal = pty.openpty()
        with open(controller, "wb", buffering=0) as keyboard, open(terminal, "rb") as stdin:  # noqa: PTH123
            keyboard.write(os.fsencode(answer + "\n"))
            env = build_clean_env(**service.env)
            return subprocess.run([*COMMAND, *arguments], env=env, stdin=stdin, capture_output=True, text=True)

    for arguments in (["delete", "WorkerActor", "a"], ["failed", "--all", "--discard"]):
        result = run_with_answer("", *arguments)
        assert result.returncode == 1 and "cannot be undone" in result.stderr
    assert list_failed_values(cluster, "a") == ["one"]
    assert run_with_answer("y", "failed", "WorkerActor", "--discard").returncode == 0
    assert list_failed_values(cluster, "a") == []
    assert run_with_answer("n", "delete", "WorkerActor", "a", "--yes").returncode == 0
    assert not read_record_statuses(cluster)
