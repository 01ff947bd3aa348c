"""Reads every setting from the environment. An invalid one gives a one-line error that names it."""

import difflib
import os
import re
from typing import Annotated
from urllib.parse import unquote, unquote_plus

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.core.model import Limits
from dapr_keepalive.core.names import Shard
from dapr_keepalive.core.roster.classify import MISSING, Rules, normalize_value
from dapr_keepalive.core.text import Redactor
from dapr_keepalive.settings.parsing import (
    YEAR_SECONDS,
    AllowOff,
    FieldPath,
    HttpUrl,
    LogLevel,
    Name,
    Port,
    Seconds,
    SidecarPort,
    Text,
    Token,
    TouchMethods,
    ValueList,
    parse_address,
    parse_comma_list,
    parse_host_name,
    parse_http_endpoint,
    parse_roster,
    parse_shard,
    parse_topic,
    parse_touch_methods,
    validate_grpc_target,
)
from dapr_keepalive.sidecar.addresses import Address, Endpoint, TopicAddress

MIN_INTERVAL_SECONDS = 30.0

# Kubernetes injects these for a Service named `keepalive`.
_INJECTED_PREFIXES = ("KEEPALIVE_PORT", "KEEPALIVE_SERVICE_")
# People also write a Redis password where the user name goes.
_USERINFO = re.compile(r"\A([\w+]+://[^:@]*:|(?:rediss?|https?)://)(.*)@", re.DOTALL | re.IGNORECASE)
_PASSWORD_PARAMETER = re.compile(
    r"([?&][\w.-]*(?:password|token|secret|key|sig|signature|credential|properties|code)=)([^&]*)", re.IGNORECASE
)


