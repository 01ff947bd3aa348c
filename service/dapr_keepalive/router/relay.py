"""Turns a worker's attempts, which are at one message each, into calls to the actor that it represents."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple

from dapr_keepalive.kit import Message
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.lifecycle.handlers import HandlerPendingError
from dapr_keepalive.kit.pubsub.cloudevents import has_expired
from dapr_keepalive.router.calls import CallOutcome, SubscriberCallError

MIN_WAIT_SECONDS, MAX_WAIT_SECONDS = 0.1, 2.0
"""An attempt waits for a call for as long as that call has already taken, within these limits."""


class Offer(NamedTuple):
    """The messages that may share a call."""

    token: str | None = None
    """It identifies their route. It is None for the worker's own queue, which has the failed messages being retried."""
    messages: Sequence[Message] = ()


@dataclass(slots=True)
class _SourceState:
    outcomes: dict[Message, CallOutcome] = field(default_factory=dict)
    """They are from the source's last call. Each message's own attempt removes its outcome."""
    isolated_messages: set[Message] = field(default_factory=set)
    """They were in a call that failed, so each is sent alone."""


class _RelayedCall(NamedTuple):
    source: _SourceState
    messages: list[Message]
    task: asyncio.Task[CallOutcome]
    started_at: float


class MessageRelay:
    """It has at most one call open, and remembers at most one batch for each source of messages.

    It releases the worker's turn while that call is slow. Otherwise an actor that changes its subscription during a
    delivery would wait for the worker, which waits for the actor.
    """

    def __init__(self, start_call: Callable[[list[Message]], asyncio.Task[CallOutcome]]) -> None:
        self._start_call = start_call
        self._open_call: _RelayedCall | None = None
        self._sources: dict[str | None, _SourceState] = {}

    async def relay_message(self, message: Message, offer: Offer) -> None:
        """Return once the actor has handled `message`. Raises its call's error, or `HandlerPendingError`."""
        source = self._sources.setdefault(offer.token, _SourceState())
        while message not in source.outcomes:
            if not self._open_call:
                messages = _select_batch(message, offer, source)
                self._open_call = _RelayedCall(source, messages, self._start_call(messages), get_time())
            await _wait_for_call(call := self._open_call)
            self._open_call = None
            _record_outcome(call)
        if error := source.outcomes.pop(message):
            raise error
        source.isolated_messages.discard(message)

    def retain_routes(self, has_route: Callable[[str], bool]) -> None:
        self._sources = {token: each for token, each in self._sources.items() if token is None or has_route(token)}


def _select_batch(message: Message, offer: Offer, source: _SourceState) -> list[Message]:
    if message in source.isolated_messages:
        return [message]
    following = list(dropwhile(lambda each: each != message, offer.messages))[1:]
    return [message, *(each for each in following if not has_expired(each))]


async def _wait_for_call(call: _RelayedCall) -> None:
    elapsed_seconds = get_time() - call.started_at
    await asyncio.wait([call.task], timeout=min(max(elapsed_seconds, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS))
    if not call.task.done():
        raise HandlerPendingError


def _record_outcome(call: _RelayedCall) -> None:
    """A batch that fails counts against no message, since any of them may be the cause."""
    source, messages, error = call.source, call.messages, call.task.result()
    if isinstance(error, SubscriberCallError) and messages[0] not in source.isolated_messages:
        source.isolated_messages = set(messages)
        if len(messages) > 1:
            return
    source.outcomes = dict.fromkeys(messages[:1] if error else messages, error)
