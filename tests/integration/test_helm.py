"""Tests the Helm chart: linting, rendering, value validation, and installation into an API server on loopback."""

import json
import runpy
import subprocess

import pytest
import yaml

from dapr_keepalive import __version__
from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.integration.test_deploy import DEPLOY, get_single_resource, require_program, run_and_get_stdout
from tests.rig.cluster import build_clean_env

CHART = DEPLOY / "helm"
ALL_FEATURES_FLAG = (
    "--set=monitoring.podMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true,"
    "monitoring.labels.release=watch,roster.urlSecret=roster,roster.tokenSecret=roster,intervalSeconds=1200000,"
    "redisComponents.host=redis:6379,redisComponents.appId=shop,redisComponents.notices=true,notices=notices/n"
)
ROUTER_FLAG = "--set=router.enabled=true,router.redisPubsubs={pubsub}"


def render_chart(*flags):
    return list(yaml.safe_load_all(run_and_get_stdout(require_program("helm"), "template", "keepalive", CHART, *flags)))


@pytest.mark.parametrize("flags", [[], [ALL_FEATURES_FLAG, ROUTER_FLAG, "--set=shards=2"]])
def test_the_chart_passes_helm_lint(flags):
    assert "0 chart(s) failed" in run_and_get_stdout(require_program("helm"), "lint", "--strict", CHART, *flags)


def test_the_kustomize_files_are_current_and_the_versions_agree():
    require_program("helm")
    files = runpy.run_path(str(DEPLOY / "generate.py"))["generate_files"]()
    assert {path: path.read_text() for path in (DEPLOY / "kubernetes").rglob("*.yaml")} == files
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    assert f"dapr-keepalive:{__version__}" in (DEPLOY / "compose.yaml").read_text()


def test_the_placement_watch_is_on_by_default_and_settings_render_verbatim(tmp_path):
    assert get_single_resource(render_chart(), "ConfigMap")["data"]["KEEPALIVE_PLACEMENT_URL"].endswith(":9090")
    special_text = "SELECT \"id\": {{ x }} # 'é'\nFROM t"
    values = {
        "placement": {"enabled": False},
        "settings": {"KEEPALIVE_ROSTER_QUERY": special_text, "KEEPALIVE_X": 1_000_000},
    }
    (path := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    settings = get_single_resource(render_chart(f"--values={path}"), "ConfigMap")["data"]
    assert settings.keys().isdisjoint({"KEEPALIVE_PLACEMENT_URL"})
    assert (settings["KEEPALIVE_ROSTER_QUERY"], settings["KEEPALIVE_X"]) == (special_text, "1000000")


def test_the_monitoring_objects_contain_the_tested_alerts_and_dashboard():
    resources = render_chart(ALL_FEATURES_FLAG)
    assert get_single_resource(resources, "PrometheusRule")["spec"] == yaml.safe_load(
        (DEPLOY / "monitoring/alerts.yaml").read_text()
    )
    [dashboard] = (each for each in resources if each["metadata"]["name"] == "keepalive-dashboard")
    assert dashboard["data"] == {"dapr-keepalive.json": (DEPLOY / "monitoring/dashboard.json").read_text()}


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("replicas=two", "replicas"),
        ("shards=-1", "shards"),
        ("intervalSeconds=5", "intervalSeconds"),
        ("roster.ulr=x", "ulr"),
        ("roster.url=postgresql://me:s3cret@db/app", "roster.urlSecret"),
        ("notices=topic", "notices"),
        ("tokens.adminSecret=", "adminSecret"),
        ("settings.KEEPALIVE_ADMIN_TOKEN=s3cret", "settings.KEEPALIVE_ADMIN_TOKEN"),
        ("router.enabled=yes", "enabled"),
        ("router.redisPubsubs=pubsub", "redisPubsubs"),
        ("redisComponents.notices=true", "redisComponents.host"),
    ],
)
def test_an_invalid_value_fails_with_its_name(setting, name):
    result = subprocess.run(
        [require_program("helm"), "template", "k", CHART, "--set", setting], capture_output=True, text=True
    )
    assert result.returncode and name in result.stderr and "s3cret" not in result.stderr


