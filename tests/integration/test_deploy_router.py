"""Tests the router's part of the Helm chart and of Compose, and runs their settings on real Dapr with no container."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from dapr_keepalive.demo.processes import wait_until
from tests.integration.test_deploy import (
    ADMIN_TOKEN,
    DAPR_TOKEN,
    DEPLOY,
    SECRETS,
    get_single_resource,
    read_compose_services,
    read_image_instructions,
    require_program,
    run_and_get_stdout,
)
from tests.integration.test_helm import ALL_FEATURES_FLAG, ROUTER_FLAG, render_chart
from tests.rig.cluster import ROOT
from tests.rig.router_app import ROUTER_APP_ID, RouterApp

IMAGE_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def render_router(*flags):
    return [each for each in render_chart(*flags) if each["metadata"]["name"] == ROUTER_APP_ID]


def resolve_container_env(container):
    def resolve_value(entry):
        match entry:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return SECRETS[name, key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}:
                return "default"
        return entry["value"]

    return {entry["name"]: resolve_value(entry) for entry in container["env"]}


def write_resources(cluster, resources):
    """Replace the cluster's resources of the same kind and name, for the sidecars that start from now on."""
    for resource in resources:
        name = "resiliency" if resource["kind"] == "Resiliency" else resource["metadata"]["name"]
        text = yaml.safe_dump(resource).replace("redis:6379", f"127.0.0.1:{cluster.redis.port}")
        (cluster.components_directory / f"{name}.yaml").write_text(text)


def run_router_and_heal_it(cluster, arguments, router_env, service_env, sidecar_flags=()):
    """Run the three processes with these settings. Only addresses change. Return the router."""
    cluster.start(command=[sys.executable, "-m", "tests.rig.subscriber_host"])
    assert router_env["DAPR_API_TOKEN"] == service_env["DAPR_API_TOKEN"] == cluster.client.token
    command = json.loads(read_image_instructions()["ENTRYPOINT"]) + arguments
    env = {name: value for name, value in router_env.items() if name != "APP_PORT"}
    router = RouterApp(cluster, "Subscriber", command, sidecar_flags, PATH=IMAGE_PATH, **env)
    addresses = router.host.sidecar.env | {"KEEPALIVE_PLACEMENT_URL": cluster.metrics_url}
    service = cluster.start_service(**service_env | addresses)
    router.subscribe_actor("a", "all")
    wait_until(lambda: "Subscriber:a" in service.list_workers(), "the service to find the subscription")

    router.host.app.restart()
    assert cluster.client.send_request("POST", "publish/pubsub/to-all", "hello")[0] == 204
    assert wait_until(lambda: cluster.handled_log.list_values("a"), "a message")[0]["data"] == "hello"
    return router


def test_the_chart_has_no_router_by_default():
    assert render_router(ALL_FEATURES_FLAG) == []
    assert [each["kind"] for each in render_router("--set=router.enabled=true")] == [
        "PodDisruptionBudget",
        "Deployment",
    ]


def test_the_routers_pod_is_valid_and_restricted_and_its_references_are_consistent():
    resources = render_router(ALL_FEATURES_FLAG, ROUTER_FLAG)
    for kind in ("Deployment", "PodDisruptionBudget"):
        assert kubernetes_validate.validate(get_single_resource(resources, kind), "1.28", strict=True) == "1.28"
    pod = get_single_resource(resources, "Deployment")["spec"]["template"]
    for kind in ("Deployment", "PodDisruptionBudget", "PodMonitor"):
        assert get_single_resource(resources, kind)["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert pod["metadata"]["labels"] == {"app.kubernetes.io/name": ROUTER_APP_ID}
    assert pod["spec"]["securityContext"]["runAsNonRoot"]
    assert all(each["securityContext"]["readOnlyRootFilesystem"] for each in pod["spec"]["containers"])

    annotations, env = pod["metadata"]["annotations"], resolve_container_env(pod["spec"]["containers"][0])
    assert (annotations["dapr.io/app-id"], annotations["dapr.io/app-port"]) == (ROUTER_APP_ID, env["APP_PORT"])
    assert SECRETS[annotations["dapr.io/app-token-secret"], "token"] == env["APP_API_TOKEN"]
    assert SECRETS[annotations["dapr.io/api-token-secret"], "token"] == env["DAPR_API_TOKEN"]
    shipped_policy = yaml.safe_load((ROOT / "components/redis/resiliency.yaml").read_text())
    assert get_single_resource(resources, "Resiliency")["spec"] == shipped_policy["spec"]


def test_the_charts_router_runs_on_real_dapr_and_its_probes_tell_whether_it_is_up(create_cluster):
    resources = render_router(ROUTER_FLAG)
    pod = get_single_resource(resources, "Deployment")["spec"]["template"]
    app, service = pod["spec"]["containers"]
    cluster = create_cluster(real=True, store="redis", token=DAPR_TOKEN)
    write_resources(cluster, [get_single_resource(resources, "Resiliency")])
    router = run_router_and_heal_it(cluster, app["args"], *map(resolve_container_env, (app, service)))

    def run_probes():
        commands = (app[probe]["exec"]["command"] for probe in ("startupProbe", "livenessProbe"))
        return [subprocess.run(each, env=router.host.app.env, capture_output=True).returncode for each in commands]

    assert run_probes() == [0, 0]
    router.host.app.kill()
    assert run_probes() == [1, 1]


@pytest.mark.parametrize("flags", [[], ["--profile=router"]])
def test_compose_has_the_router_only_with_its_profile(flags):
    command = require_program("docker-compose"), "-f", DEPLOY / "compose.yaml", *flags, "config", "--services"
    names = run_and_get_stdout(*command, KEEPALIVE_ADMIN_TOKEN=ADMIN_TOKEN, DAPR_API_TOKEN=DAPR_TOKEN).split()
    router_names = {"router", "router-keepalive", "router-network", "router-sidecar"}
    assert set(names) == {"keepalive", "sidecar", "placement", "redis"} | (router_names if flags else set())


def test_the_routers_components_for_compose_are_current():
    files = runpy.run_path(str(DEPLOY / "generate.py"))["generate_router_components"]()
    assert {path: path.read_text() for path in (DEPLOY / "router-components").iterdir()} == files


def test_composes_router_runs_on_real_dapr(create_cluster):
    app, sidecar, service = map(read_compose_services().get, ("router", "router-sidecar", "router-keepalive"))
    assert {each["network_mode"] for each in (app, sidecar, service)} == {"service:router-network"}
    assert {f"--app-id={ROUTER_APP_ID}", f"--app-port={app['environment']['APP_PORT']}"} < set(sidecar["command"])
    assert sidecar["environment"].items() < app["environment"].items()
    cluster = create_cluster(real=True, store="redis", token=DAPR_TOKEN)
    (volume,) = sidecar["volumes"]
    write_resources(cluster, [yaml.safe_load(path.read_text()) for path in (DEPLOY / volume.split(":")[0]).iterdir()])
    flags = [flag for flag in sidecar["command"] if flag.startswith("--dapr-")]
    run_router_and_heal_it(cluster, app["command"], app["environment"], service["environment"], flags)
