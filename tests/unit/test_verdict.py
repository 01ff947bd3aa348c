"""The verdict claims no more than the Touches have shown."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dapr_keepalive.core.model import Contact, Limits, State
from dapr_keepalive.core.roster.load import LoadSummary
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.status.incidents import IncidentTracker
from dapr_keepalive.core.status.stopped import StoppedWorkers
from dapr_keepalive.core.status.totals import Totals
from dapr_keepalive.core.status.values import RosterStatus, TypeStatus
from dapr_keepalive.core.status.views import build_status
from dapr_keepalive.web.verdict import compute_verdict
from tests.rig.fakes import RAISED


def create_status(**counts):
    type_status = TypeStatus("T", sum(counts.values()), {state: counts.get(state, 0) for state in State}, 0, None)
    empty_status = build_status(
        Scheduler(Limits()),
        StoppedWorkers(),
        RosterStatus("workers.json", 1, 0, LoadSummary()),
        Totals(),
        IncidentTracker(0),
        0,
    )
    return replace(empty_status, types=[type_status], contact=Contact(ok=True))


@pytest.mark.parametrize(
    ("counts", "level", "headline"),
    [
        ({"listening": 1}, "good", "1 worker listening, none failing"),
        ({"listening": 999, "reached": 1}, "good", "1,000 workers reached, none failing"),
        ({"listening": 2, "stopped": 1}, "good", "2 workers listening, none failing"),
        ({"stopped": 2}, "unsure", "Every worker in the roster says that it is stopped"),
        ({"listening": 2, "pending": 1}, "unsure", "1 of 3 workers not Touched yet"),
        ({"pending": 2, "failing": 1}, "bad", "1 of 3 workers may be deaf"),
        ({"listening": 2, "behind": 1}, "bad", "1 of 3 workers behind"),
        ({}, "unsure", "The roster has no running workers"),
    ],
)
def test_the_headline_follows_the_most_urgent_state(counts, level, headline):
    verdict = compute_verdict(create_status(**counts))
    assert (verdict.level, verdict.headline) == (level, headline)


@pytest.mark.parametrize(
    ("overrides", "level", "expected_text"),
    [
        ({"contact": Contact()}, "bad", "No contact"),
        ({"roster": RosterStatus("r", None, 0, None)}, "unsure", "Reading the roster"),
        ({"roster": RosterStatus("r", None, 1, LoadSummary(error="gone", failed=True))}, "bad", "never been read"),
        ({"roster": RosterStatus("r", 9, 0, LoadSummary(doubts=["a zero is left out"]))}, "unsure", "may not fit"),
        ({"roster": RosterStatus("r", 9, 1, LoadSummary(error="gone", failed=True))}, "unsure", "stale"),
        ({"oldest_touch_age_seconds": 1201}, "unsure", "two intervals"),
        ({"roster": RosterStatus("r", 20, 0, LoadSummary(), slow=True)}, "unsure", "slow to answer"),
        ({"signals": {"placement": "no answer"}}, "unsure", "placement signal is broken"),
        ({"types": [replace(create_status(listening=3).types[0], healing=True)]}, "unsure", "may have been lost"),
        ({"types": [replace(create_status(listening=3).types[0], messages_failed=2)]}, "unsure", "2 failed messages"),
    ],
)
def test_earlier_successful_touches_do_not_hide_a_current_problem(overrides, level, expected_text):
    verdict = compute_verdict(replace(create_status(listening=3), **overrides))
    assert verdict.level == level and expected_text in verdict.headline


@given(st.dictionaries(st.sampled_from([state.value for state in State]), st.integers(1, 3)))
def test_the_verdict_reports_listening_only_if_every_running_worker_replied_listening(counts):
    verdict = compute_verdict(create_status(**counts))
    assert ("listening" in verdict.headline + verdict.detail) == (counts.keys() - {"stopped"} == {"listening"})


def test_the_verdict_lists_every_current_problem():
    roster = RosterStatus("r", 9, 1, LoadSummary(error="the store refused the connection", failed=True))
    verdict = compute_verdict(
        replace(create_status(listening=2, failing=1), roster=roster, signals={"placement": "no leader"})
    )
    assert (verdict.level, verdict.headline) == ("bad", "1 of 3 workers may be deaf")
    assert "the store refused the connection" in verdict.detail and "no leader" in verdict.detail


def test_a_good_verdict_states_what_the_signals_cannot_detect():
    assert (
        compute_verdict(replace(create_status(listening=3), blind_spot="Joins go unseen.")).detail == "Joins go unseen."
    )


def test_the_timeline_has_no_event_before_the_start_of_the_service():
    totals = Totals(started_at=50)
    totals.record_touch(RAISED, 55, was_failing=False)
    assert [minute.failed for minute in totals.get_timeline(65)[-2:]] == [0, 1]
