"""Tests how real Dapr treats the Resiliency and Component files that `doctor` reports."""

import json
import re

import pytest
import yaml

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import generate_ids


def run_sweep(cluster, worker_count):
    return json.loads(
        cluster.run_command(
            "sweep", "--json", **cluster.write_file_roster(generate_ids(worker_count), "PlainActor")
        ).stdout
    )


@pytest.mark.parametrize(
    "spec",
    [
        {"policies": {"timeouts": {"general": "30s"}}, "targets": {"actors": {"PlainActor": {"timeout": "general"}}}},
        {"policies": {"timeouts": {"DefaultTimeoutPolicy": "30s"}}},
    ],
    ids=["target", "default"],
)
def test_a_timeout_on_actors_fails_healthy_calls_and_doctor_names_the_policy(create_cluster, spec):
    cluster = create_cluster(real=True)
    cluster.add_resiliency(spec)
    report = run_sweep(cluster.start(), 500)
    assert {failure["reason"] for failure in report["failures"]} == {"resiliency"}
    assert len(cluster.get_activity()["touches"]) == 500
    result = cluster.run_command(
        "doctor", f"--resources-path={cluster.components_directory}", **cluster.write_file_roster(["a"], "PlainActor")
    )
    [name] = spec["policies"]["timeouts"]
    assert re.search(f"BROKEN +resiliency +the timeout '{name}' in policy.yaml", result.stdout), result.stdout


def test_a_default_actor_timeout_of_zero_overrides_the_general_default(create_cluster):
    cluster = create_cluster(real=True)
    cluster.add_resiliency(
        {"policies": {"timeouts": {"DefaultTimeoutPolicy": "30s", "DefaultActorTimeoutPolicy": "0s"}}}
    )
    assert run_sweep(cluster.start(), 500)["touched"] == 500


def test_a_resiliency_resource_that_is_not_first_in_its_file_is_ignored(create_cluster):
    cluster = create_cluster(real=True)
    cluster.add_resiliency({"policies": {"timeouts": {"DefaultTimeoutPolicy": "30s"}}})
    policy_path, store_path = (
        cluster.components_directory / "policy.yaml",
        cluster.components_directory / "statestore.yaml",
    )
    store_path.write_text(f"{store_path.read_text()}---\n{policy_path.read_text()}")
    policy_path.unlink()
    assert run_sweep(cluster.start(), 500)["touched"] == 500


def test_a_sidecar_with_two_actor_stores_exits(create_cluster):
    cluster = create_cluster(real=True)
    store = yaml.safe_load((cluster.components_directory / "statestore.yaml").read_text())
    (cluster.components_directory / "second.yaml").write_text(yaml.safe_dump(store | {"metadata": {"name": "second"}}))
    process = cluster.local_cluster.add_client().process
    wait_until(process.child.poll, "the sidecar to exit")
    assert "duplicate actor state store" in process.log_path.read_text()


def test_doctor_checks_components_for_the_version_of_its_sidecar(cluster_on_redis):
    cluster = cluster_on_redis.start()
    version = json.loads(cluster.client.send_request("GET", "metadata")[1])["runtimeVersion"]
    cluster.edit_component(redeliverInterval="0s")
    result = cluster.run_command(
        "doctor", f"--resources-path={cluster.components_directory}", **cluster.write_file_roster(["a"], "PlainActor")
    )
    is_unit_ignored = version.startswith(("1.17.", "1.18."))
    assert ("ignores a value with a unit" if is_unit_ignored else "never offered again") in result.stdout
