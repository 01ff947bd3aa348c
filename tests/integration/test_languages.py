"""The service and the router app serve the hosts in tests/hosts, each written with another of Dapr's SDKs."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

from dapr_keepalive.demo.cluster import HOST_APP_ID, SERVICE_APP_ID, send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import ROOT
from tests.rig.router_app import RouterApp

HOSTS = ROOT / "tests" / "hosts"
TOOLS = {
    "python": [],
    "javascript": ["node", "npm"],
    "go": ["go"],
    "java": ["java", "javac", "mvn"],
    "dotnet": ["dotnet"],
}
DOTNET_LIBRARIES = Path.home() / ".dapr" / "bin" / "dotnet"
BUILD_STEPS = {
    "dotnet": [f"dotnet build --disable-build-servers -o out -p:DaprLibraries={DOTNET_LIBRARIES}"],
    "python": [],
    "javascript": ["npm install --prefer-offline --ignore-scripts --no-audit --no-fund"],
    "go": ["go build -mod=mod -buildvcs=false -o host ."],
    "java": ["mvn -B -q dependency:copy-dependencies -DoutputDirectory=lib", "javac -cp lib/* Host.java"],
}
DOTNET_ENV = dict.fromkeys(
    (
        "DOTNET_CLI_TELEMETRY_OPTOUT",
        "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE",
        "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT",
    ),
    "1",
)
RUNNING_IDS = ["w0", "w1", "w2"]
DEVICE_IDS = ["d7", "hall lamp+é"]

# A first build downloads and compiles an SDK.
pytestmark = [pytest.mark.wide, pytest.mark.timeout(900)]


def update_build(language, build_directory):
    sources = sorted(path for path in (HOSTS / language).iterdir() if path.is_file())
    build_fingerprint = repr([BUILD_STEPS[language], *(path.read_text() for path in sources)])
    if (
        not (fingerprint_path := build_directory / "built-from").exists()
        or fingerprint_path.read_text() != build_fingerprint
    ):
        shutil.rmtree(build_directory, ignore_errors=True)
        shutil.copytree(HOSTS / language, build_directory)
        for step in BUILD_STEPS[language]:
            result = subprocess.run(
                step.split(), cwd=build_directory, env=os.environ | DOTNET_ENV, capture_output=True, text=True
            )
            assert result.returncode == 0, f"`{step}` failed:\n{result.stdout}{result.stderr}"
        fingerprint_path.write_text(build_fingerprint)


@cache
def build_host(language):
    """Build a copy of the host in a git-ignored directory, and return the command that runs it."""
    if missing := [tool for tool in TOOLS[language] if not shutil.which(tool)]:
        pytest.skip(f"the {language} host needs {', '.join(missing)} on PATH")
    if language == "dotnet" and not DOTNET_LIBRARIES.exists():
        pytest.skip("the dotnet host needs Dapr's actor libraries in ~/.dapr/bin/dotnet")
    build_directory = HOSTS / ".build" / language
    build_directory.parent.mkdir(exist_ok=True)
    with build_directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # Tests in other processes use the same build.
        update_build(language, build_directory)
    return {
        "python": [sys.executable, build_directory / "host.py"],
        "javascript": ["node", build_directory / "host.js"],
        "dotnet": ["dotnet", build_directory / "out" / "Host.dll"],
        "go": [build_directory / "host"],
        "java": [
            "java",
            "-XX:TieredStopAtLevel=1",
            "-cp",
            f"{build_directory}{os.pathsep}{build_directory / 'lib' / '*'}",
            "Host",
        ],
    }[language]


def call_worker(cluster, actor_id, method):
    status, body = cluster.call_actor(actor_id, method)
    assert status == 200, body
    return json.loads(body)


def get_subscriptions(cluster):
    """Query the app directly, because a call through Dapr would activate the workers."""
    return json.loads(send_http_request(cluster.hosts[0].port, "GET", "/subscriptions")[1])


def wait_for_messages(cluster):
    """Publish until each worker receives a message, because a broker may drop messages before a stream is ready."""
    initial_counts = get_subscriptions(cluster)

    def publish_and_check_received():
        for actor_id in RUNNING_IDS:
            cluster.publish_message(actor_id, "hello")
        current_counts = get_subscriptions(cluster)
        return all(current_counts.get(actor_id, 0) > initial_counts.get(actor_id, 0) for actor_id in RUNNING_IDS)

    wait_until(publish_and_check_received, "each worker to get a message")


def get_worker_states(service):
    return {
        each["id"]: (each["state"], each["host"])
        for each in service.send_request("GET", "/admin/workers")[1]["workers"]
    }


@pytest.mark.parametrize(
    ("language", "sidecar", "store"),
    [
        ("python", "dapr", "redis"),
        ("python", "stand-in", "local"),
        ("javascript", "dapr", "redis"),
        ("javascript", "dapr", "local"),
        ("javascript", "stand-in", "local"),
        ("go", "dapr", "redis"),
        ("java", "dapr", "redis"),
        ("dotnet", "dapr", "redis"),
    ],
)
def test_workers_lost_with_their_host_are_healed_from_their_own_records(create_cluster, language, sidecar, store):
    cluster = create_cluster(real=sidecar == "dapr", store=store)
    host = cluster.start(command=build_host(language)).hosts[0]
    cluster.start_workers([*RUNNING_IDS, "stopped"])
    # Stop runs in a new process, where it overwrites a record that the actor has only read.
    host.app.restart()
    host.wait_until_ready()
    old_host_name = call_worker(cluster, "stopped", "Touch")["host"]
    assert call_worker(cluster, "stopped", "Stop")["running"] is False
    for actor_id in RUNNING_IDS:
        assert call_worker(cluster, actor_id, "Touch") == {
            "host": old_host_name,
            "healed": True,
            "listening": True,
            "running": True,
        }
        assert call_worker(cluster, actor_id, "Touch") == {
            "host": old_host_name,
            "healed": False,
            "listening": True,
            "running": True,
        }
    assert sorted(get_subscriptions(cluster)) == RUNNING_IDS

    cluster.kill_host(host)
    cluster.restart_host(host)
    # Dapr routes calls to the new host, and messages are sent, yet neither reactivates a worker.
    new_host_name = wait_until(
        lambda: json.loads(cluster.call_actor("bystander", "Touch")[1]).get("host"), "a call to be routed"
    )
    assert new_host_name != old_host_name
    for actor_id in RUNNING_IDS:
        cluster.publish_message(actor_id, "while deaf")
    listing = json.loads(cluster.run_command("workers", "--json", **cluster.kit_roster).stdout)
    assert sorted(each["id"] for each in listing["workers"]) == RUNNING_IDS
    assert listing["skipped"]["not_running"] == 1
    assert get_subscriptions(cluster) == {}

    service = cluster.start_service(**cluster.kit_roster).wait_for_sweep()
    wait_until(lambda: service.count_workers("listening") == len(RUNNING_IDS), "every worker to listen")
    assert get_worker_states(service) == dict.fromkeys(RUNNING_IDS, ("listening", new_host_name))
    assert sorted(get_subscriptions(cluster)) == RUNNING_IDS

    # Even a Touch, which an out-of-date roster would send, leaves the stopped worker stopped.
    assert call_worker(cluster, "stopped", "Touch") == {
        "host": new_host_name,
        "healed": False,
        "listening": False,
        "running": False,
    }
    assert "stopped" not in get_subscriptions(cluster)

    if language == "dotnet":
        send_http_request(host.port, "POST", "/end-subscriptions")
        wait_until(
            lambda: sorted(get_subscriptions(cluster)) == RUNNING_IDS, "Touch to reopen the closed subscriptions"
        )
        return  # Its subscriptions are stubs, which deliver no messages.
    wait_for_messages(cluster)
    if cluster.is_real_dapr:
        # The streams end, but the actors stay in the app's memory, so only Touch can reopen the streams.
        host.sidecar.process.restart()
        host.wait_until_ready()
        wait_until(lambda: service.send_poke()["touched"] == len(RUNNING_IDS), "a sweep to reach every worker")
        wait_for_messages(cluster)


@pytest.mark.parametrize("language", TOOLS)
def test_the_manual_shows_the_hosts_own_code(language):
    page = (ROOT / "docs/how-to/subscribe-from-any-language.md").read_text()
    (snippet,) = re.findall(rf"```{language.replace('dotnet', 'csharp')}\n(.*?)```", page, re.DOTALL)
    source = " ".join(path.read_text() for path in (HOSTS / language).iterdir() if path.is_file())
    assert "".join(snippet.split()) in "".join(source.split())


def publish_command(cluster, device_id, command):
    event = json.dumps({"specversion": "1.0", "subject": device_id, "data": command}).encode()
    path, content_type = "/v1.0/publish/pubsub/commands", "application/cloudevents+json"
    assert send_http_request(cluster.client.http_port, "POST", path, event, content_type=content_type)[0] == 204


def wait_for_commands(cluster, device_id, expected):
    wait_until(lambda: len(cluster.handled_log.list_values(device_id)) >= len(expected), f"{expected} at {device_id}")
    assert cluster.handled_log.list_values(device_id) == expected


@pytest.mark.parametrize("language", TOOLS)
def test_actors_receive_messages_through_the_router_before_and_after_a_kill(cluster_on_redis, language):
    cluster = cluster_on_redis.start(command=build_host(language))
    router, host = RouterApp(cluster, "Device"), cluster.hosts[0]
    for device_id in DEVICE_IDS:
        status, body = cluster.call_actor(device_id, "Subscribe", actor_type="Device")
        assert status == 200, body
        publish_command(cluster, device_id, f"before, for {device_id}")
        wait_for_commands(cluster, device_id, [f"before, for {device_id}"])
        wait_until(lambda each=device_id: not router.get_subscription(each)["waiting"], "the call to return")

    cluster.kill_host(host)
    for device_id in DEVICE_IDS:
        publish_command(cluster, device_id, "while down")
    cluster.restart_host(host)
    for device_id in DEVICE_IDS:
        wait_for_commands(cluster, device_id, [f"before, for {device_id}", "while down"])

    publish_command(cluster, "d7", "poison")
    wait_until(lambda: router.get_subscription("d7")["failed"] == 1, "the command to fail")
    publish_command(cluster, "d7", "after")
    wait_for_commands(cluster, "d7", ["before, for d7", "while down", *["poison"] * 4, "after"])
    [failed] = json.loads(cluster.run_command("failed", "KeepaliveRouter", "Device:d7", "--json").stdout)["messages"]
    assert failed["preview"] == '"poison"' and "error from actor service" in failed["error"]


def test_an_actor_can_subscribe_in_the_activation_that_a_delivery_causes(cluster_on_redis):
    cluster = cluster_on_redis.start(command=build_host("python"), SUBSCRIBE_ON_ACTIVATION=1)
    router = RouterApp(cluster, "Device")
    subscription = {"method": "OnCommand", "topics": [{"pubsub": "pubsub", "name": "commands"}]}
    assert router.send_request("PUT", "d7", subscription)[0] == 200
    publish_command(cluster, "any", "first")
    wait_for_commands(cluster, "d7", ["first"])
    assert router.get_subscription("d7")["topics"][0]["match"] == {"subject": "d7"}
    publish_command(cluster, "d7", "second")
    wait_for_commands(cluster, "d7", ["first", "second"])


def test_records_of_another_app_with_pascal_case_and_numeric_enums_are_read(create_cluster):
    """This test runs the example in docs/adopting.md."""
    cluster = create_cluster().start(command=build_host("python"))
    records = {
        "a": {"WorkerId": "a", "State": 1},
        "b": {"WorkerId": "b", "State": 1, "RoutingMode": 1},
        "c": {"WorkerId": "c"},
        "d": {"WorkerId": "d", "State": 2},
    }
    cluster.save_state({"worker-index": list(records)} | {f"worker:{name}": record for name, record in records.items()})
    result = cluster.run_command(
        "workers",
        "--json",
        KEEPALIVE_ROSTER="dapr://app-records/worker-index",
        KEEPALIVE_RECORD_KEY="worker:{id}",
        KEEPALIVE_ID_FIELD="WorkerId",
        KEEPALIVE_STATUS_FIELD="State",
        KEEPALIVE_RUNNING_VALUES="1",
        KEEPALIVE_ROUTING_FIELD="RoutingMode",
        KEEPALIVE_ROUTED_VALUES="0,missing",
    )
    assert result.returncode == 0, result.stderr
    listing = json.loads(result.stdout)
    assert listing["workers"] == [{"actor_type": "WorkerActor", "id": "a"}]
    assert listing["skipped"] == {"not_running": 2, "not_routed": 1}


def test_the_run_file_configures_the_service_for_the_sample_hosts_workers(create_cluster):
    """Start the apps as the Dapr CLI would: apps and sidecars in one directory, with the file's variables."""
    run_file = ROOT / "deploy" / "dapr.yaml"
    run_config = yaml.safe_load(run_file.read_text())
    host_app, service_app = run_config["apps"]
    assert [(run_file.parent / path).resolve() for path in run_config["common"]["resourcesPaths"]] == [
        ROOT / "components" / "local"
    ]
    assert host_app["appDirPath"] == service_app["appDirPath"]
    assert (host_app["appID"], service_app["appID"]) == (HOST_APP_ID, SERVICE_APP_ID)

    cluster = create_cluster().start(command=[sys.executable, *host_app["command"][1:]])
    cluster.start_workers(RUNNING_IDS)
    service = cluster.start_service(**service_app["env"]).wait_for_sweep()
    assert service.send_poke()["touched"] == service.count_workers("listening") == len(RUNNING_IDS)
