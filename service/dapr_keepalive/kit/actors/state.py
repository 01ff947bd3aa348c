"""Direct access to an actor's state, and the fence that rejects a late write."""

import asyncio
from collections.abc import Sequence
from weakref import WeakValueDictionary

import msgspec
from msgspec import Raw, Struct

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.client import ActorApiClient
from dapr_keepalive.kit.actors.operations import Operation, check_format_version, create_upsert, read_value

FENCE_KEY = "keepalive-fence"
FENCE_VERSION = 7
CONTROL_KEY = "keepalive-control"

REREAD_DELAYS_SECONDS = (0.05, 0.2, 0.8)
"""A store that is eventually consistent can return nothing for a key that has just been written."""

_UNMATCHABLE_ETAG = 2**40
"""Redis accepts any ETag for a key that does not exist."""


class _Fence(Struct):
    version: int = FENCE_VERSION
    write_count: int = 0
    """It equals the key's ETag, because every write of the key increments both."""


class ActorState:
    """Reads and writes one actor's state with no cache and no need for the actor's turn. Raises `SidecarError`.

    A frozen sidecar can send a write after the actor has moved. Where the store supports fencing, `commit` therefore
    succeeds only if no other `commit` has been applied since `load_fence`. Read what a commit depends on after that.
    """

    def __init__(self, client: ActorApiClient, actor: WorkerId) -> None:
        self.client = client
        self.fence_load_count = 0
        """It increases whenever the state may have been changed by a write that this object did not confirm."""
        self._path = actor.actor_type, actor.id, "state"
        self._fence_lock = asyncio.Lock()
        self._fence: _Fence | None = None
        self._rejected_fence: _Fence | None = None

    async def get(self, key: str, *, is_expected: bool = False) -> bytes:
        """Return the value, which is empty if `key` does not exist. If it `is_expected`, read it again first."""
        value = await self._send_request("GET", None, key)
        for delay_seconds in REREAD_DELAYS_SECONDS if is_expected else ():
            if value:
                break
            await asyncio.sleep(delay_seconds)
            value = await self._send_request("GET", None, key)
        return value

    async def transact(self, operations: Sequence[Operation]) -> None:
        """Apply `operations` with no fence."""
        await self._send_request("PUT", msgspec.json.encode([_encode_operation(each) for each in operations]))

    def invalidate_fence(self) -> None:
        """Call this only when every cached value of this state is discarded."""
        self._fence = None

    async def load_fence(self) -> None:
        if not self._fence:
            async with self._fence_lock:
                await self._get_fence()

    async def commit(self, operations: Sequence[Operation], sdk_operations: Sequence[Raw] = ()) -> None:
        """Apply both sequences in one fenced transaction."""
        requests: list[object] = [*sdk_operations, *map(_encode_operation, operations)]
        async with self._fence_lock:
            fence, self._fence = await self._get_fence(), None  # After a failure, the stored fence is unknown.
            next_fence = _Fence(write_count=fence.write_count + 1)
            if (await self.client.get_store_capabilities()).supports_fencing:
                etag = str(fence.write_count or _UNMATCHABLE_ETAG)
                requests.insert(0, _encode_operation(create_upsert(FENCE_KEY, next_fence), etag=etag))
            try:
                await self._send_request("PUT", msgspec.json.encode(requests))
            except SidecarStatusError as error:
                self._rejected_fence = fence if "etag mismatch" in error.dapr_message else None
                raise
            self._fence, self._rejected_fence = next_fence, None

    async def check_store(self) -> None:
        """Raise `SidecarError` unless the store accepts a small write."""
        await self.transact([create_upsert(CONTROL_KEY, True)])
        await self.transact([(CONTROL_KEY, None)])

    async def _get_fence(self) -> _Fence:
        if not (fence := self._fence):
            fence = _Fence()
            if (await self.client.get_store_capabilities()).supports_fencing:
                fence = await read_value(self, FENCE_KEY, _Fence) or fence
                check_format_version(FENCE_KEY, fence.version, FENCE_VERSION)
            if fence == self._rejected_fence:  # The count is not the ETag, as after a copy from another store.
                await self.transact([(FENCE_KEY, None)])
                fence = _Fence()
            self._fence = fence
            self.fence_load_count += 1
        return fence

    async def _send_request(self, method: str, body: bytes | None, *key: str) -> bytes:
        try:
            return await self.client.send_request(method, body, *self._path, *key)
        except SidecarError as error:
            error.send_control_request = self.check_store
            raise


class ActorStates:
    """Gives every user of an actor's state the same `ActorState`, so that they share its fence."""

    def __init__(self, client: ActorApiClient) -> None:
        self.client = client
        self._states: WeakValueDictionary[WorkerId, ActorState] = WeakValueDictionary()

    def get_state(self, actor: WorkerId) -> ActorState:
        return self._states.get(actor) or self._states.setdefault(actor, ActorState(self.client, actor))


def _encode_operation(operation: Operation, **options: str) -> dict[str, object]:
    key, value = operation
    if value is None:
        return {"operation": "delete", "request": {"key": key}}
    return {"operation": "upsert", "request": {"key": key, "value": Raw(value), **options}}
