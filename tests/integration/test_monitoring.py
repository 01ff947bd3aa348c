"""Tests the metrics of a running service, and the alerts, dashboard and manual that depend on them."""

import json
import math
import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from dapr_keepalive.core.model import Reason
from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND, ROOT, ClusterFixture, generate_ids
from tests.rig.null_sidecar import start_null_sidecar

MONITORING = ROOT / "deploy" / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]
SCRAPER_LABELS = {"job", "instance", "namespace"}


def run_promtool(*arguments, stdin=""):
    """Return promtool's exit status, and its stdout followed by its stderr."""
    program = shutil.which("promtool") or pytest.skip("needs promtool on PATH")
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True, timeout=60)
    return result.returncode, result.stdout + result.stderr


class MetricsSnapshot:
    def __init__(self, service):
        self.text = send_http_request(service.port, "GET", "/metrics")[1].decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        """Return the sum of the series that match `name` and `labels`. At least one must match."""
        named_samples = (each for each in self.samples if each.name == f"keepalive_{name}")
        values = [each.value for each in named_samples if labels.items() <= each.labels.items()]
        assert values, (name, labels)
        return sum(values)


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    """Return the metrics of a service with healthy and failing workers, after its first sweep and one poke."""
    with ClusterFixture(tmp_path_factory.mktemp("metrics"), real=False) as cluster:
        start_null_sidecar(cluster)
        roster = [
            *generate_ids(5, "listen-me"),
            *generate_ids(4, "plain-me"),
            "slow-me",
            *("fail-me", "deaf-me", "hang-me", "bad/me"),
            *({"id": name, "actorType": "Unhosted"} for name in generate_ids(3, "lost-me")),
            {"id": "stopped-me", "status": "stopped"},
        ]
        service = cluster.start_service(
            **cluster.write_file_roster(roster), KEEPALIVE_TOUCH_TIMEOUT_SECONDS=2
        ).wait_for_sweep()
        service.send_poke()
        wait_until(service.is_ready, "readiness")
        return MetricsSnapshot(service)


@pytest.fixture(scope="module")
def all_samples(metrics, tmp_path_factory):
    """Return the service's samples, and those of a host with the kit."""
    with ClusterFixture(tmp_path_factory.mktemp("host"), real=False) as cluster:
        host_metrics = MetricsSnapshot(cluster.start(1, APP_COMMAND, METRICS_PATH="/metrics").hosts[0])
    return metrics.samples + [each for each in host_metrics.samples if each.name.startswith("keepalive_kit_")]


def test_workers_are_counted_by_type_and_state(metrics):
    expected = {"listening": 5, "reached": 4, "failing": 4, "behind": 1, "pending": 0, "stopped": 0}
    assert {state: metrics("workers", actor_type="WorkerActor", state=state) for state in expected} == expected
    assert metrics("workers", actor_type="Unhosted", state="failing") == metrics("workers", actor_type="Unhosted") == 3
    assert [metrics("type_parked", actor_type=name) for name in ("WorkerActor", "Unhosted")] == [0, 1]
    assert metrics("records_skipped", reason="not_running") == metrics("records_skipped") == 1


def test_touches_are_counted_by_outcome_and_sweeps_by_trigger(metrics):
    assert metrics("touches_total", outcome="success") >= 18
    assert all(metrics("touches_total", outcome=name) for name in ("actor_error", "not_listening", "no_host", "bad_id"))
    assert metrics("touches_total", outcome="timeout") == metrics("touches_overdue") == 1
    assert metrics("touches_total", outcome="sidecar") == metrics("workers_healed_total") == 0
    assert metrics("touch_duration_seconds_count") == metrics("touches_total")
    assert [metrics("sweeps_total", trigger=name) for name in ("startup", "poke", "timer")] == [1, 1, 0]
    assert (metrics("ready"), metrics("contact"), metrics("signal_up", signal="probe")) == (1, 1, 1)
    assert (metrics("shards", shard="0/1"), metrics("interval_seconds")) == (1, 600)


def test_waiting_and_failed_messages_are_counted_by_type(metrics):
    gauges = ("messages_waiting", "oldest_message_age_seconds", "messages_failed")
    assert [metrics(name, actor_type="WorkerActor") for name in gauges] == [40, 75.5, 2]


def test_no_series_names_a_worker_or_a_host(metrics):
    labels = {name for sample in metrics.samples for name in sample.labels}
    assert labels == {"actor_type", "state", "outcome", "le", "trigger", "reason", "signal", "shard", "version"}
    assert not re.search(r"[-/]me|h1", metrics.text)


