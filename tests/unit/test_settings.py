"""Tests the settings and their reference page."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from yarl import URL

from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.settings import reference
from dapr_keepalive.settings.model import Settings, load_settings
from dapr_keepalive.sidecar.addresses import Endpoint

VARIABLE_NAMES = [name.upper() for name in Settings.model_fields]
INTERVAL_VARIABLE = "RUNTIME_WORKER_POKE_INTERVAL_SECONDS"
INVALID_VALUES = {
    INTERVAL_VARIABLE: ["ten", "nan", "inf", "1e30"],
    "DAPR_HTTP_ENDPOINT": ["ftp://host", "http://", "http://a..b", "http://host:99999", "http://u:s3cret@host"],
    "DAPR_GRPC_ENDPOINT": ["ftp://host", "host:port", "host:1/path", "a b", "u:s3cret@host:1"],
    "DAPR_RUNTIME_HOST": ["http://host", "host:3500", "a b", "a..b"],
    "DAPR_HTTP_PORT": ["0", "65536"],
    "DAPR_GRPC_PORT": ["grpc"],
    "DAPR_API_TOKEN": ["s3cret\nline"],
    "APP_PORT": ["-1"],
    "NAMESPACE": [" "],
    "KEEPALIVE_ROSTER": ["redis://u:s3cret/x@host", "~no-such-user/workers.json", "\udcff"],
    "KEEPALIVE_REFRESH_SECONDS": ["-1"],
    "KEEPALIVE_RECORD_KEY": [" "],
    "KEEPALIVE_ACTOR_TYPE": ["a/b", "x" * 2000],
    "KEEPALIVE_TOUCH_METHOD": ["..", "a\x1bb", "A,B", "T=A,T=B", "T=", "=A"],
    "KEEPALIVE_STATUS_FIELD": ["spec..status"],
    "KEEPALIVE_RUNNING_VALUES": [","],
    "KEEPALIVE_MAX_IN_FLIGHT": ["0", "1.5"],
    "KEEPALIVE_MAX_TOUCHES_PER_SECOND": ["-1", "nan", "inf"],
    "KEEPALIVE_TOUCH_TIMEOUT_SECONDS": ["0"],
    "KEEPALIVE_PROBE_SECONDS": ["-1"],
    "KEEPALIVE_PLACEMENT_URL": ["http://a,ftp://b"],
    "KEEPALIVE_NOTICES": ["topic", "pubsub/"],
    "KEEPALIVE_WATCHDOG_SECONDS": ["never"],
    "KEEPALIVE_LOG_LEVEL": ["loud"],
    "KEEPALIVE_SHARD": ["1/1", "0/0", "1"],
    "KEEPALIVE_LISTEN": ["8700", "localhost:0", "::1:8700"],
    "KEEPALIVE_ADMIN_TOKEN": ["s3creté", " "],
}


def load_from_env(**env):
    with patch.dict(os.environ, env, clear=True):
        return load_settings()


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name in INVALID_VALUES for value in INVALID_VALUES[name]],
    ids=lambda value: ascii(value[:40]),
)
def test_an_invalid_setting_raises_a_one_line_error_with_its_name_and_no_secret(name, value):
    with pytest.raises(SettingError, match=f"^{name}: ") as exception_info:
        load_from_env(**{name: value})
    assert str(exception_info.value).isprintable() and "s3cret" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("connection_string", "expected_format"),
    [
        ("host=db user=app password=s3cret dbname=shop", "postgresql://USER:PASSWORD@HOST"),
        ("redis-master.default.svc:6379", "redis://"),
        ("10.0.0.1:6379,10.0.0.2:6379", "redis://"),
    ],
)
def test_the_error_for_a_components_connection_string_shows_the_expected_format(connection_string, expected_format):
    with pytest.raises(SettingError, match=f"^KEEPALIVE_ROSTER: .*{expected_format}") as exception_info:
        load_from_env(KEEPALIVE_ROSTER=connection_string)
    assert "s3cret" not in str(exception_info.value)


def test_an_empty_variable_is_unset():
    assert load_from_env(**dict.fromkeys([*VARIABLE_NAMES, "KEEPALIVE_TYPO"], "")) == load_from_env()


def test_an_unknown_variable_warns_with_the_closest_name_unless_kubernetes_injected_it():
    injected = dict.fromkeys(["KEEPALIVE_PORT", "KEEPALIVE_PORT_80_TCP", "KEEPALIVE_SERVICE_HOST"], "x")
    warnings = load_from_env(KEEPALIVE_ROSTR="x", **injected)[1]
    assert warnings == ["KEEPALIVE_ROSTR is not a setting; the nearest is KEEPALIVE_ROSTER"]


@pytest.mark.parametrize(("configured", "effective"), [(-5, 30), (0, 30), (29.9, 30), (30, 30), (45, 45)])
def test_the_interval_is_raised_to_30_s_with_a_warning(configured, effective):
    settings, warnings = load_from_env(**{INTERVAL_VARIABLE: str(configured)})
    assert settings.limits.interval == effective
    assert [INTERVAL_VARIABLE in warning for warning in warnings] == [True] * (configured != effective)


@pytest.mark.parametrize(
    ("env", "expected_values"),
    [
        ({}, {"runtime", "missing"}),
        ({"KEEPALIVE_ROUTING_FIELD": "routing"}, {"runtime"}),
        ({"KEEPALIVE_ROUTING_FIELD": "mode", "KEEPALIVE_ROUTED_VALUES": "1, Missing"}, {"1", "missing"}),
    ],
)
def test_setting_the_routing_field_stops_a_missing_value_from_counting_as_routed(env, expected_values):
    assert load_from_env(**env)[0].rules.routed_values == expected_values


@pytest.mark.parametrize(
    ("env", "http", "grpc"),
    [
        ({}, "http://127.0.0.1:3500", "127.0.0.1:50001"),
        ({"DAPR_RUNTIME_HOST": "[::1]", "DAPR_HTTP_PORT": "1"}, "http://[::1]:1", "[::1]:50001"),
        ({"DAPR_HTTP_ENDPOINT": "https://a/", "DAPR_GRPC_ENDPOINT": "https://a:2"}, "https://a", "https://a:2"),
    ],
)
def test_the_sidecar_endpoint_is_resolved_as_in_the_dapr_sdks(env, http, grpc):
    endpoint = load_from_env(**env)[0].endpoint
    assert (endpoint.http, endpoint.grpc) == (http, grpc)


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_host_gets_one_pair_of_brackets(host):
    assert Endpoint.from_parts(host, 1, 2, None) == Endpoint("http://[::1]:1", "[::1]:2")


tokens = st.sampled_from(["http://", "redis://", "dns:", "unix:", "::1", "0", "1", "off", "e9", *"[]:/?@,.=%~ a"])
values = st.lists(tokens | st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=2), max_size=6).map("".join)


@hypothesis_settings(max_examples=600)
@given(st.dictionaries(st.sampled_from(VARIABLE_NAMES), values, min_size=1, max_size=2))
def test_any_environment_gives_usable_settings_or_a_setting_error(env):
    try:
        settings, error_message = load_from_env(**env)[0], None
    except SettingError as error:
        error_message = str(error)
    if error_message:
        assert error_message.partition(":")[0] in env
    else:
        assert settings.endpoint.http_socket_path or URL(settings.endpoint.http).host
        assert settings.limits.interval >= 30
        assert settings.rules.running_values and settings.redactor.redact_text(settings.roster_name)


def test_the_manuals_table_is_current_and_gives_the_real_defaults():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert manual.endswith(reference.format_table()), (
        "update the table in docs/settings.md with the output of: python -m dapr_keepalive.settings.reference"
    )
    defaults = load_from_env()[0].model_dump()
    for name, default, description in reference.iter_entries():
        assert description and load_from_env(**{name: default})[0].model_dump() == defaults, name
