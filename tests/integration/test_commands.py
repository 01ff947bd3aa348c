"""Tests `sweep`, `workers`, `serve` and `doctor` as subprocesses."""

import json
import os
import pty
import re
import socket
import subprocess
from contextlib import suppress

import pytest

from dapr_keepalive.core.advice import CANCELLATION_WARNING
from tests.rig.cluster import COMMAND, build_clean_env, generate_ids, run_command

CONTROL_CHARACTER_IDS = ["bell\x07", "title\x1b]0;owned", "fail\x9b31m", "fail\u202e"]
STOPPED_RECORD = {"id": "idle", "status": "stopped"}


def run_in_terminal(cluster, *arguments, **env):
    master_fd, slave_fd = pty.openpty()
    env = build_clean_env(**cluster.build_service_env(TERM="xterm", COLUMNS=100, **env))
    with subprocess.Popen([*COMMAND, *arguments], env=env, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd):
        os.close(slave_fd)
        output = b""
        with suppress(OSError):  # Linux signals the end of a pseudo-terminal's output with EIO.
            while chunk := os.read(master_fd, 65536):
                output += chunk
    os.close(master_fd)
    return output.decode()


def test_a_successful_sweep_exits_0_with_one_line(cluster):
    result = cluster.run_command("sweep", **cluster.write_file_roster(["w0", "w1", STOPPED_RECORD]))
    assert (result.returncode, result.stderr) == (0, "")
    assert re.fullmatch(r"Touched 2 of 2 workers in [\d.]+ s; 0 failed\.\n", result.stdout)


def test_a_sweep_with_a_failure_exits_1_and_prints_advice(cluster):
    result = cluster.run_command("sweep", **cluster.write_file_roster(["w0", "deaf-1"]))
    assert result.returncode == 1
    assert "WorkerActor/deaf-1  not_listening" in result.stdout and "Check its pub/sub" in result.stdout


def test_sweep_json_writes_the_report_to_stdout_and_logs_to_stderr(cluster):
    roster = cluster.write_file_roster(["w0", "fail-1", "hang-1"])
    result = cluster.run_command("sweep", "--json", **roster, KEEPALIVE_TOUCH_TIMEOUT_SECONDS=1)
    report = json.loads(result.stdout)
    assert (result.returncode, report["workers"], report["touched"], report["roster_fresh"]) == (1, 3, 1, True)
    assert {each["id"]: each["reason"] for each in report["failures"]} == {"fail-1": "actor_error", "hang-1": "timeout"}
    assert {json.loads(line)["event"] for line in result.stderr.splitlines()} == {
        "worker failing",
        CANCELLATION_WARNING,
    }


def test_workers_lists_and_counts_with_no_sidecar(cluster):
    roster = cluster.write_file_roster(
        ["007", "007", "é", STOPPED_RECORD, {"id": "near", "status": "running", "routing": "local"}]
    )
    result = run_command("workers", "--json", **roster)
    listing = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert listing["workers"] == [{"actor_type": "WorkerActor", "id": name} for name in ("007", "é")]
    assert listing["skipped"] == {"duplicate": 1, "not_running": 1, "not_routed": 1}
    text = run_command("workers", **roster, PYTHONIOENCODING="ascii").stdout
    assert text.startswith("WorkerActor\t007\nWorkerActor\t\\xe9\n") and "not_routed (1)" in text


def test_records_that_yield_no_worker_name_the_setting_to_change(cluster):
    result = cluster.run_command("workers", **cluster.write_file_roster([{"id": "w0", "phase": "running"}]))
    assert result.returncode == 0 and "Set KEEPALIVE_STATUS_FIELD" in result.stderr