@pytest.fixture
def kubeconfig(create_cluster):
    """Return the kubeconfig path of an API server with no nodes, which validates and stores objects but runs none."""
    etcd, server = require_program("etcd"), require_program("kube-apiserver")
    cluster, (client, peer), port = (
        create_cluster(real=False),
        (f"http://127.0.0.1:{allocate_port()}" for _ in "ab"),
        allocate_port(),
    )
    urls = [f"--listen-client-urls={client}", f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}"]
    cluster.local_cluster.start_process(
        "etcd", [etcd, *urls, f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    )
    run_and_get_stdout(require_program("openssl"), "genrsa", "-out", cluster.work_directory / "key", "2048")
    (cluster.work_directory / "tokens").write_text("test-token,admin,1,system:masters\n")
    flags = [f"--etcd-servers={client}", "--bind-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=certs"]
    flags += ["--service-account-key-file=key", "--service-account-signing-key-file=key", "--token-auth-file=tokens"]
    flags += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"]
    cluster.local_cluster.start_process(
        "api", [server, *flags, "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    )
    api_server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "c", "cluster": api_server}],
        "users": [{"name": "u", "user": {"token": "test-token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (path := cluster.work_directory / "kubeconfig").write_text(json.dumps(config))
    readiness_command = [require_program("kubectl"), "get", "namespace", "default"]
    wait_until(
        lambda: (
            not subprocess.run(readiness_command, env=build_clean_env(KUBECONFIG=path), capture_output=True).returncode
        ),
        "the API server to be ready",
        90,
    )
    return path


@pytest.mark.wide
def test_the_chart_installs_and_upgrades_to_shards_on_a_real_api_server(kubeconfig):
    def run_with_kubeconfig(*command):
        return run_and_get_stdout(require_program(command[0]), *command[1:], KUBECONFIG=kubeconfig)

    # These custom resource definitions accept any fields, so only built-in resources are validated.
    prometheus = "monitoring.coreos.com", "v1"
    for kind, (group, version) in {
        "Component": ("dapr.io", "v1alpha1"),
        "Resiliency": ("dapr.io", "v1alpha1"),
        "PodMonitor": prometheus,
        "PrometheusRule": prometheus,
    }.items():
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        plural = f"{kind.lower()}s"
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
        crd_header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        (path := kubeconfig.with_name("kind.json")).write_text(
            json.dumps(crd_header | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
        )
        run_with_kubeconfig("kubectl", "apply", "-f", path)
    run_with_kubeconfig("kubectl", "wait", "--for=condition=established", "crd", "--all")

    def list_installed_resources():
        return set(
            run_with_kubeconfig(
                "kubectl", "get", "deploy,sts,podmonitors,prometheusrules,components", "-o=name"
            ).split()
        )

    run_with_kubeconfig("helm", "install", "keepalive", CHART)
    assert list_installed_resources() == {"deployment.apps/keepalive"}
    run_with_kubeconfig("helm", "upgrade", "keepalive", CHART, ALL_FEATURES_FLAG, "--set=shards=3")
    assert len(list_installed_resources()) == 5 and "statefulset.apps/keepalive" in list_installed_resources()
    run_with_kubeconfig("helm", "upgrade", "keepalive", CHART, "--reset-values", ROUTER_FLAG)
    assert list_installed_resources() == {"deployment.apps/keepalive", "deployment.apps/keepalive-router"}
    run_with_kubeconfig("helm", "upgrade", "keepalive", CHART, "--reset-values")
    assert list_installed_resources() == {"deployment.apps/keepalive"}
    run_with_kubeconfig("helm", "uninstall", "keepalive")
    run_with_kubeconfig("kubectl", "apply", "-k", DEPLOY / "kubernetes" / "sharded")
    assert "statefulset.apps/keepalive" in list_installed_resources()


def test_the_workflow_passes_its_linter():
    assert run_and_get_stdout(require_program("actionlint"), DEPLOY.parent / ".github" / "workflows" / "ci.yml") == ""
