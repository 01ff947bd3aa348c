"""Tests the findings of `doctor --resources-path` for component files."""

import json
import shutil

import pytest

from dapr_keepalive.doctor.components import check_resources
from dapr_keepalive.sidecar.versions import DEFAULT_VERSION, parse_version
from tests.rig.cluster import ROOT, read_shipped_settings


def check_pubsub_component(resources_directory, broker, version="1.19.3", **overrides):
    shutil.copytree(ROOT / "components" / "redis", resources_directory, dirs_exist_ok=True)
    values = (read_shipped_settings(broker) if (ROOT / "components" / broker).exists() else {}) | overrides
    entries = [{"name": name, "value": value} for name, value in values.items() if value is not None]
    spec = {"type": f"pubsub.{broker}", "metadata": entries}
    (resources_directory / "pubsub.yaml").write_text(
        json.dumps({"kind": "Component", "metadata": {"name": "pubsub"}, "spec": spec})
    )
    if broker != "redis" or (resources_directory / "policy.yaml").exists():
        (resources_directory / "resiliency.yaml").unlink()
    findings = [(each.level, each.text) for each in check_resources(resources_directory, parse_version(version))]
    return [finding for finding in findings if "resiliency.yaml" not in finding[1]]


def test_the_shipped_retry_policy_passes():
    findings = check_resources(ROOT / "components" / "redis", DEFAULT_VERSION)
    assert [(each.level, each.category) for each in findings] == [("ok", "components"), ("ok", "resiliency")]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "kafka"])
def test_the_shipped_components_pass(tmp_path, broker):
    assert [level for level, _ in check_pubsub_component(tmp_path, broker)] == ["ok"]


@pytest.mark.parametrize(
    ("broker", "overrides", "level", "expected_text"),
    [
        ("redis", {"redeliverInterval": "0s"}, "BROKEN", "never offered again"),
        ("redis", {"redeliverInterval": "0"}, "BROKEN", "never offered again"),
        ("redis", {"redeliverInterval": "1m30s"}, "note", "only after that long"),
        ("redis", {"redeliverInterval": "soon"}, "BROKEN", "not a valid duration"),
        ("redis", {"redeliverInterval": "0s", "version": "1.18.12"}, "note", "1.18.12 ignores a value with a unit"),
        ("redis", {"redeliverInterval": "0", "version": "1.17.21"}, "BROKEN", "never offered again"),
        ("redis", {"readTimeout": None, "version": "1.18.3"}, "note", "keep their connections"),
        ("redis", {"processingTimeout": "-2s"}, "BROKEN", "not a valid duration"),
        ("redis", {"processingTimeout": 0}, "BROKEN", "never offered again"),
        ("redis", {"processingTimeout": None}, "note", "not set, which means 60s"),
        ("redis", {"poolSize": 20}, "note", "poolSize is '20'"),
        ("redis", {"consumerID": "{uuid}"}, "BROKEN", "consumerID"),
        ("redis", {"maxLenAprox": 5}, "note", "ignores the setting 'maxlenaprox'"),
        ("rabbitmq", {"deletedWhenUnused": None}, "BROKEN", "deletedWhenUnused"),
        ("rabbitmq", {"requeueInFailure": False}, "BROKEN", "requeueInFailure"),
        ("kafka", {"initialOffset": None}, "BROKEN", "initialOffset"),
        ("aws.snssqs", {}, "BROKEN", "SNS/SQS"),
    ],
)
def test_each_harmful_setting_is_reported(tmp_path, broker, overrides, level, expected_text):
    [(actual_level, text)] = check_pubsub_component(tmp_path, broker, **overrides)
    assert actual_level == level and expected_text in text


def test_a_multi_document_file_with_a_bom_and_crlf_is_parsed_and_invalid_yaml_is_reported(tmp_path):
    store = (ROOT / "components" / "redis" / "statestore.yaml").read_text().replace('"true"', "true")
    secret = "    - name: keyPrefix\n      secretKeyRef: {name: a, key: B}\n"
    text = f"\ufeff---\nkind: Subscription\n---\n{store}{secret}---\n".replace("\n", "\r\n")
    (tmp_path / "all.yml").write_text(text)
    assert [each.level for each in check_resources(tmp_path, DEFAULT_VERSION)] == ["ok"]
    (tmp_path / "bad.yaml").write_text("kind: [")
    first_finding = next(check_resources(tmp_path, DEFAULT_VERSION))
    assert first_finding.level == "BROKEN" and "bad.yaml" in first_finding.text


@pytest.mark.parametrize(
    "overrides",
    [{"redeliverInterval": "1.5s"}, {"processingTimeout": "1.5s"}, {"readTimeout": None}, {"processingTimeout": 2000}],
)
def test_a_harmless_setting_passes(tmp_path, overrides):
    assert [level for level, _ in check_pubsub_component(tmp_path, "redis", **overrides)] == ["ok"]


def write_store(directory, name, entry, scopes=()):
    spec = {"type": "state.redis", "metadata": [{"name": "actorStateStore", **entry}]}
    component = {"kind": "Component", "metadata": {"name": name}, "spec": spec, "scopes": list(scopes)}
    (directory / f"{name}.yaml").write_text(json.dumps(component))


@pytest.mark.parametrize(
    ("scopes", "app_id", "level"),
    [
        (([], []), None, "BROKEN"),
        ((["a"], []), None, "BROKEN"),
        ((["a"], []), "b", "ok"),
        ((["a"], ["b"]), None, "ok"),
    ],
)
def test_two_actor_stores_conflict_only_if_one_app_loads_both(tmp_path, scopes, app_id, level):
    for name, store_scopes in zip(("first", "second"), scopes, strict=True):
        write_store(tmp_path, name, {"value": "true"}, store_scopes)
    [finding] = check_resources(tmp_path, DEFAULT_VERSION, app_id=app_id)
    assert finding.level == level and "second" in finding.text


