"""A worker's record and its configuration. The record alone determines whether the worker runs."""

import codecs
from enum import Enum, auto
from typing import Any, Self

import msgspec
from dapr.actor.runtime.state_manager import ActorStateManager
from msgspec import Struct

from dapr_keepalive.core.errors import ConfigError, StoredDataError
from dapr_keepalive.kit.actors.operations import check_format_version, create_upsert, decode_value, read_value
from dapr_keepalive.kit.actors.state import CONTROL_KEY, FENCE_KEY, ActorState

RECORD_KEY, CONFIG_KEY = "keepalive", "keepalive-config"
CONFIG_VERSION, ROUTES_VERSION = 3, 10
MAX_CONFIG_BYTES = 64 << 10


class RecordStatus(Enum):
    RUNNING = auto()
    STOPPED = auto()
    MISSING = auto()


class StoredConfig(Struct, frozen=True):
    """The JSON is stored as a string, because Dapr would round its numbers when it encodes the value again."""

    json: str
    version: int = CONFIG_VERSION

    @classmethod
    def parse(cls, body: bytes) -> Self | None:
        """Return None if `body` is empty or null. Raises `ConfigError`."""
        if len(body) > MAX_CONFIG_BYTES:
            raise ConfigError(f"the configuration is over {MAX_CONFIG_BYTES >> 10} KiB, so nothing was changed")
        body = body.removeprefix(codecs.BOM_UTF8).strip()
        try:
            return cls(body.decode()) if body and msgspec.json.decode(body) is not None else None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"the configuration is not JSON, so nothing was changed: {error}") from None

    def decode_value(self) -> Any:
        return msgspec.json.decode(self.json)


class StoredRoute(Struct, frozen=True):
    """A subscription that a router may have for this worker. It is recorded before the router is asked for it."""

    pubsub: str
    name: str
    token: str
    """It identifies the subscription. A topic that is removed and added again gets a new one."""
    revision: int = 0
    """It increases at each Start, so that the router can ignore a late request."""
    is_removed: bool = False
    """The worker no longer has this topic, but the router has not confirmed that."""


class _StoredRoutes(Struct):
    version: int
    routes: tuple[StoredRoute, ...]


class WorkerRecord(Struct, frozen=True):
    status: RecordStatus
    has_config: bool = False
    is_paused: bool = False
    routes: tuple[StoredRoute, ...] = ()


class RecordStore:
    """The record and the configuration are saved in one transaction, and never enter the SDK's cache."""

    def __init__(self, state_manager: ActorStateManager[Any], state: ActorState) -> None:
        self._state_manager = state_manager
        self._state = state

    async def read_record(self, *, is_expected: bool = False) -> WorkerRecord:
        fields = msgspec.json.decode(await self._state.get(RECORD_KEY, is_expected=is_expected) or b"null")
        if not (fields and isinstance(fields, dict)):
            return WorkerRecord(RecordStatus.MISSING)
        status = RecordStatus.RUNNING if fields.get("status") == "running" else RecordStatus.STOPPED
        return WorkerRecord(status, bool(fields.get("config")), bool(fields.get("paused")), _decode_routes(fields))

    async def read_config(self, record: WorkerRecord) -> StoredConfig | None:
        if not record.has_config:
            return None
        if not (config := await read_value(self._state, CONFIG_KEY, StoredConfig, is_expected=True)):
            raise StoredDataError(f"the configuration under {CONFIG_KEY!r} is missing: call Start with a new one")
        check_format_version(CONFIG_KEY, config.version, CONFIG_VERSION)
        return config

    async def save_record(self, record: WorkerRecord, config: StoredConfig | None = None) -> None:
        """The actor's pending changes are saved first, because `topics()` may depend on them after a restart."""
        await self._state_manager.save_state()
        routes = record.routes and msgspec.json.encode(_StoredRoutes(ROUTES_VERSION, record.routes)).decode()
        options = {"config": record.has_config, "paused": record.is_paused, "routes": routes}
        fields = {"status": record.status.name.lower()} | {name: value for name, value in options.items() if value}
        config_operations = [create_upsert(CONFIG_KEY, config)] if config else []
        await self._state.commit([*config_operations, create_upsert(RECORD_KEY, fields)])

    async def erase(self) -> None:
        await self._state_manager.save_state()
        await self._state.transact([(key, None) for key in (CONTROL_KEY, CONFIG_KEY, RECORD_KEY, FENCE_KEY)])
        self._state.invalidate_fence()


def _decode_routes(fields: dict[str, Any]) -> tuple[StoredRoute, ...]:
    """The routes are JSON in a string, because MongoDB would read a topic that begins with `$` as a field path."""
    if not (text := fields.get("routes")):
        return ()
    stored = decode_value(RECORD_KEY, str(text).encode(), _StoredRoutes)
    check_format_version(RECORD_KEY, stored.version, ROUTES_VERSION)
    return stored.routes
