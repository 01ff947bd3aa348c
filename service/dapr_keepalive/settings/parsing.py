"""Parses the text of environment variables. Each parser raises `ValueError` with a message for an operator."""

import ipaddress
import os
import re
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit
from warnings import catch_warnings

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr
from pydantic_settings import NoDecode
lazy from dapr.conf.helpers import GrpcEndpoint  # The SDK's grammar is the contract, and only this setting needs it.

from dapr_keepalive.core.names import MAX_NAME_LENGTH, Shard, find_name_problem
from dapr_keepalive.core.text import is_utf8
from dapr_keepalive.sidecar.addresses import Address, TopicAddress, parse_socket_path

YEAR_SECONDS = 366 * 24 * 3600
_CONNECTION_STRINGS = (
    (r"(\A|[\s;])(host|user|dbname|password)\s*=", "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"),
    (r"@(tcp|unix)\(", "mysql://USER:PASSWORD@HOST:PORT/DATABASE"),
    (r"\A([\w.-]+|\[[0-9a-f:]+\]):[0-9]+(,|\Z)", "redis://:PASSWORD@HOST:PORT"),
)


def _parse_text(value: str) -> str:
    """Strip whitespace, because a value from a file often ends in a line break."""
    if not is_utf8(value):
        raise ValueError("it is not UTF-8")
    if not (value := value.strip()):
        raise ValueError("it is blank")
    return value


def _validate_name(value: str) -> str:
    if problem := find_name_problem(value):
        raise ValueError(problem)
    return value


def _validate_field_path(value: str) -> str:
    if not all(value.split(".")):
        raise ValueError("expected a field's name, or a dotted path such as spec.status")
    return value


def _parse_token(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch("[ -~]+", value := value.strip()):
        raise ValueError("a token must be one line of printable ASCII")
    return value


def parse_comma_list(value: Any) -> Any:
    if isinstance(value, str) and not (value := [part.strip() for part in value.split(",") if part.strip()]):
        raise ValueError("expected a comma list with something in it")
    return value


class TouchMethods(NamedTuple):
    default: str = "Touch"
    overrides: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return ",".join([self.default, *map("=".join, self.overrides)])


def parse_touch_methods(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    methods: dict[str, str] = {}
    for actor_type, equals, method in (part.rpartition("=") for part in parse_comma_list(_parse_text(value))):
        if actor_type.strip() in methods or (equals and not actor_type.strip()) or not method.strip():
            raise ValueError("expected a method, then at most one for each type, as in Touch,Billing=TouchAsync")
        methods[actor_type.strip()] = _validate_name(method.strip())
    return TouchMethods(methods.pop("", TouchMethods().default), tuple(methods.items()))


def _is_host(value: str) -> bool:
    if ":" not in value:
        return bool(re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", value, re.ASCII))
    try:
        return bool(ipaddress.IPv6Address(value))
    except ValueError:
        return False


def parse_host_name(value: str) -> str:
    if not _is_host(host := value.removeprefix("[").removesuffix("]")):
        raise ValueError("expected a host name or an IP address, with no scheme or port")
    return host


def validate_grpc_target(value: str) -> str:
    try:
        with catch_warnings(action="ignore"):
            is_valid = re.fullmatch("[!-?A-~]+", value) and GrpcEndpoint(value)
    except ValueError, IndexError:
        is_valid = None
    if not is_valid:
        raise ValueError("expected an address such as HOST:PORT or HOST:PORT?tls=true, with no password")
    return value


def parse_http_url(value: str) -> str:
    url = value if "://" in value else f"http://{value}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and _is_host(parts.hostname or "") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url) or re.search("[@?#]", url):
        raise ValueError("expected an address such as http://HOST:PORT, with no password or query")
    return url.rstrip("/")


def parse_http_endpoint(value: str) -> str:
    if (socket_path := parse_socket_path(value)) is None:
        return parse_http_url(value)
    if not socket_path:
        raise ValueError("expected a socket's path, as in unix:///tmp/dapr-keepalive-http.socket")
    return value


def parse_roster(value: Any) -> Any:
    if isinstance(value, str):
        value = _parse_text(value)
        scheme, separator, rest = value.partition("://")
        for pattern, advice in () if separator else _CONNECTION_STRINGS:
            if re.search(pattern, value, re.IGNORECASE):
                raise ValueError(f"it looks like a component's connection string; write it as {advice}")
        if value.startswith("~") and os.path.expanduser(value) == value:  # noqa: PTH111 - Path.expanduser raises
            raise ValueError("the path starts with '~', but names no user's home")
        # Parsers disagree on where such a password ends, and would print a part of it as the host.
        if separator and scheme.lower() not in ("dapr", "sqlite") and re.search("[/?#@].*@", rest, re.DOTALL):
            raise ValueError("percent-encode any '/', '?', '#' or '@' in the URL's user name and password")
    return value


def parse_shard(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", value)) or int(match[1]) >= int(match[2]):
        raise ValueError("expected i/n, where i counts from 0 and is less than n")
    return Shard(int(match[1]), int(match[2]))


def parse_address(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", value.strip(), re.ASCII)):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8700")
    if not 0 < int(match[3]) < 65536:
        raise ValueError("the port must be from 1 to 65535")
    return Address(match[1] or match[2], int(match[3]))


def parse_topic(value: Any) -> Any:
    return TopicAddress.parse(_parse_text(value)) if isinstance(value, str) else value


def _parse_off(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("off", "0") else value


Text = Annotated[str, AfterValidator(_parse_text)]
Name = Annotated[Text, AfterValidator(_validate_name), Field(max_length=MAX_NAME_LENGTH)]
FieldPath = Annotated[Text, AfterValidator(_validate_field_path)]
ValueList = Annotated[tuple[Text, ...], NoDecode, BeforeValidator(parse_comma_list)]
HttpUrl = Annotated[Text, AfterValidator(parse_http_url)]
Token = Annotated[SecretStr | None, BeforeValidator(_parse_token)]
Port = Annotated[int, Field(ge=1, le=65535)]
SidecarPort = Annotated[int, Field(ge=0, le=65535)]
"""A sidecar on Unix sockets has the port 0, which is valid only if an endpoint is also set."""
Seconds = Annotated[float, Field(ge=0, le=YEAR_SECONDS, allow_inf_nan=False)]
AllowOff = BeforeValidator(_parse_off)
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda text: text.strip().lower())]
