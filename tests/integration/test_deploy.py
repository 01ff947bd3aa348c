"""Tests the files in deploy/ without a container engine or a Kubernetes cluster."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dapr_keepalive.demo.cluster import build_neutral_env, send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.rig.cluster import ROOT, RunningService, build_clean_env, generate_ids
from tests.rig.null_sidecar import start_null_sidecar

DEPLOY = ROOT / "deploy"
SECRETS = {("keepalive-admin", "token"): "admin-secret", ("keepalive-dapr", "token"): "dapr-secret"}
EXTRAS = ("redis", "sql", "mysql", "mongodb")
ADMIN_TOKEN, DAPR_TOKEN = SECRETS.values()


def require_program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def run_and_get_stdout(*command, **env):
    result = subprocess.run(command, env=build_clean_env(**env), capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    # Some builds of kubectl ask the current cluster for its version first. Its address is a closed port.
    kubeconfig = {
        "clusters": [{"name": "none", "cluster": {"server": f"http://127.0.0.1:{allocate_port()}"}}],
        "contexts": [{"name": "none", "context": {"cluster": "none"}}],
        "current-context": "none",
    }
    (config_path := tmp_path_factory.mktemp("kube") / "config").write_text(json.dumps(kubeconfig))
    command = require_program("kubectl"), "kustomize"
    return {
        name: list(
            yaml.safe_load_all(run_and_get_stdout(*command, DEPLOY / "kubernetes" / name, KUBECONFIG=config_path))
        )
        for name in ("base", "sharded")
    }


def get_single_resource(resources, *kinds):
    (resource,) = (each for each in resources if each["kind"] in kinds)
    return resource


def get_pod_template(resources):
    return get_single_resource(resources, "Deployment", "StatefulSet")["spec"]["template"]


def get_container(resources):
    (container,) = get_pod_template(resources)["spec"]["containers"]
    return container


def read_image_instructions():
    """Return the instructions of the Dockerfile's last stage."""
    stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    return dict(re.findall(r"^([A-Z]+) (.*)$", stage, re.MULTILINE))


def resolve_pod_env(resources, index=0):
    """Return the container's variables, resolved in the order in which the kubelet resolves them."""
    container, settings = get_container(resources), get_single_resource(resources, "ConfigMap")
    assert container["envFrom"] == [{"configMapRef": {"name": settings["metadata"]["name"]}}]
    fields = {"metadata.namespace": "shop", "metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
    env = dict(settings["data"])
    for entry in container["env"]:
        match entry:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                value = SECRETS[name, key]
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                value = fields[path]
            case _:
                value = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], entry["value"])
        env[entry["name"]] = value
    return env


def run_container(cluster, env):
    """Run the image's command. Only addresses change: to loopback, and to the ports of the cluster's sidecar."""
    env = dict(pair.split("=", 1) for pair in read_image_instructions()["ENV"].split()) | env
    assert env["KEEPALIVE_LISTEN"] == f"0.0.0.0:{read_image_instructions()['EXPOSE']}"
    assert env["KEEPALIVE_PLACEMENT_URL"].split(",") == [
        f"dapr-{authority}-server.dapr-system:9090" for authority in ("placement", "scheduler")
    ]
    port = allocate_port()
    env |= {
        "KEEPALIVE_PLACEMENT_URL": cluster.metrics_url,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "KEEPALIVE_LISTEN": f"127.0.0.1:{port}",
        "DAPR_RUNTIME_HOST": "127.0.0.1",
        "DAPR_HTTP_PORT": str(cluster.client.http_port),
        "DAPR_GRPC_PORT": str(cluster.client.grpc_port),
    }
    process = cluster.local_cluster.start_process(
        "container",
        json.loads(read_image_instructions()["ENTRYPOINT"]) + json.loads(read_image_instructions()["CMD"]),
        env,
    )
    return RunningService(process, port, ADMIN_TOKEN).wait_for_port()


