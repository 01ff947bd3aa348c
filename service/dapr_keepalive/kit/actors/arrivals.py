"""Records whether the current HTTP request has reached a worker."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Arrival:
    has_reached_worker: bool = False


current_arrival: ContextVar[Arrival | None] = ContextVar("current_arrival", default=None)


def record_arrival() -> None:
    if arrival := current_arrival.get():
        arrival.has_reached_worker = True