def test_metrics_report_a_missing_sidecar_and_roster(create_cluster, tmp_path):
    service = create_cluster(real=False).start_service(KEEPALIVE_ROSTER=tmp_path / "missing.json")
    wait_until(lambda: MetricsSnapshot(service)("roster_errors_total"), "a failed load")
    metrics = MetricsSnapshot(service)
    assert (metrics("ready"), metrics("contact"), metrics("roster_age_seconds")) == (0, 0, math.inf)


def test_workers_that_heal_after_a_restart_are_counted(create_cluster):
    cluster = create_cluster(real=False).start()
    ids = cluster.start_workers(generate_ids(3))
    cluster.hosts[0].app.restart()
    cluster.hosts[0].wait_until_ready()
    service = cluster.start_service(**cluster.write_file_roster(ids)).wait_for_sweep()
    assert service.send_poke()["touched"] == 3
    metrics = MetricsSnapshot(service)
    assert metrics("workers_healed_total") == metrics("workers", state="listening") == 3
    [line] = wait_until(lambda: service.read_logs("incident ended"), "the incident to end")
    assert (line["workers"], line["cause"], line["bound"]) == (3, "found_deaf", "at_least")
    assert MetricsSnapshot(service)("deaf_seconds_sum") == line["deaf_seconds"]


def test_the_metrics_pass_promtool_check(metrics):
    assert run_promtool("check", "metrics", stdin=metrics.text) == (0, "")


def test_each_alert_passes_a_firing_and_a_non_firing_rule_test():
    cases = yaml.safe_load((MONITORING / "alerts.test.yaml").read_text())["tests"]
    tested = {(each["alertname"], bool(each["exp_alerts"])) for case in cases for each in case["alert_rule_test"]}
    assert tested == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}
    status, output = run_promtool("test", "rules", MONITORING / "alerts.test.yaml")
    assert status == 0, output


def test_queries_use_only_metrics_labels_and_values_that_exist(all_samples):
    queries = [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES]
    queries += [(target["expr"], target["legendFormat"]) for target in TARGETS]
    for query, caption in queries:
        known_labels = set(SCRAPER_LABELS)
        selectors = re.findall(r"(keepalive_\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        for name, matchers in selectors:
            series = [each.labels for each in all_samples if each.name == name]
            equality_matchers = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            assert any(equality_matchers.items() <= labels.items() for labels in series), (name, query)
            assert set(re.findall(r"(\w+)(?:=~|!=|!~)", matchers)) <= SCRAPER_LABELS | series[0].keys(), query
            known_labels |= series[0].keys()
        grouping_labels = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on|group_left) \((.*?)\)", query)))
        caption_labels = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", caption)
        assert {*grouping_labels, *caption_labels} <= known_labels, query


def test_every_panel_has_data_and_counts_a_replicas_workers_once(all_samples, tmp_path):
    def format_series(sample, instance):
        labels = sample.labels | {"job": "keepalive", "instance": instance}
        return sample.name + "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"

    def build_expression_test(query, value):
        query = re.sub(r"\$(job|namespace)", ".*", query).replace("$__rate_interval", "2m")
        return {"expr": query, "eval_time": "3m", "exp_samples": [{"labels": "{}", "value": value}]}

    expected_values = {"Workers": 17, "Failing workers": 7, "Parked types": 1, "Pods not ready": 0, "Broken signals": 0}
    queries_by_title = {panel["title"]: panel["targets"][0]["expr"] for panel in PANELS}
    case = {
        "interval": "1m",
        "input_series": [
            {"series": format_series(sample, instance), "values": f"{sample.value}+0x3"}
            for sample in all_samples
            for instance in ("a", "b")
        ],
        "promql_expr_test": [
            *(build_expression_test(queries_by_title[title], value) for title, value in expected_values.items()),
            *(build_expression_test(f"group({target['expr']})", 1) for target in TARGETS),
        ],
    }
    (path := tmp_path / "dashboard.test.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    status, output = run_promtool("test", "rules", path)
    assert status == 0, output


def read_first_column(page):
    return set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE))


def test_the_troubleshooting_page_has_a_line_for_each_alert_and_reason():
    assert read_first_column("troubleshooting.md") == {rule["alert"] for rule in RULES} | set(Reason)


def test_the_operating_page_lists_exactly_the_metrics_that_exist(metrics):
    documented_names = {name for name in read_first_column("operating.md") if name.startswith("keepalive_")}
    assert documented_names == set(re.findall(r"^# TYPE (\w+)", metrics.text, re.MULTILINE))