def read_compose_services():
    tokens = {"KEEPALIVE_ADMIN_TOKEN": ADMIN_TOKEN, "DAPR_API_TOKEN": DAPR_TOKEN}
    text = re.sub(r"\$\{(\w+):\?.*\}", lambda match: tokens[match[1]], (DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


def list_required_packages():
    visited, pending = set(), [("dapr-keepalive", extra) for extra in ("", *EXTRAS)]
    while pending:
        visited.add(current := pending.pop())
        for each in map(Requirement, requires(current[0]) or ()):
            if not each.marker or each.marker.evaluate({"extra": current[1]}):
                pending += {(canonicalize_name(each.name), extra) for extra in ("", *each.extras)} - visited
    return {name for name, _ in visited} - {"dapr-keepalive"}


def read_pins():
    lines = (DEPLOY / "constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def test_the_pins_satisfy_the_project_requirements():
    for each in map(Requirement, requires("dapr-keepalive")):
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in EXTRAS):
            assert read_pins()[canonicalize_name(each.name)] in each.specifier, each


def test_the_pins_include_every_transitive_dependency():
    required, pinned = list_required_packages(), read_pins()
    if mismatched := sorted(name for name in required & pinned.keys() if version(name) != pinned[name]):
        pytest.skip(f"needs an install with --constraint deploy/constraints.txt; these differ: {mismatched}")
    assert required <= pinned.keys()


def test_the_image_is_pinned_and_not_root_and_its_sources_are_in_the_build_context():
    text = (DEPLOY / "Dockerfile").read_text()
    (base,) = set(re.findall(r"^FROM (\S+)", text, re.MULTILINE))
    assert re.fullmatch(r"python:3\.\d+\.\d+-slim-\w+", base)
    assert int(read_image_instructions()["USER"].partition(":")[0]) > 0
    copied = {path for line in re.findall(r"^COPY (?!--)(.*)", text, re.MULTILINE) for path in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in copied)


@pytest.mark.parametrize("name", ["base", "sharded"])
def test_the_manifests_match_the_kubernetes_schemas(manifests, name):
    built_in = [each for each in manifests[name] if each["kind"] != "Component"]
    assert len(built_in) == 4
    for resource in built_in:
        assert kubernetes_validate.validate(resource, "1.28", strict=True) == "1.28"


@pytest.mark.parametrize("name", ["base", "sharded"])
def test_the_pod_is_restricted_and_its_resource_references_are_consistent(manifests, name):
    resources = manifests[name]
    pod, container = get_pod_template(resources), get_container(resources)
    annotations, labels = pod["metadata"]["annotations"], pod["metadata"]["labels"]
    assert pod["spec"]["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]
    assert container["resources"]["limits"].keys() == {"cpu", "memory"}
    assert container["image"] == f"dapr-keepalive:{version('dapr-keepalive')}"
    assert not {"command", "args"} & container.keys()
    assert annotations["dapr.io/enabled"] == "true" and "dapr.io/app-port" not in annotations
    assert SECRETS[annotations["dapr.io/api-token-secret"], "token"] == resolve_pod_env(resources)["DAPR_API_TOKEN"]
    assert resolve_pod_env(resources)["NAMESPACE"] == "shop"
    assert get_single_resource(resources, "Service")["spec"]["selector"] == labels
    assert get_single_resource(resources, "PodDisruptionBudget")["spec"] == {
        "maxUnavailable": 1,
        "selector": {"matchLabels": labels},
    }
    assert container["ports"] == [{"name": "http", "containerPort": int(read_image_instructions()["EXPOSE"])}]
    assert annotations["prometheus.io/port"] == read_image_instructions()["EXPOSE"]


def test_two_replicas_are_unsharded_and_each_receives_every_notice(manifests):
    resources = manifests["base"]
    assert get_single_resource(resources, "Deployment")["spec"]["replicas"] == 2
    assert "KEEPALIVE_SHARD" not in resolve_pod_env(resources)
    (notices,) = (each for each in resources if each["metadata"]["name"] == "notices")
    assert {"name": "consumerID", "value": "{podName}"} in notices["spec"]["metadata"]


def test_the_command_runs_on_real_dapr_with_the_manifests_own_settings(manifests, create_cluster, monkeypatch):
    resources = manifests["base"]
    cluster = create_cluster(real=True, store="redis", token=DAPR_TOKEN)
    for component in (each for each in resources if each["kind"] == "Component"):
        text = yaml.safe_dump(component).replace("redis:6379", f"127.0.0.1:{cluster.redis.port}")
        (cluster.components_directory / f"{component['metadata']['name']}.yaml").write_text(text)
    monkeypatch.setenv("POD_NAME", "keepalive-7d9f")  # As the injector sets it on the sidecar.
    monkeypatch.setattr(
        "dapr_keepalive.demo.cluster.build_neutral_env", lambda: build_neutral_env() | {"NAMESPACE": "shop"}
    )
    cluster.start()
    service, container = run_container(cluster, resolve_pod_env(resources)), get_container(resources)

    def get_probe_status(probe_type):
        return send_http_request(service.port, "GET", container[f"{probe_type}Probe"]["httpGet"]["path"])[0]

    # With no roster yet, the pod is not ready, and is not restarted for that.
    wait_until(lambda: service.get_status()["roster"]["errors"], "a failed load")
    assert [get_probe_status(probe_type) for probe_type in ("startup", "liveness", "readiness")] == [200, 200, 503]
    cluster.save_state({"workers": [{"id": name, "status": "running"} for name in generate_ids(3)]})
    assert service.send_poke()["touched"] == 3
    wait_until(lambda: get_probe_status("readiness") == 200, "readiness")

    assert (
        send_http_request(
            service.port, "GET", get_pod_template(resources)["metadata"]["annotations"]["prometheus.io/path"]
        )[0]
        == 200
    )
    assert send_http_request(service.port, "POST", "/admin/poke")[0] == 401
    assert send_http_request(service.port, "GET", "/", authorization=f"Bearer {DAPR_TOKEN}")[0] == 401

    wait_until(lambda: not any(service.get_status()["signals"].values()), "the notices and the placement watch")
    assert (
        cluster.client.send_request("POST", f"publish/{resolve_pod_env(resources)['KEEPALIVE_NOTICES']}", {})[0] == 204
    )
    wait_until(lambda: service.get_status()["totals"]["sweeps"].get("notice"), "a sweep for the notice")

    service.process.child.send_signal(signal.SIGTERM)
    assert service.process.child.wait(30) == 0
    log = service.process.log_path.read_text()
    assert "is not a setting" not in log and not any(secret in log for secret in SECRETS.values())


def test_the_stateful_set_has_a_pod_for_each_shard(manifests, create_cluster):
    resources = manifests["sharded"]
    spec, service = get_single_resource(resources, "StatefulSet")["spec"], get_single_resource(resources, "Service")
    assert [resolve_pod_env(resources, index)["KEEPALIVE_SHARD"] for index in range(spec["replicas"])] == [
        "0/3",
        "1/3",
        "2/3",
    ]
    assert (service["metadata"]["name"], service["spec"]["clusterIP"]) == (spec["serviceName"], "None")
    start_null_sidecar(cluster := create_cluster(real=False))
    assert run_container(cluster, resolve_pod_env(resources, 2)).get_status()["shard"] == "2/3"


def test_compose_accepts_the_file_but_not_without_tokens():
    command = require_program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config"
    compose_config = yaml.safe_load(
        run_and_get_stdout(*command, KEEPALIVE_ADMIN_TOKEN=ADMIN_TOKEN, DAPR_API_TOKEN=DAPR_TOKEN)
    )
    assert compose_config["services"]["keepalive"]["environment"] == read_compose_services()["keepalive"]["environment"]
    tokenless_result = subprocess.run(
        command, env=build_clean_env(DAPR_API_TOKEN=DAPR_TOKEN), capture_output=True, text=True
    )
    assert tokenless_result.returncode and "KEEPALIVE_ADMIN_TOKEN" in tokenless_result.stderr


def test_compose_publishes_only_on_loopback_and_pins_its_images():
    services = read_compose_services().values()
    assert [port for each in services for port in each.get("ports", ())] == [
        "127.0.0.1:8700:8700",
        "127.0.0.1:8710:8700",
    ]
    assert all(re.search(r":\d+\.\d+\.\d+", each["image"]) for each in services)


def test_compose_has_the_settings_that_are_tested_for_kubernetes(manifests):
    services, expected = read_compose_services(), resolve_pod_env(manifests["base"])
    del expected["NAMESPACE"]
    addresses = {"DAPR_RUNTIME_HOST": "sidecar", "KEEPALIVE_PLACEMENT_URL": "placement:9090"}
    assert services["keepalive"]["environment"] == expected | addresses
    assert services["sidecar"]["environment"]["DAPR_API_TOKEN"] == DAPR_TOKEN
    (volume,) = services["sidecar"]["volumes"]
    assert (DEPLOY / volume.partition(":")[0] / "notices.yaml").exists()
