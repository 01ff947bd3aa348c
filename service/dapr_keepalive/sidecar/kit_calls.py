"""Calls the actor methods of the kit, and converts each failure into an error that an operator can read."""

import ast
import re
from contextlib import suppress

import msgspec

from dapr_keepalive.core.errors import KeepaliveError, SidecarError, SidecarStatusError
from dapr_keepalive.core.model import Reason, WorkerId
from dapr_keepalive.core.text import truncate_text
from dapr_keepalive.sidecar.client import Sidecar, build_actor_path
from dapr_keepalive.sidecar.failures import classify_error

MAX_REPLY_BYTES = 4 << 20
"""A page of the index, or of failed messages, is smaller than this even if every character is escaped."""

_APP_REPLY_PATTERN = re.compile(r"error from actor service: \([0-9]+\) (\{.*\})", re.DOTALL)
_EXCEPTION_PATTERN = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_NO_METHOD_PATTERN = re.compile("actor method not found|ActorMethodNotFoundError|ActorMethodDispatcher has no method")


class ActorCallError(KeepaliveError):
    """A call to an actor failed. `exception_name` is the class of the exception that a Python actor raised."""

    def __init__(self, actor: WorkerId, reason: Reason, detail: str, *, exception_name: str = "") -> None:
        super().__init__(f"{actor.actor_type}/{actor.id}: {detail}")
        self.reason = reason
        self.detail = detail
        self.exception_name = exception_name


class _AppErrorBody(msgspec.Struct):
    message: str


async def call_kit_method[T](
    sidecar: Sidecar, actor: WorkerId, method: str, body: bytes, reply_type: type[T], *, timeout: float | None = None
) -> T:
    """Raise `ActorCallError` on any failure. A `timeout` cancels the call, which can break Dapr's turn lock."""
    path = build_actor_path(actor.actor_type, actor.id, "method", method)
    try:
        reply = await sidecar.call_api("POST", path, body, timeout=timeout, max_reply_bytes=MAX_REPLY_BYTES)
        return msgspec.json.decode(reply, type=reply_type)
    except SidecarStatusError as error:
        raise _convert_status_error(actor, method, error) from None
    except SidecarError as error:
        raise ActorCallError(actor, Reason.SIDECAR, str(error)) from error.__cause__
    except (ValueError, RecursionError) as error:
        detail = f"the reply to {method} is not in the kit's format: {error}"
        raise ActorCallError(actor, Reason.ACTOR_ERROR, detail) from None


def _convert_status_error(actor: WorkerId, method: str, error: SidecarStatusError) -> ActorCallError:
    reason = classify_error(error).reason or Reason.SIDECAR
    if reason is not Reason.ACTOR_ERROR:
        return ActorCallError(actor, reason, str(error))
    if _NO_METHOD_PATTERN.search(error.dapr_message):
        detail = f"it has no method {method}; only a worker that uses the kit has it, in a recent enough version"
        return ActorCallError(actor, reason, detail)
    name, text = _parse_exception(error.dapr_message)
    detail = truncate_text(f"{method} failed: {f'{name}: ' if name and text else name}{text}")
    return ActorCallError(actor, reason, detail, exception_name=name)


def _parse_exception(dapr_message: str) -> tuple[str, str]:
    """Return the class and the text of the actor's exception. Dapr quotes JSON that holds the exception's `repr`."""
    text = dapr_message
    if app_reply := _APP_REPLY_PATTERN.search(dapr_message):
        with suppress(ValueError, RecursionError):
            text = msgspec.json.decode(app_reply[1], type=_AppErrorBody).message
    if not (exception := _EXCEPTION_PATTERN.fullmatch(text)):
        return "", text
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if isinstance(argument := ast.literal_eval(exception[2]), str):
            return exception[1], argument
    return exception[1], exception[2]
