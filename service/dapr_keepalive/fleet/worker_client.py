"""Reads or changes one kit worker, and logs each change."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import structlog
from msgspec import Struct

from dapr_keepalive.core.errors import InboxError, UnknownKeyError, UnknownWorkerError
from dapr_keepalive.core.model import Limits, WorkerId
from dapr_keepalive.fleet.open_calls import CallSlot, OpenCalls
from dapr_keepalive.fleet.values import Action, FailedMessage, TopicDetail, WorkerMessages
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.kit_calls import ActorCallError, call_kit_method

log = structlog.get_logger()

CHANGE_TIMEOUT_FACTOR = 3
"""A change gets this many Touch timeouts, because it writes to the store and may subscribe."""

MAX_OVERDUE_CALLS = 256

_METHODS = {
    Action.START: "Start",
    Action.STOP: "Stop",
    Action.DELETE: "Delete",
    Action.PAUSE: "KeepalivePause",
    Action.RESUME: "KeepaliveUnpause",
    Action.RETRY: "KeepaliveRetry",
    Action.DISCARD: "KeepaliveDiscard",
}


class KitReply(Struct):
    """It has the fields of every reply that the kit's methods give. All of those have `failed`."""

    failed: int
    host: str | None = None
    running: bool = False
    listening: bool = False
    problem: str | None = None
    waiting: int = 0
    waiting_seconds: float = 0
    state: Literal["running", "stopped", "paused", "missing"] | None = None
    missing: bool = False
    changed: bool = True
    retried: int | None = None
    discarded: int | None = None
    messages: list[FailedMessage] = []
    topics: list[TopicDetail] = []
    last_error: str | None = None
    dropped: int = 0
    config: Any = None

    @property
    def is_missing(self) -> bool:
        return self.missing or self.state == "missing"

    @property
    def message_count(self) -> int:
        return self.retried or self.discarded or 0

    @property
    def is_changed(self) -> bool:
        return self.changed and not self.is_missing and 0 not in (self.retried, self.discarded)


class WorkerClient:
    """A change that outlasts its timeout is still logged, and passed to `on_change`, when its reply arrives."""

    def __init__(
        self,
        sidecar: Sidecar,
        limits: Limits,
        find_host: Callable[[WorkerId], str | None] = lambda _: None,
        on_change: Callable[[WorkerId, Action, KitReply], None] = lambda *_: None,
    ) -> None:
        self._sidecar = sidecar
        self._timeout = limits.touch_timeout
        self._find_host = find_host
        self._on_change = on_change
        self._calls = OpenCalls(limits.max_in_flight + MAX_OVERDUE_CALLS)

    async def inspect_worker(self, worker: WorkerId, *, include_config: bool, timeout: float | None) -> KitReply:
        return await self._read_worker(worker, "KeepaliveInspect", {"config": include_config}, timeout)

    async def list_messages(self, worker: WorkerId, offset: int = 0, timeout: float | None = None) -> WorkerMessages:
        """Return one page of the worker's failed messages. Raise `UnknownWorkerError` if it has no record."""
        reply = require_record(worker, await self._read_worker(worker, "KeepaliveFailed", {"offset": offset}, timeout))
        return WorkerMessages(worker.actor_type, worker.id, reply.failed, reply.messages)

    async def find_messages(self, worker: WorkerId, keys: Sequence[str] = ()) -> WorkerMessages:
        """Return the failed messages with `keys`, or all of them if there is no key."""
        messages, unknown_keys = list[FailedMessage](), set(keys)
        async for page in iter_message_pages(partial(self.list_messages, worker)):
            messages += (message for message in page.messages if not keys or message.key in keys)
            unknown_keys.difference_update(message.key for message in page.messages)
            if keys and not unknown_keys:
                break
        if unknown_keys:
            raise UnknownKeyError(f"{worker.actor_type}/{worker.id} has no failed message {min(unknown_keys)!r}")
        return WorkerMessages(worker.actor_type, worker.id, page.failed, messages)

    async def change_messages(self, worker: WorkerId, action: Action, keys: Sequence[str] = ()) -> KitReply:
        """Retry or discard the failed messages with `keys`, or all of them if there is no key."""
        try:
            return require_record(worker, await self.change_worker(worker, action, keys=keys))
        except ActorCallError as error:
            if keys and error.exception_name == InboxError.__name__:
                await self.find_messages(worker, keys)  # This raises the error that names the worker or the key.
            raise

    async def change_worker(
        self, worker: WorkerId, action: Action, *, config: bytes = b"", keys: Sequence[str] = ()
    ) -> KitReply:
        body = msgspec.json.encode({"keys": keys}) if keys else config
        fields = {"action": action.value, "actor_type": worker.actor_type, "id": worker.id}
        details = ({"keys": list(keys)} if keys else {}) | ({"new_config": True} if config else {})

        async def send_change() -> KitReply:
            try:
                reply = await call_kit_method(self._sidecar, worker, _METHODS[action], body, KitReply)
            except ActorCallError as error:
                log.warning("worker change failed", **fields, **details, reason=error.reason.value, detail=error.detail)
                raise
            if reply.is_changed:
                counts = {"messages": reply.message_count} if reply.message_count else {}
                log.info("worker changed", **fields, **details, **counts)
            self._on_change(worker, action, reply)
            return reply

        slot = CallSlot(worker, self._find_host(worker), is_change=True)
        return await self._calls.run_call(slot, (action, body), send_change, CHANGE_TIMEOUT_FACTOR * self._timeout)

    async def _read_worker(self, worker: WorkerId, method: str, request: object, timeout: float | None) -> KitReply:
        slot, body = CallSlot(worker, self._find_host(worker), is_change=False), msgspec.json.encode(request)
        send = partial(call_kit_method, self._sidecar, worker, method, body, KitReply)
        return await self._calls.run_call(slot, (method, body), send, min(timeout or self._timeout, self._timeout))


async def iter_message_pages(fetch_page: Callable[[int], Awaitable[WorkerMessages]]) -> AsyncIterator[WorkerMessages]:
    """Yield every page of one worker's failed messages, and at least one. `fetch_page` receives the offset."""
    offset = 0
    while True:
        yield (page := await fetch_page(offset))
        offset += len(page.messages)
        if not page.messages or offset >= page.failed:
            return


def require_record(worker: WorkerId, reply: KitReply) -> KitReply:
    if reply.is_missing:
        raise UnknownWorkerError(
            f"{worker.actor_type}/{worker.id}: no such worker. It was never started, or it has been deleted."
        )
    return reply
