"""Makes a message's trace and baggage the current OpenTelemetry context while its handler runs."""

from contextvars import Token
from functools import lru_cache

from opentelemetry import context
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dapr_keepalive.kit.messages import Message

MAX_HEADER_LENGTH = 8193
"""The propagators ignore a header that is this long, and the cache must not keep a longer one."""

_TRACE_PROPAGATOR = TraceContextTextMapPropagator()
_BAGGAGE_PROPAGATOR = W3CBaggagePropagator()


def attach_message_context(message: Message) -> Token[context.Context]:
    """Return the token for `context.detach`. One actor call handles many messages, so its trace belongs to none."""
    source = message.attributes if "traceparent" in message.attributes else message.metadata
    headers = source.get("traceparent"), source.get("tracestate")
    baggage = message.attributes.get("baggage") or message.metadata.get("baggage")
    return context.attach(
        _extract_context(*[each[:MAX_HEADER_LENGTH] if isinstance(each, str) else "" for each in (*headers, baggage)])
    )


@lru_cache(maxsize=1024)
def _extract_context(traceparent: str, tracestate: str, baggage: str) -> context.Context:
    """A context is immutable, so the subscribers of one message can share it."""
    carrier = {"traceparent": traceparent, "tracestate": tracestate, "baggage": baggage}
    return _BAGGAGE_PROPAGATOR.extract(carrier, _TRACE_PROPAGATOR.extract(carrier, context.Context()))


def get_context_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    _TRACE_PROPAGATOR.inject(headers)
    _BAGGAGE_PROPAGATOR.inject(headers)
    return headers