class Settings(BaseSettings):
    """Each field is the variable of the same name. Its docstring is its line in the manual and in `serve --help`."""

    model_config = SettingsConfigDict(
        env_ignore_empty=True, hide_input_in_errors=True, frozen=True, use_attribute_docstrings=True
    )

    runtime_worker_poke_interval_seconds: Annotated[float, Field(le=YEAR_SECONDS, allow_inf_nan=False)] = (
        Limits.interval
    )
    """Time between sweeps. Below 30 it is raised to 30, with a warning."""
    keepalive_touch_method: Annotated[TouchMethods, NoDecode, BeforeValidator(parse_touch_methods)] = TouchMethods()
    """The actor method to call. Exceptions by type may follow, as in `Touch,Billing=TouchAsync`."""
    keepalive_max_in_flight: Annotated[int, Field(ge=1, le=10_000)] = Limits.max_in_flight
    """The most concurrent Touches, not counting those that timed out or are
    [far slower than usual](how-it-works.md#promises)."""
    keepalive_max_touches_per_second: Annotated[Annotated[float, Field(ge=0.01, le=1e9)] | None, AllowOff] = None
    """A rate cap, which includes retries and probes."""
    keepalive_touch_timeout_seconds: Annotated[Seconds, Field(gt=0)] = Limits.touch_timeout
    """When a Touch counts as failed. Keep it above the 5 s that Dapr takes to say that a type has no host."""
    keepalive_shard: Annotated[Shard, NoDecode, BeforeValidator(parse_shard)] = Shard()
    """This process keeps shard i of n, by a stable hash of type and id."""
    keepalive_roster: Annotated[SecretStr, BeforeValidator(parse_roster)] = SecretStr("dapr://statestore/workers")
    """[Where workers are persisted](rosters.md)."""
    keepalive_refresh_seconds: Seconds = Limits.refresh
    """The roster is reloaded this often, or after 100 load times if that is longer. Only new workers are Touched. 0
    leaves it to sweeps."""
    keepalive_record_key: Text = "worker:{id}"
    """A record's key. Where a store is read directly, it may hold `{type}` too."""
    keepalive_roster_query: Text | None = None
    """The `SELECT` for a roster in your own tables."""
    keepalive_roster_table: Text | None = None
    """Dapr's state table or collection, if it is not `state` in SQL or `daprCollection` in MongoDB."""
    keepalive_roster_token: Token = None
    """The bearer token for a roster from a URL or from another app."""
    keepalive_actor_types: Annotated[tuple[Name, ...] | None, NoDecode, BeforeValidator(parse_comma_list)] = None
    """A comma list. If it is set, only these types are kept."""
    keepalive_actor_type: Name = Rules.actor_type
    """The type for records that name none."""
    keepalive_id_field: FieldPath = Rules.id_field
    """The dotted path to a record's id."""
    keepalive_type_field: FieldPath = Rules.type_field
    """The dotted path to a record's actor type."""
    keepalive_status_field: FieldPath = Rules.status_field
    """The dotted path to a record's status."""
    keepalive_routing_field: FieldPath = Rules.routing_field
    """The dotted path to a record's routing."""
    keepalive_running_values: ValueList = tuple(Rules.running_values)
    """A comma list of statuses that mean running. `1` matches a numeric enum, and `missing` an absent field."""
    keepalive_routed_values: ValueList = tuple(sorted(Rules.routed_values, reverse=True))
    """The routing values that mean [runtime-routed](glossary.md). Once `KEEPALIVE_ROUTING_FIELD` is set the default
    is only `runtime`, so that a misspelled field cannot make local workers look routed."""
    keepalive_probe_seconds: Seconds = 1
    """Time between probes. 0 turns them off."""
    keepalive_placement_url: Annotated[
        tuple[HttpUrl, ...] | None, NoDecode, BeforeValidator(parse_comma_list), AllowOff
    ] = None
    """The [metrics port](how-it-works.md#the-placement-watch) of placement or of the Scheduler, such as
    `placement:9090`. A name may stand for a whole HA set. With a comma list, the one that places actors is followed."""
    namespace: Text = "default"
    """The Dapr namespace that the placement watch follows."""
    keepalive_notices: Annotated[TopicAddress | None, NoDecode, BeforeValidator(parse_topic), AllowOff] = None
    """`PUBSUB/TOPIC`. Any message on it asks for a sweep."""
    keepalive_listen: Annotated[Address, NoDecode, BeforeValidator(parse_address)] = Address("127.0.0.1", 8700)
    """The address of the HTTP port. The commands look for the service there."""
    keepalive_admin_token: Token = None
    """Guards the admin routes and the page. See [Access](http-api.md#access)."""
    keepalive_log_level: LogLevel = "info"
    """The least that is logged: `debug`, `info`, `warning` or `error`. Unless it is set, the other commands log less
    than `serve`."""
    keepalive_watchdog_seconds: Seconds = 900
    """`serve` exits when it once had contact with Dapr, and then has none for this long. 0 turns it off."""
    dapr_http_endpoint: Annotated[Text, AfterValidator(parse_http_endpoint)] | None = None
    """The sidecar's HTTP address, or its Unix socket as `unix:///PATH`. It overrides the host and the port."""
    dapr_grpc_endpoint: Annotated[Text, AfterValidator(validate_grpc_target)] | None = None
    """The sidecar's gRPC address, or its Unix socket as `unix:///PATH`. Only notices use it."""
    dapr_runtime_host: Annotated[Text, AfterValidator(parse_host_name)] = "127.0.0.1"
    """The sidecar's host."""
    dapr_http_port: SidecarPort = 3500
    """The sidecar's HTTP port. `dapr run` sets it."""
    dapr_grpc_port: SidecarPort = 50001
    """The sidecar's gRPC port. `dapr run` sets it."""
    dapr_api_token: Token = None
    """The token that the sidecar asks for."""
    app_port: Port | None = None
    """Dapr's app port, if there is one. If the service listens on it, admin routes need a token."""
    app_api_token: Token = None
    """The token that Dapr sends to its app. Only `router` uses it, and refuses every request without it."""

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint.from_parts(
            self.dapr_runtime_host,
            http=self.dapr_http_endpoint or self.dapr_http_port,
            grpc=self.dapr_grpc_endpoint or self.dapr_grpc_port,
            token=self.dapr_api_token.get_secret_value() if self.dapr_api_token else None,
        )

    @property
    def rules(self) -> Rules:
        explicit_fields, routed_values = self.model_fields_set, self.keepalive_routed_values
        if "keepalive_routing_field" in explicit_fields and "keepalive_routed_values" not in explicit_fields:
            # Otherwise a misspelled field would make local workers look routed.
            routed_values = tuple(value for value in routed_values if value != MISSING)
        return Rules(
            actor_type=self.keepalive_actor_type,
            id_field=self.keepalive_id_field,
            type_field=self.keepalive_type_field,
            status_field=self.keepalive_status_field,
            routing_field=self.keepalive_routing_field,
            running_values=frozenset(map(normalize_value, self.keepalive_running_values)),
            routed_values=frozenset(map(normalize_value, routed_values)),
            has_explicit_routed_values="keepalive_routed_values" in explicit_fields,
            only_types=frozenset(self.keepalive_actor_types) if self.keepalive_actor_types else None,
            shard=self.keepalive_shard,
        )

    @property
    def limits(self) -> Limits:
        return Limits(
            interval=self.runtime_worker_poke_interval_seconds,
            refresh=self.keepalive_refresh_seconds,
            max_in_flight=self.keepalive_max_in_flight,
            max_per_second=self.keepalive_max_touches_per_second,
            touch_timeout=self.keepalive_touch_timeout_seconds,
            shard=self.keepalive_shard,
        )

    @property
    def roster_name(self) -> str:
        """The roster's URL, with secrets redacted."""
        url = _USERINFO.sub(r"\1***@", self.keepalive_roster.get_secret_value())
        return _PASSWORD_PARAMETER.sub(r"\1***", url)

    @property
    def redactor(self) -> Redactor:
        url = self.keepalive_roster.get_secret_value()
        passwords = [groups[-1] for groups in _USERINFO.findall(url)]
        # A short value such as `key=eu` is not a secret, and redacting it would corrupt every line that contains "eu".
        passwords += (value for name, value in _PASSWORD_PARAMETER.findall(url) if len(value) >= 8 or "ssword" in name)
        configured_tokens = (
            self.dapr_api_token,
            self.app_api_token,
            self.keepalive_admin_token,
            self.keepalive_roster_token,
        )
        tokens = (token.get_secret_value() for token in configured_tokens if token)
        return Redactor([*tokens, *passwords, *map(unquote, passwords), *map(unquote_plus, passwords)])


