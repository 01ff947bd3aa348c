"""The client through which the SDK reaches the state, timers and reminders of the kit's actors.

The SDK's default client blocks the event loop, opens a connection for each call, and does not escape ids, so that
`a+b` would share the state of `a b`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Self

import msgspec
from dapr.clients.base import DaprActorClientBase
from dapr.clients.exceptions import DaprInternalError

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.client import MAX_PORTABLE_OPERATIONS
from dapr_keepalive.kit.actors.operations import Operation
from dapr_keepalive.kit.actors.state import CONTROL_KEY, ActorStates


class SaveObserver:
    """Records the SDK's saves in its `with` block, and refuses them while `is_cache_valid` returns False."""

    has_saved = has_saved_extra_operations = False

    def __init__(self, is_cache_valid: Callable[[], bool]) -> None:
        self.is_cache_valid = is_cache_valid
        self.get_extra_operations: Callable[[], Sequence[Operation]] = tuple
        """A save adds these operations to its transaction, provided that they fit."""

    def __enter__(self) -> Self:
        self._token = _observer.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _observer.reset(self._token)
        # A task that was created in the block keeps the observer.
        self.is_cache_valid, self.get_extra_operations = lambda: True, tuple


_observer: ContextVar[SaveObserver | None] = ContextVar("observer", default=None)


class SdkActorClient(DaprActorClientBase):
    def __init__(self, states: ActorStates) -> None:
        self._states = states

    async def get_state(self, actor_type: str, actor_id: str, name: str) -> bytes:
        state = self._states.get_state(WorkerId(actor_type, actor_id))
        with _translate_errors():
            await state.load_fence()
            return await state.get(name)

    async def save_state_transactionally(self, actor_type: str, actor_id: str, data: bytes) -> None:
        sdk_operations = msgspec.json.decode(data, type=list[msgspec.Raw])
        observer = _observer.get()
        extra_operations = observer.get_extra_operations() if observer else ()
        with _translate_errors():
            is_large = len(sdk_operations) + len(extra_operations) > MAX_PORTABLE_OPERATIONS
            if is_large and (await self._states.client.get_store_capabilities()).limits_operations:
                extra_operations = ()
            if observer and not observer.is_cache_valid():
                raise SidecarError("the state was not saved, because the actor may have moved since it was read")
            await self._states.get_state(WorkerId(actor_type, actor_id)).commit(extra_operations, sdk_operations)
        if observer:
            observer.has_saved = True
            observer.has_saved_extra_operations |= bool(extra_operations)

    async def invoke_method(self, actor_type: str, actor_id: str, method: str, data: bytes | None = None) -> bytes:
        with _translate_errors():
            return await self._states.client.send_request("POST", data, actor_type, actor_id, "method", method)

    async def register_reminder(self, actor_type: str, actor_id: str, name: str, data: bytes) -> None:
        await self._change_schedule("PUT", data, (actor_type, actor_id, "reminders"), name)

    async def unregister_reminder(self, actor_type: str, actor_id: str, name: str) -> None:
        await self._change_schedule("DELETE", None, (actor_type, actor_id, "reminders"), name)

    async def register_timer(self, actor_type: str, actor_id: str, name: str, data: bytes) -> None:
        await self._change_schedule("PUT", data, (actor_type, actor_id, "timers"), name)

    async def unregister_timer(self, actor_type: str, actor_id: str, name: str) -> None:
        await self._change_schedule("DELETE", None, (actor_type, actor_id, "timers"), name)

    async def _change_schedule(self, method: str, body: bytes | None, path: tuple[str, ...], name: str) -> None:
        send_request = self._states.client.send_request
        with _translate_errors():
            try:
                await send_request(method, body, *path, name)
            except SidecarError as error:
                error.send_control_request = partial(send_request, "DELETE", None, *path, CONTROL_KEY)
                raise


@contextmanager
def _translate_errors() -> Iterator[None]:
    """The SDK discards an actor's unsaved state only on `DaprInternalError`."""
    try:
        yield
    except SidecarError as error:
        raise DaprInternalError(str(error)) from error
