"""Calls a subscribed actor's method with CloudEvents."""

import asyncio
from http import HTTPStatus

from dapr_keepalive.core.errors import OutageError, SidecarError, SidecarStatusError
from dapr_keepalive.core.model import UNREACHABLE_REASONS, Reason, WorkerId
from dapr_keepalive.kit import Message
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.pubsub.cloudevents import encode_readable_event
from dapr_keepalive.kit.pubsub.tracing import get_context_headers
from dapr_keepalive.router.subscription import ActorSubscription
from dapr_keepalive.sidecar.client import Sidecar, build_actor_path
from dapr_keepalive.sidecar.failures import classify_error, is_circuit_open

CALL_TIMEOUT_SECONDS = 300.0
DRAIN_TIMEOUT_SECONDS = 10.0


class SubscriberCallError(Exception):
    """The call was refused, or the method raised, is missing or did not return. This counts as an attempt."""


CallOutcome = SubscriberCallError | OutageError | None
"""It is None if the method has returned, and an `OutageError` if the actor cannot be reached."""


class ActorCaller:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._tasks = BackgroundTasks()
        self._open_calls: set[asyncio.Task[CallOutcome]] = set()

    def start_call(
        self, actor: WorkerId, subscription: ActorSubscription, messages: list[Message]
    ) -> asyncio.Task[CallOutcome]:
        """Call the actor in the background, in the current trace."""
        events = b",".join(map(encode_readable_event, messages))
        body = b"[%b]" % events if subscription.batch else events
        task = self._tasks.spawn_task(self._call_method(actor, subscription.method, body, get_context_headers()))
        self._open_calls.add(task)
        task.add_done_callback(self._open_calls.discard)
        return task

    async def close(self) -> None:
        """Wait for the open calls first, because cancelling one frees its actor's turn while the method still runs."""
        if self._open_calls:
            await asyncio.wait(self._open_calls, timeout=DRAIN_TIMEOUT_SECONDS)
        await self._tasks.cancel_all()

    async def _call_method(self, actor: WorkerId, method: str, body: bytes, headers: dict[str, str]) -> CallOutcome:
        path = build_actor_path(actor.actor_type, actor.id, "method", method)
        try:
            async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
                reply = await self._sidecar.send_request("POST", path, body, timeout=None, headers=headers)
        except TimeoutError:
            return SubscriberCallError(f"{method} has not returned after {CALL_TIMEOUT_SECONDS:g} s")
        except SidecarError as error:
            return OutageError(str(error))
        if reply.status == HTTPStatus.OK and not reply.has_error_header:
            return None
        status_error = self._sidecar.parse_error(reply)
        if reply.has_error_header or not _is_unreachable(status_error):
            return SubscriberCallError(f"{method} failed: {status_error}")
        return OutageError(str(status_error))


def _is_unreachable(error: SidecarStatusError) -> bool:
    """A client error, as for a body over the sidecar's limit, would be the same at every later call."""
    reason = classify_error(error).reason
    is_refused = reason is Reason.SIDECAR and error.status < HTTPStatus.INTERNAL_SERVER_ERROR
    return (reason in UNREACHABLE_REASONS and not is_refused) or is_circuit_open(error)
