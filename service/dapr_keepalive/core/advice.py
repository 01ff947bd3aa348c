"""Holds the advice that operators see for each failure reason, for backlogs, and for cancelled Touches."""

from dapr_keepalive.core.model import Reason

ADVICE = {
    Reason.NO_HOST: (
        "Check that a host of this type is up, the type's spelling, that both sidecars share a namespace, "
        "that placement is up, and that the hosts' state store has actorStateStore set to true."
    ),
    Reason.TIMEOUT: "Look for a call that holds the actor's turn, or a host that is frozen or overloaded.",
    Reason.ACTOR_ERROR: (
        "Read the host's log. If the method is called TouchAsync or the like, set KEEPALIVE_TOUCH_METHOD."
    ),
    Reason.NOT_LISTENING: (
        "The actor cannot subscribe. Check its pub/sub component, broker and host log. On Redis, poolSize must be "
        "above a host's subscriptions."
    ),
    Reason.BAD_ID: "Dapr cannot address this actor. Rename it, or take it out of the roster.",
    Reason.SIDECAR: "Check this service's sidecar: DAPR_HTTP_PORT, DAPR_API_TOKEN and its placement address.",
    Reason.NO_RECORD: (
        "The worker's record has disappeared without a Stop or a Delete. Check whether the store lost data, or a "
        "deployment changed the app id or the store. Then Start the worker again, or Delete it."
    ),
    Reason.RESILIENCY: (
        "A Dapr Resiliency policy ended the call. Remove the timeout or circuit breaker from this actor type's target, "
        "and any DefaultTimeoutPolicy or DefaultActorTimeoutPolicy: under a timeout of any length, Dapr cancels many "
        "successful calls. `doctor --resources-path` names the policy."
    ),
    Reason.DAPR_ERROR: "Dapr could not complete the call. Read its error text, and the logs of both sidecars.",
}

BEHIND_ADVICE = "A message has waited over a minute. Look for a handler that is slow, hangs or keeps raising."
FAILED_MESSAGES_ADVICE = "Fix the cause of each error, and then retry or discard the message."

CANCELLATION_WARNING = (
    "Ending now cancels the Touches that timed out. Dapr may then start such an actor's next call while an earlier "
    "one still runs. `serve` leaves such Touches open."
)
