"""Maps the errors of Dapr's actor API to failure reasons."""

import re

from dapr_keepalive.core.errors import SidecarStatusError
from dapr_keepalive.core.model import Outcome, Reason, create_failure

_INVOKE_ERROR_CODE = "ERR_ACTOR_INVOKE_METHOD"
_NO_ADDRESS_CODE = "ERR_ACTOR_NO_ADDRESS"
_OPEN_CIRCUIT_PATTERN = "circuit breaker is open|too many requests"
_NO_ADDRESS_MESSAGE = "did not find address for actor"

# Dapr reports nearly every failed call under one code, so only the message distinguishes the causes. The first match
# applies. The actor's own error is first because it may quote any of the others.
_REASON_BY_MESSAGE = (
    (re.compile("error from actor service|actor method not found"), Reason.ACTOR_ERROR),
    (
        re.compile(f"{_NO_ADDRESS_MESSAGE}|failed to invoke target|dial (tcp|unix)|app is not in a healthy state"),
        Reason.NO_HOST,
    ),
    # A Resiliency target on an actor type disables the built-in retries that wrap this gRPC status.
    (re.compile("code = Unavailable"), Reason.NO_HOST),
    (
        re.compile(f"failed to read response data: context canceled|context deadline exceeded|{_OPEN_CIRCUIT_PATTERN}"),
        Reason.RESILIENCY,
    ),
)


def classify_error(error: SidecarStatusError) -> Outcome:
    """Return the outcome of an actor call that the sidecar answered with `error`."""
    reason = _find_reason(error.code, error.dapr_message)
    has_no_address = error.code == _NO_ADDRESS_CODE or _NO_ADDRESS_MESSAGE in error.dapr_message
    return create_failure(reason, str(error), is_unserved=reason is Reason.NO_HOST and has_no_address)


def is_circuit_open(error: SidecarStatusError) -> bool:
    """Return whether a circuit breaker rejected the call before it reached the actor."""
    is_resiliency = _find_reason(error.code, error.dapr_message) is Reason.RESILIENCY
    return is_resiliency and re.search(_OPEN_CIRCUIT_PATTERN, error.dapr_message) is not None


def _find_reason(code: str, message: str) -> Reason:
    if code == _NO_ADDRESS_CODE:
        return Reason.NO_HOST
    if code == _INVOKE_ERROR_CODE:
        return next((reason for pattern, reason in _REASON_BY_MESSAGE if pattern.search(message)), Reason.DAPR_ERROR)
    if code == "ERR_BAD_REQUEST" and "invalid actor" in message:
        return Reason.BAD_ID
    return Reason.SIDECAR
