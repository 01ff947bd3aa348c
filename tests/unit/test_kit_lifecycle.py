"""The states of a worker on one host."""

import pytest

from dapr_keepalive.kit.lifecycle.state import InvalidTransitionError, Lifecycle, LifecycleEvent, LifecycleState

RUNNING, STOPPED = LifecycleEvent.RECONCILED_RUNNING, LifecycleEvent.RECONCILED_STOPPED
INVALIDATED, MOVED, CLOSED = LifecycleEvent.INVALIDATED, LifecycleEvent.MOVED, LifecycleEvent.CLOSED


def create_lifecycle(*events):
    lifecycle = Lifecycle()
    for event in events:
        lifecycle.apply_event(event)
    return lifecycle


@pytest.mark.parametrize(
    ("events", "expected_state"),
    [
        ([], LifecycleState.UNVERIFIED),
        ([RUNNING, STOPPED], LifecycleState.STOPPED),
        ([STOPPED, INVALIDATED], LifecycleState.UNVERIFIED),
        ([RUNNING, MOVED, INVALIDATED], LifecycleState.HANDING_OFF),
        ([MOVED, RUNNING], LifecycleState.RUNNING),
        ([MOVED, CLOSED, INVALIDATED], LifecycleState.CLOSED),
    ],
)
def test_events_lead_to_the_expected_state(events, expected_state):
    assert create_lifecycle(*events).state is expected_state


@pytest.mark.parametrize(("first", "second"), [(CLOSED, RUNNING), (CLOSED, MOVED), (STOPPED, MOVED), (MOVED, MOVED)])
def test_an_event_that_a_state_does_not_allow_raises(first, second):
    with pytest.raises(InvalidTransitionError, match=second.name):
        create_lifecycle(first, second)


def test_the_generation_changes_only_when_the_actor_may_have_been_elsewhere():
    lifecycle, generations = Lifecycle(), []
    for event in (RUNNING, STOPPED, INVALIDATED, RUNNING):
        generations.append(lifecycle.generation)
        lifecycle.apply_event(event)
    assert generations[0] == generations[1] == generations[2] != generations[3] == lifecycle.generation
    assert Lifecycle().generation not in generations