@pytest.mark.parametrize("entry", [{"envRef": "IS_ACTOR_STORE"}, {"secretKeyRef": {"name": "a", "key": "b"}}])
def test_an_actor_store_flag_that_is_not_in_the_file_is_reported_as_unchecked(tmp_path, entry):
    write_store(tmp_path, "statestore", entry)
    [finding] = check_resources(tmp_path, DEFAULT_VERSION)
    assert finding.level == "note" and "not checked" in finding.text


POLICIES = {
    "timeouts": {"short": "30s"},
    "retries": {
        "thrice": {"policy": "constant", "maxRetries": 3},
        "forever": {"maxRetries": -1},
        "selective": {"matching": {"gRPCStatusCodes": "14"}},
    },
    "circuitBreakers": {"breaker": {"trip": "consecutiveFailures > 1"}},
}


def make_inbound_spec(**names):
    return {"policies": POLICIES, "targets": {"components": {"pubsub": {"inbound": names}}}}


@pytest.mark.parametrize(
    ("broker", "version", "spec", "level", "expected_text"),
    [
        (
            "redis",
            "1.19.3",
            {"policies": POLICIES, "targets": {"actors": {"A": {"timeout": "short"}}}},
            "BROKEN",
            "'short' in policy.yaml applies to the actor type A",
        ),
        (
            "redis",
            "1.19.3",
            {"policies": {"timeouts": {"DefaultActorTimeoutPolicy": "1m"}}},
            "BROKEN",
            "every actor type",
        ),
        (
            "kafka",
            "1.19.3",
            {"policies": {"timeouts": {"DefaultTimeoutPolicy": "1m", "DefaultActorTimeoutPolicy": "0s"}}},
            "ok",
            "policy.yaml",
        ),
        (
            "redis",
            "1.19.3",
            make_inbound_spec(circuitBreaker="breaker", retry="forever"),
            "BROKEN",
            "rejects deliveries",
        ),
        (
            "redis",
            "1.19.3",
            {"policies": {"circuitBreakers": {"DefaultComponentCircuitBreakerPolicy": {}}}},
            "BROKEN",
            "rejects deliveries",
        ),
        ("redis", "1.19.3", make_inbound_spec(timeout="short"), "BROKEN", "fails slow deliveries"),
        ("redis", "1.19.3", make_inbound_spec(retry="thrice"), "BROKEN", "can end before a delivery succeeds"),
        ("redis", "1.19.3", make_inbound_spec(retry="selective"), "BROKEN", "can end before a delivery succeeds"),
        ("redis", "1.19.3", make_inbound_spec(timeout="short", retry="forever"), "ok", "policy.yaml"),
        ("redis", "1.19.3", {"policies": {"retries": {"DefaultRetryPolicy": {}}}}, "ok", "policy.yaml"),
        ("rabbitmq", "1.19.3", make_inbound_spec(retry="forever"), "BROKEN", "no subscription can open"),
        ("rabbitmq", "1.19.3", make_inbound_spec(retry="thrice"), "note", "no subscription can open"),
        (
            "redis",
            "1.19.3",
            {"policies": {"retries": {"DefaultRetryPolicy": {}}}, "targets": {"components": {"pubsub": {}}}},
            "note",
            "kit workers refuse to subscribe",
        ),
        ("redis", "1.19.3", make_inbound_spec(retry="forevr"), "note", "no file defines"),
        ("redis", "1.19.3", {"policies": {"timeouts": {"short": "half a minute"}}}, "BROKEN", "'half a minute'"),
        ("kafka", "1.19.3", make_inbound_spec(retry="thrice"), "BROKEN", "commits a message"),
        (
            "kafka",
            "1.19.3",
            {"policies": {"retries": {"DefaultRetryPolicy": {"maxRetries": 0}}}},
            "BROKEN",
            "commits a message",
        ),
        ("redis", "1.18.3", make_inbound_spec(retry="forever"), "BROKEN", "never ends the retry"),
        ("kafka", "1.17.21", make_inbound_spec(), "ok", "policy.yaml"),
    ],
)
def test_each_harmful_resiliency_policy_is_reported(tmp_path, broker, version, spec, level, expected_text):
    (tmp_path / "policy.yaml").write_text(json.dumps({"kind": "Resiliency", "spec": spec}))
    _, (actual_level, text), *_ = check_pubsub_component(tmp_path, broker, version)
    assert actual_level == level and expected_text in text


@pytest.mark.parametrize(
    "content",
    [
        b"kind: Component\nspec: 7\n",
        b"kind: Component\nmetadata: {name: a}\nspec: {type: [], metadata: 1}\n",
        b"kind: Resiliency\nspec: {policies: {retries: {a: {maxRetries: many}}}}\n",
        b"kind: Component\n\tmetadata: x\n",
        b"? [a]\n: b\n",
        "kind: Component".encode("utf-16"),
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b"#" * 2_000_000, id="large"),
    ],
)
def test_an_unparsable_file_gets_a_one_line_finding_with_its_name(tmp_path, content):
    (tmp_path / "bad.yaml").write_bytes(content)
    (level, text), _ = check_pubsub_component(tmp_path, "redis")
    assert level == "BROKEN" and "bad.yaml" in text and "\n" not in text


def test_a_misspelled_resource_kind_is_reported(tmp_path):
    (tmp_path / "typo.yaml").write_text("kind: resiliency")
    (level, text), _ = check_pubsub_component(tmp_path, "redis")
    assert level == "note" and "typo.yaml" in text and "'resiliency'" in text
