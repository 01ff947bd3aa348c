"""Creates the source that reads a roster, according to the scheme of its URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.core.ports import Source
from dapr_keepalive.core.text import Redactor
from dapr_keepalive.rosters.dapr_state import DaprRoster
from dapr_keepalive.rosters.files import FileRoster
from dapr_keepalive.rosters.keys import KeyPattern
from dapr_keepalive.rosters.kit_index import KitRoster
from dapr_keepalive.rosters.urls import UrlRoster
from dapr_keepalive.sidecar.client import Sidecar
lazy from dapr_keepalive.rosters.mongodb import MongoRoster
lazy from dapr_keepalive.rosters.mysql import MysqlRoster
lazy from dapr_keepalive.rosters.postgres import PostgresRoster
lazy from dapr_keepalive.rosters.redis_scan import RedisRoster
lazy from dapr_keepalive.rosters.sqlite import SqliteRoster


@dataclass(frozen=True)
class RosterLocation:
    url: str
    name: str
    """The URL, with secrets redacted."""
    record_key: str
    query: str | None
    table: str | None
    token: str | None = field(default=None, repr=False)
    redactor: Redactor = field(default_factory=Redactor)


def open_source(location: RosterLocation, sidecar: Sidecar) -> Source:
    """Create the source for `location` with no I/O, importing only its library. Raise `SettingError` if invalid."""
    scheme, separator, rest = location.url.partition("://")
    scheme = scheme.lower() if separator else ""
    url, name, key_pattern = f"{scheme}://{rest}", location.name, KeyPattern(location.record_key)
    if location.query and scheme not in ("postgres", "postgresql", "sqlite", "mysql"):
        raise SettingError("KEEPALIVE_ROSTER_QUERY: it needs a postgresql://, mysql:// or sqlite:/// KEEPALIVE_ROSTER")
    match scheme:
        case "":
            return FileRoster(Path(location.url).expanduser())
        case "dapr":
            store, _, key = rest.partition("/")
            return DaprRoster(sidecar, unquote(store), unquote(key), key_pattern)
        case "kit":
            return KitRoster(sidecar, unquote(rest))
        case "http" | "https" | "invoke":
            return UrlRoster(url, name, location.token, location.redactor, sidecar)
        case "redis" | "rediss":
            with _require_extra("redis"):
                return RedisRoster(url, name, key_pattern)
        case "postgres" | "postgresql":
            with _require_extra("sql"):
                return PostgresRoster(url, name, key_pattern, location.query, location.table)
        case "sqlite":
            with _require_extra("sql"):
                return SqliteRoster(url, name, key_pattern, location.query, location.table)
        case "mysql":
            with _require_extra("mysql"):
                return MysqlRoster(url, name, key_pattern, location.query, location.table)
        case "mongodb" | "mongodb+srv":
            with _require_extra("mongodb"):
                return MongoRoster(url, name, key_pattern, location.table)
    raise SettingError(
        "KEEPALIVE_ROSTER: use a path, or kit://, dapr://, redis://, postgresql://, mysql://, sqlite:///, mongodb://, "
        "https:// or invoke://"
    )


@contextmanager
def _require_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SettingError(
            f"KEEPALIVE_ROSTER: this roster needs the {name} extra; in the checkout, run: pip install '.[{name}]'"
        ) from error
