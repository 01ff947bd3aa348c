"""Defines the interfaces through which the keeper reads rosters, sends Touches and receives hints."""

from collections.abc import AsyncGenerator
from typing import Protocol

from dapr_keepalive.core.model import Hint, Outcome, RosterOrigin, WorkerId
from dapr_keepalive.core.roster.records import Batch

STALL_TIMEOUT_SECONDS = 25.0
"""A load that yields nothing for this long has failed. It is less than the shortest interval."""

REPLY_TIMEOUT_SECONDS = STALL_TIMEOUT_SECONDS - 5
"""A source waits this long for one reply, so that it can report the cause before the whole load times out."""


class Source(Protocol):
    name: str
    """The location of the roster, with secrets redacted."""
    advice_when_empty: str
    """What the operator should check if the source has no records."""
    origin: RosterOrigin

    def read_batches(self) -> AsyncGenerator[Batch]:
        """Yield every record. Raise `RosterError` if the roster cannot be read to its end."""


class Toucher(Protocol):
    async def touch_worker(self, worker: WorkerId) -> Outcome:
        """Return the outcome, even of a failure. The call has no timeout, and is aborted only by cancellation."""


class Signal(Protocol):
    name: str

    def iter_hints(self) -> AsyncGenerator[Hint | None]:
        """Yield hints, and None whenever the signal works but has no hint. Raise `SignalError` if it fails."""