def load_settings() -> tuple[Settings, list[str]]:
    """Return the settings and the warnings about them. Raise `SettingError` if one is invalid."""
    try:
        settings = Settings()
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        problem = first_error["msg"].removeprefix("Value error, ")
        raise SettingError(f"{str(first_error['loc'][0]).upper()}: {problem[0].lower()}{problem[1:]}") from None
    if not (settings.dapr_http_endpoint or settings.dapr_http_port):
        raise SettingError("DAPR_HTTP_PORT: it is 0; for a Unix socket, set DAPR_HTTP_ENDPOINT=unix:///PATH")
    if settings.keepalive_notices and not (settings.dapr_grpc_endpoint or settings.dapr_grpc_port):
        raise SettingError("DAPR_GRPC_PORT: it is 0; for a Unix socket, set DAPR_GRPC_ENDPOINT=unix:///PATH")
    known_names = [name.upper() for name in Settings.model_fields]
    warnings = [
        f"{name} is not a setting; the nearest is {difflib.get_close_matches(name, known_names, 1, 0)[0]}"
        for name, value in sorted(os.environ.items())
        if value
        and name.startswith("KEEPALIVE_")
        and name not in known_names
        and not name.startswith(_INJECTED_PREFIXES)
    ]
    if settings.runtime_worker_poke_interval_seconds < MIN_INTERVAL_SECONDS:
        warnings.append(f"RUNTIME_WORKER_POKE_INTERVAL_SECONDS is raised to its minimum of {MIN_INTERVAL_SECONDS:g}")
        settings = settings.model_copy(update={"runtime_worker_poke_interval_seconds": MIN_INTERVAL_SECONDS})
    return settings, warnings
