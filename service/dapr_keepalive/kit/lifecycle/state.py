"""The states of a worker on one host, and the transitions between them."""

from enum import Enum, auto
from itertools import count


class LifecycleState(Enum):
    UNVERIFIED = auto()
    """The actor may be, or may have been, on another host. It keeps its subscriptions, but handles nothing."""
    RUNNING = auto()
    STOPPED = auto()
    HANDING_OFF = auto()
    """The worker listens on another host, which receives this host's messages until the subscriptions have closed."""
    CLOSED = auto()


class LifecycleEvent(Enum):
    RECONCILED_RUNNING = auto()
    RECONCILED_STOPPED = auto()
    RECONCILED_STALE = auto()
    """A call has reached the actor here, but the ownership was invalidated again before it was reconciled."""
    INVALIDATED = auto()
    """The actor was deactivated, a stream ended, a write was fenced, or the sidecar disconnected."""
    MOVED = auto()
    """Another host has answered for the actor."""
    CLOSED = auto()


_State, _Event = LifecycleState, LifecycleEvent
_VERIFIED_STATES = (_State.RUNNING, _State.STOPPED)
_OPEN_STATES = (_State.UNVERIFIED, *_VERIFIED_STATES, _State.HANDING_OFF)

TRANSITIONS: dict[LifecycleEvent, dict[LifecycleState, LifecycleState]] = {
    _Event.RECONCILED_RUNNING: dict.fromkeys(_OPEN_STATES, _State.RUNNING),
    _Event.RECONCILED_STOPPED: dict.fromkeys(_OPEN_STATES, _State.STOPPED),
    _Event.RECONCILED_STALE: dict.fromkeys(_OPEN_STATES, _State.UNVERIFIED),
    _Event.INVALIDATED: {
        **dict.fromkeys((_State.UNVERIFIED, *_VERIFIED_STATES), _State.UNVERIFIED),
        _State.HANDING_OFF: _State.HANDING_OFF,
        _State.CLOSED: _State.CLOSED,
    },
    _Event.MOVED: dict.fromkeys((_State.UNVERIFIED, _State.RUNNING), _State.HANDING_OFF),
    _Event.CLOSED: dict.fromkeys(LifecycleState, _State.CLOSED),
}

_generations = count()


class InvalidTransitionError(RuntimeError):
    pass


class Lifecycle:
    """`generation` changes whenever the actor may have been elsewhere. No two lifecycles ever share a value of it."""

    def __init__(self) -> None:
        self._state = LifecycleState.UNVERIFIED
        self._generation = next(_generations)

    @property
    def state(self) -> LifecycleState:
        return self._state

    @property
    def generation(self) -> int:
        return self._generation

    @property
    def is_verified(self) -> bool:
        return self._state in _VERIFIED_STATES

    def apply_event(self, event: LifecycleEvent) -> None:
        if (state := TRANSITIONS[event].get(self._state)) is None:
            raise InvalidTransitionError(f"{event.name} is not allowed in the state {self._state.name}")
        self._state = state
        if not self.is_verified:
            self._generation = next(_generations)
