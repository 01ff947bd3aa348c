"""Tests the order and the filters of the worker list, with workers from both the roster and the kit's index."""

from hypothesis import given
from hypothesis import strategies as st

from dapr_keepalive.core.model import Backlog, Limits, Outcome, State, WorkerId
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.status.search import query_workers
from dapr_keepalive.core.status.stopped import StoppedEntry, StoppedWorkers
from dapr_keepalive.core.status.values import WorkerQuery
from tests.rig.fakes import RAISED

IDS = st.text("abA", min_size=1, max_size=3)
OUTCOMES = st.sampled_from(
    [
        RAISED,
        Outcome(State.BEHIND, backlog=Backlog(5, 99, 0)),
        Outcome(State.LISTENING, backlog=Backlog(0, 0, 2)),
        Outcome(State.LISTENING),
        Outcome(State.STOPPED),
    ]
)
ENTRIES = st.builds(StoppedEntry, st.booleans(), st.integers(0, 1), st.integers(0, 1))


def create_fleet(outcomes, entries):
    scheduler, stopped = Scheduler(Limits()), StoppedWorkers()
    scheduler.add_type("T").add_workers(list(outcomes), 0)
    for actor_id, outcome in outcomes.items():
        scheduler.request_touch(WorkerId("T", actor_id), 0)
        scheduler.run_due_work(0)
        scheduler.finish_touch(scheduler.start_next_touch(0), outcome, 0)
    stopped.begin_read("T")
    stopped.finish_read("T", dict(entries))
    return scheduler, stopped


@given(
    st.dictionaries(IDS, OUTCOMES, max_size=8),
    st.dictionaries(IDS, ENTRIES, max_size=8),
    IDS | st.just(""),
    st.booleans(),
)
def test_each_match_is_listed_once_with_the_best_first_on_any_page_size(outcomes, entries, text, only_failed):
    scheduler, stopped = create_fleet(outcomes, entries)
    states = dict.fromkeys(entries, State.STOPPED) | {name: outcome.state for name, outcome in outcomes.items()}

    def has_failed_messages(name):
        source = entries.get(name) if states[name] is State.STOPPED else outcomes[name].backlog
        return bool(source and source.failed)

    def get_rank(name):
        is_urgent = states[name] in (State.FAILING, State.BEHIND)
        if name.lower() == text.lower():
            return 0, name != text
        return (1, states[name] is State.BEHIND) if is_urgent else (2, not has_failed_messages(name))

    def list_page(offset, limit):
        query = WorkerQuery(search=text, offset=offset, limit=limit, ignore_case=True, failed_messages=only_failed)
        return query_workers(scheduler, stopped, query, 0)

    expected_ids = [
        name for name in states if text.lower() in name.lower() and has_failed_messages(name) >= only_failed
    ]
    page = list_page(0, 100)
    listed_ids = [worker.id for worker in page.workers]
    assert sorted(listed_ids) == sorted(expected_ids) and page.total == len(expected_ids)
    assert all(worker.state is states[worker.id] for worker in page.workers)
    assert listed_ids == sorted(listed_ids, key=get_rank)
    assert [worker.id for offset in range(0, 18, 3) for worker in list_page(offset, 3).workers] == listed_ids


def test_a_change_during_a_read_of_the_index_is_not_undone_by_that_read():
    _, stopped = create_fleet({}, {"started": StoppedEntry()})
    stopped.begin_read("T")
    stopped.set_entry(WorkerId("T", "started"), None)
    stopped.set_entry(WorkerId("T", "paused"), StoppedEntry(paused=True))
    stopped.finish_read("T", {"started": StoppedEntry(), "other": StoppedEntry()})
    assert stopped.get_entries("T") == {"paused": StoppedEntry(paused=True), "other": StoppedEntry()}
