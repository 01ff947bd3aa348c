"""Sends the kit's requests to the sidecar's actor API."""

import asyncio
from typing import NamedTuple

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError
from dapr_keepalive.sidecar.client import Sidecar, build_actor_path
from dapr_keepalive.sidecar.metadata import read_metadata

MAX_PORTABLE_OPERATIONS = 100
"""DynamoDB and Cosmos DB refuse a transaction with more operations."""

_TIMEOUT_SECONDS = 60.0
_DISCONNECTED_TIMEOUT_SECONDS = 1.0
_STORES_WITH_OPERATION_LIMIT = {"state.aws.dynamodb", "state.azure.cosmosdb"}


class StoreCapabilities(NamedTuple):
    supports_fencing: bool
    """Whether an ETag is the number of writes to its key. Dapr returns no ETag for actor state, so it must be."""
    limits_operations: bool


class ActorApiClient:
    """A sidecar that is shutting down waits for these requests but never answers them, so they are then cancelled."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._timeouts: set[asyncio.Timeout] = set()
        self._is_connected = True
        self._store_capabilities: StoreCapabilities | None = None
        self._metadata_lock = asyncio.Lock()

    def mark_disconnected(self) -> None:
        self._is_connected, self._store_capabilities = False, None
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)

    def mark_connected(self) -> None:
        self._is_connected = True

    async def send_request(self, method: str, body: bytes | None, *path: str) -> bytes:
        """Raises `SidecarError`."""
        try:
            async with asyncio.timeout(None if self._is_connected else _DISCONNECTED_TIMEOUT_SECONDS) as timeout:
                self._timeouts.add(timeout)
                try:
                    return await self._sidecar.call_api(method, build_actor_path(*path), body, timeout=_TIMEOUT_SECONDS)
                finally:
                    self._timeouts.discard(timeout)
        except TimeoutError as error:
            raise SidecarError("the sidecar has disconnected") from error

    async def get_store_capabilities(self) -> StoreCapabilities:
        """Return what holds for every store that could be the actor store, since Dapr does not say which one is."""
        if capabilities := self._store_capabilities:
            return capabilities
        async with self._metadata_lock:
            if not self._store_capabilities:
                metadata = await read_metadata(self._sidecar)
                components = metadata.components if metadata else []
                store_types = {component.type for component in components if "ACTOR" in component.capabilities}
                self._store_capabilities = StoreCapabilities(
                    supports_fencing=store_types == {"state.redis"},
                    limits_operations=not store_types or bool(store_types & _STORES_WITH_OPERATION_LIMIT),
                )
            return self._store_capabilities


def is_actor_inactive(error: BaseException) -> bool:
    """Return whether the sidecar refused a write because the actor is not active on it."""
    return isinstance(error, SidecarStatusError) and error.code == "ERR_ACTOR_INSTANCE_MISSING"