@pytest.mark.parametrize("command", ["sweep", "workers"])
def test_an_unreadable_roster_exits_1_with_no_result(cluster, command):
    result = cluster.run_command(command, "--json", KEEPALIVE_ROSTER=cluster.work_directory / "absent.json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "absent.json" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        ("serve", "RUNTIME_WORKER_POKE_INTERVAL_SECONDS", "soon"),
        ("serve", "DAPR_GRPC_ENDPOINT", "ftp://127.0.0.1"),
        ("serve", "KEEPALIVE_ROSTER", "dapr://statestore"),
        ("sweep", "DAPR_RUNTIME_HOST", "127.0.0.1:1"),
        ("sweep", "KEEPALIVE_RECORD_KEY", "worker"),
        ("workers", "KEEPALIVE_ROSTER_QUERY", "SELECT 1"),
    ],
)
def test_an_invalid_setting_exits_2_with_one_line_that_names_it(command, name, value):
    result = run_command(command, **{name: value})
    assert (result.returncode, result.stdout) == (2, "") and re.fullmatch(f"{name}: .+\n", result.stderr)


def test_a_port_in_use_is_an_invalid_setting():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_command("serve", KEEPALIVE_LISTEN=f"127.0.0.1:{listener.getsockname()[1]}")
    assert result.returncode == 2 and re.fullmatch("KEEPALIVE_LISTEN: .+\n", result.stderr)


def test_on_a_terminal_a_sweep_shows_a_progress_bar_and_readable_logs(cluster):
    roster = cluster.write_file_roster(["w0", "w1", "hang-1"])
    output = run_in_terminal(cluster, "sweep", **roster, KEEPALIVE_TOUCH_TIMEOUT_SECONDS=3)
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*\w", "", output))
    assert any(re.match("Sweeping.* 2/3", line) for line in lines), lines
    assert any(re.match(r"\d\d:\d\d:\d\d \[warning *\] worker failing.*hang-1", line) for line in lines), lines


@pytest.mark.parametrize("arguments", ["sweep", "sweep --json", "workers", "workers --json", "doctor"])
def test_control_characters_are_escaped_on_a_terminal(cluster, arguments):
    output = run_in_terminal(cluster, *arguments.split(), **cluster.write_file_roster(CONTROL_CHARACTER_IDS))
    assert re.search(r"fail\\+(x|u00)9b31m", output)
    assert not [raw for raw in ("\x07", "\x1b]", "\x9b", "\u202e", "</b> \x1b[31m") if raw in output]


@pytest.mark.parametrize("count", [1, 20_000])
def test_a_closed_pipe_ends_the_listing_without_an_error_message(cluster, count):
    reader, writer = os.pipe()
    os.close(reader)
    env = build_clean_env(**cluster.write_file_roster(generate_ids(count)), PYTHONUNBUFFERED="")
    result = subprocess.run([*COMMAND, "workers"], env=env, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


def test_serve_logs_its_configuration_and_a_poke_command_at_startup(cluster):
    env = cluster.write_file_roster(["w0"]) | {"RUNTIME_WORKER_POKE_INTERVAL_SECONDS": 5}
    service = cluster.start_service(**env)
    warning, start, poke, *_ = service.read_logs()
    assert warning["level"] == "warning" and "minimum of 30" in warning["event"]
    assert start["interval_seconds"] == 30 and "workers.json" in start["roster"] and start["signals"] == ["probe"]
    assert poke["event"].endswith(f"curl -X POST http://127.0.0.1:{service.port}/admin/poke")


def test_doctor_checks_every_worker(cluster):
    result = cluster.run_command(
        "doctor", **cluster.write_file_roster([*generate_ids(20, "listen"), *generate_ids(4, "deaf"), "slow"])
    )
    assert result.returncode == 1 and "4 of 25 workers" in result.stdout and "poolSize" in result.stdout
    assert "BROKEN  flow" in result.stdout and "2 failed messages" in result.stdout


@pytest.mark.parametrize("command", ["sweep", "doctor"])
def test_a_command_that_cancels_a_touch_prints_the_cancellation_warning(cluster, command):
    result = cluster.run_command(command, **cluster.write_file_roster(["hang"]), KEEPALIVE_TOUCH_TIMEOUT_SECONDS=0.5)
    assert result.returncode == 1 and "next call while an earlier one" in result.stdout + result.stderr


def test_doctor_reports_a_worker_that_always_replies_healed(cluster):
    assert cluster.run_command("doctor", **cluster.write_file_roster(["listen"])).returncode == 0
    result = cluster.run_command("doctor", **cluster.write_file_roster(["heal"]))
    assert result.returncode == 1 and "BROKEN  signal" in result.stdout and "`healed` twice" in result.stdout
