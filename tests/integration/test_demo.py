"""Tests the demo, the example and the documented workers, with the commands that a new user runs."""

import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from dapr_keepalive.demo.cluster import is_dapr_installed, send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import COMMAND, ROOT, build_clean_env, run_command


def start_demo(tmp_path, *flags):
    # The demo must ignore the user's KEEPALIVE_* variables.
    env = build_clean_env(TMPDIR=tmp_path, KEEPALIVE_ROSTER="nonsense", KEEPALIVE_SHARD="1/9", COLUMNS=200)
    return subprocess.Popen([*COMMAND, "demo", *flags], env=env, stdout=subprocess.PIPE, text=True, process_group=0)


def read_until(demo, expected_text):
    """Read stdout until it contains `expected_text`. Return the output and the demo's child processes."""
    text = ""
    while expected_text not in text:
        text += (line := demo.stdout.readline())
        assert line, text
    return text, psutil.Process(demo.pid).children(recursive=True)


@pytest.mark.parametrize("real", [True, False], ids=["dapr", "stand-in"])
def test_the_demo_shows_loss_and_heal_and_leaves_no_process_or_file(tmp_path, real):
    if real and not is_dapr_installed():
        pytest.skip("needs real Dapr: daprd and placement on PATH or in ~/.dapr/bin")
    with start_demo(tmp_path, *([] if real else ["--stand-in", "--stay"])) as demo:
        text, children = read_until(demo, "5. A deploy")
        if not real:
            text += read_until(demo, "Ctrl-C")[0]
            poke_result = run_command("poke", "--url", re.search(r"page is at (\S+)\.", text)[1])
            demo.send_signal(signal.SIGINT)
            assert "Touched 14 of 14" in poke_result.stdout
        text += demo.stdout.read()
    assert demo.returncode == (0 if real else 130)
    assert ("real Dapr" if real else "not Dapr") in text.splitlines()[0]
    assert "0 of 12 listen" in text and "touched 12, and 12 healed" in text and text.count("All 12 listen again") == 2
    assert re.search(r"The others handled \d\d+ messages", text) and "Every message was handled" in text
    assert children and not any(child.is_running() for child in children) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["Ctrl-C", "SIGTERM"]
)
@pytest.mark.parametrize("trigger_text", ["Running on", "The host is killed"])
def test_an_interrupted_demo_leaves_no_process_or_file(tmp_path, send_signal, signal_number, trigger_text):
    with start_demo(tmp_path) as demo:
        read_until(demo, trigger_text)
        children = wait_until(psutil.Process(demo.pid).children, "a child")
        send_signal(demo.pid, signal_number)
        assert demo.wait(30) == 130
    assert not any(child.is_running() for child in children) and not list(tmp_path.iterdir())


def test_an_interrupted_demo_does_not_wait_for_a_hung_startup(tmp_path):
    with start_demo(tmp_path) as demo:
        read_until(demo, "Running on")
        (suspended_child := wait_until(psutil.Process(demo.pid).children, "a child")[0]).suspend()
        demo.send_signal(signal.SIGINT)
        assert demo.wait(30) == 130
    assert not suspended_child.is_running() and not list(tmp_path.iterdir())


@pytest.mark.parametrize("store", ["local", "redis"])
def test_the_readmes_worker_is_kept_alive_from_its_own_records(create_cluster, store):
    cluster = create_cluster(real=True if store == "redis" else None, store=store)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (cluster.work_directory / "worker.py").write_text(next(block for block in blocks if "attach(" in block))
    command = ["sh", "-c", f'exec "{sys.executable}" -u -m uvicorn worker:app --port $APP_PORT']
    host = cluster.start(command=command).hosts[0]
    assert cluster.call_actor("eu", "Start", actor_type="Orders")[0] == 200
    service = cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    host.app.restart()
    wait_until(lambda: service.get_status()["totals"]["healed"], "the self-heal")

    def publish_and_check_handled():
        path = "/v1.0/publish/pubsub/orders-eu"
        send_http_request(host.sidecar.http_port, "POST", path, b'{"order": 7}', content_type="application/json")
        return "eu got {'order': 7}" in host.app.log_path.read_text()

    assert wait_until(publish_and_check_handled, "a message to be handled")


@pytest.mark.parametrize("sidecar", ["real Dapr", "the stand-in"])
def test_the_examples_run_with_one_command(tmp_path, sidecar):
    if sidecar == "real Dapr" and not is_dapr_installed():
        pytest.skip("needs real Dapr: daprd and placement on PATH or in ~/.dapr/bin")
    env = build_clean_env() if sidecar == "real Dapr" else build_clean_env(HOME=tmp_path, PATH=os.defpath)
    result = subprocess.run(["make", "-s", "example"], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    tenants_lines, prices_lines = (output.splitlines() for output in result.stdout.split("== examples/")[1:])
    assert f"on {sidecar}" in tenants_lines[0] and f"on {sidecar}" in prices_lines[0]
    assert [line for line in tenants_lines if "ALERT" in line] == ["ALERT: 'north' has spent 120"]
    assert [line.removeprefix("  Shares: ") for line in prices_lines if "Shares" in line] == [
        "bold 1, steady 0, timid 0",
        "bold 2, steady 1, timid 0",
        "bold 3, steady 2, timid 1",
        "bold 3, steady 0, timid 1",
    ]


def test_the_worker_how_to_run_in_an_empty_directory_ends_with_a_healed_worker(create_cluster):
    """The rig starts each sidecar instead of `dapr run`, on free ports."""
    page = (ROOT / "docs" / "how-to" / "write-a-worker.md").read_text()
    cluster = create_cluster()
    shutil.rmtree(cluster.components_directory)
    cluster.components_directory.mkdir()
    for name, text in re.findall(r"Save this as `(.+?)`.*?```\w+\n(.*?)```", page, re.DOTALL):
        (cluster.work_directory / name).write_text(text)
    host_command, service_command = re.findall(r"dapr run .*? -- (.*?)\n", page, re.DOTALL)
    command = f"exec {sys.executable} -u -m {host_command.replace('8000', '$APP_PORT')}"
    host = cluster.start(command=["sh", "-c", command]).hosts[0]
    assert service_command == "dapr-keepalive serve"
    service = cluster.start_service(**dict(re.findall(r"^export (\w+)=(\S+)", page, re.MULTILINE)))
    start_command, publish_command = (
        line.replace("3500", str(host.sidecar.http_port)) for line in re.findall(r"^curl .*", page, re.M)
    )
    subprocess.run(start_command, shell=True, check=True)
    wait_until(lambda: service.count_workers("listening") == 1, "the service to find the worker")
    host.app.restart()
    wait_until(lambda: service.get_status()["totals"]["healed"], "the self-heal")
    subprocess.run(publish_command, shell=True, check=True)
    wait_until(lambda: "hello eu: {'order': 7}" in host.app.log_path.read_text(), "the message")
