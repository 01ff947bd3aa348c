"""Tests the scheduler's invariants under any order of loads, sweeps, hints, outcomes and clock advances."""

import random
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dapr_keepalive.core.model import Backlog, Hint, Limits, Outcome, Reason, State, WorkerId, create_failure
from dapr_keepalive.core.roster.classify import Rules
from dapr_keepalive.core.roster.load import RosterLoad
from dapr_keepalive.core.schedule import health
from dapr_keepalive.core.schedule.events import CancelTouch, SweepFinished, TouchCompleted, TypeParked, TypeUnparked
from dapr_keepalive.core.schedule.latency import MIN_SLOW_SECONDS
from dapr_keepalive.core.schedule.probes import ProbeRotation
from dapr_keepalive.core.schedule.queue import TouchTrigger
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.status.incidents import IncidentTracker
from dapr_keepalive.core.status.search import query_workers
from dapr_keepalive.core.status.stopped import StoppedWorkers
from dapr_keepalive.core.status.totals import Totals
from dapr_keepalive.core.status.values import WorkerQuery
from dapr_keepalive.core.status.views import build_status
from tests.rig.fakes import APP_DOWN, RAISED, REACHED, UNSERVED, create_keyed_batch, create_running_records

WORKERS = [WorkerId(actor_type, str(number)) for actor_type in "AB" for number in range(4)]
OUTCOMES = [
    REACHED,
    RAISED,
    APP_DOWN,
    UNSERVED,
    create_failure(Reason.BAD_ID, "no"),
    create_failure(Reason.NOT_LISTENING, "no", host="h1"),
    Outcome(State.LISTENING, host="h1"),
    Outcome(State.LISTENING, host="h2", healed=True),
    Outcome(State.STOPPED),
    Outcome(State.BEHIND, backlog=Backlog(9, 99, 1), attention_ids=("0", "1", "9")),
]
OUTCOMES_WITH_HOST = [outcome for outcome in OUTCOMES if outcome.host]
workers = st.sampled_from(WORKERS)
path_counts = Counter()
"""This counts how often the runs took each rare code path."""


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        max_in_flight=st.integers(1, 5),
        max_per_second=st.sampled_from([None, 3]),
        worker_count=st.sampled_from([4, 8, 0]),
    )
    def initialize_scheduler(self, max_in_flight, max_per_second, worker_count):
        random.seed(0)
        self.incidents = IncidentTracker(0)
        limits = Limits(interval=60, max_in_flight=max_in_flight, max_per_second=max_per_second)
        self.scheduler = Scheduler(limits, self.incidents.record_outcome)
        self.rotation = ProbeRotation(self.scheduler)
        self.now = 1.0
        self.roster, self.open_touches, self.requested_workers = set(), {}, set()
        self.last_started_at, self.start_times, self.sweeps = {}, [], {}
        self.host_by_worker, self.replied_at, self.lost_worker_at, self.departed_at = {}, {}, {}, {}
        self.load_roster(dict.fromkeys(WORKERS[:worker_count], True), None, False)

    def dispatch_until_idle(self):
        """Start due Touches and handle events, as the dispatcher does, until the scheduler is idle."""
        scheduler = self.scheduler
        for _ in range(100):
            scheduler.run_due_work(self.now)
            while touch := scheduler.start_next_touch(self.now):
                assert touch.worker in self.roster, "a worker outside the roster is Touched"
                assert touch.worker not in self.open_touches, "a worker has two Touches open"
                if scheduler.types[touch.worker.actor_type].health.parked_outcome:
                    assert touch.ticket.trigger is TouchTrigger.TRIAL, "a parked type gets more than trials"
                self.open_touches[touch.worker] = touch
                self.last_started_at[touch.worker] = self.now
                self.start_times.append(self.now)
            events = list(scheduler.drain_events())
            for event in events:
                self.handle_event(event)
            if not events and scheduler.compute_next_deadline() > self.now:
                return
        raise AssertionError("the scheduler is not idle after 100 iterations")

    def handle_event(self, event):
        match event:
            case CancelTouch(touch):
                assert touch.is_overdue
                path_counts[self.get_cancellation_reason(touch)] += 1
                self.scheduler.finish_touch(self.open_touches.pop(touch.worker), None, self.now)
            case TypeParked(_, _, outcome):
                path_counts["parked as unserved" if outcome.is_unserved else "parked by consecutive failures"] += 1
            case TypeUnparked():
                path_counts["unparked"] += 1
            case TouchCompleted(worker, _):
                self.requested_workers.discard(worker)
            case SweepFinished(sweep, report) if sweep in self.sweeps:
                started_at, initial_workers, remaining_workers = self.sweeps.pop(sweep)
                assert (
                    len(remaining_workers) <= report.workers == report.touched + report.failed <= len(initial_workers)
                )
                failed = [WorkerId(each.actor_type, each.id) for each in report.failures]
                assert len(set(failed)) == len(failed) == report.failed and set(failed) <= initial_workers
                assert all(
                    self.last_started_at.get(worker, 0) >= started_at for worker in remaining_workers - set(failed)
                )

    def get_cancellation_reason(self, touch):
        if self.now >= touch.started + 60:
            return "cancelled after an interval"
        host = touch.worker.actor_type, self.host_by_worker.get(touch.worker)
        if host[1]:
            assert self.replied_at[host] <= touch.started, "the host has replied since the cancelled Touch started"
            if self.lost_worker_at.get(host, 0) > touch.started:
                return "cancelled after its host lost a worker"
        assert 0 <= self.departed_at[host[0]] - touch.started <= 15, "a Touch is cancelled without a departure hint"
        return "cancelled after a departure"

    @rule(
        is_running_by_worker=st.dictionaries(workers, st.booleans()),
        error=st.sampled_from([None, None, "down"]),
        starts_sweep=st.booleans(),
    )
    def load_roster(self, is_running_by_worker, error, starts_sweep):
        load = RosterLoad(self.scheduler, Rules())
        for worker, is_running in is_running_by_worker.items():
            records = create_running_records(
                worker.id, actor_type=worker.actor_type, status="running" if is_running else "off"
            )
            load.apply_batch(create_keyed_batch(records), self.now)
        if not error:
            list(load.prune_absent_workers(self.now))
        load.finish_summary(error)
        self.roster = {
            worker for worker in WORKERS if is_running_by_worker.get(worker, bool(error) and worker in self.roster)
        }
        self.host_by_worker = {worker: host for worker, host in self.host_by_worker.items() if worker in self.roster}
        for _, _, remaining_workers in self.sweeps.values():
            remaining_workers &= self.roster
        self.scheduler.record_load(self.now, self.now, is_complete=not error)
        self.start_sweep() if starts_sweep else self.dispatch_until_idle()

    @rule()
    def start_sweep(self):
        self.sweeps[self.scheduler.start_sweep("poke", self.now, self.now)] = (
            self.now,
            set(self.roster),
            set(self.roster),
        )
        self.dispatch_until_idle()

    @rule(actor_type=st.sampled_from([None, "A"]), host=st.sampled_from([None, "h1"]), is_departure=st.booleans())
    def add_hint(self, actor_type, host, is_departure):
        if is_departure:
            self.departed_at |= dict.fromkeys(actor_type or "AB", self.now)
        self.scheduler.add_hint(Hint("test", actor_type, host, is_departure), self.now)
        self.dispatch_until_idle()

    @rule(worker=workers)
    def request_touch(self, worker):
        self.requested_workers.add(worker)
        self.scheduler.request_touch(worker, self.now)
        self.dispatch_until_idle()

    @rule()
    def send_probes(self):
        for probe in self.rotation.select_probes():
            assert probe.worker in self.roster
            self.request_touch(probe.worker)

    @precondition(lambda self: self.open_touches)
    @rule(index=st.integers(0, 7), outcome=st.sampled_from(OUTCOMES))
    def finish_touch(self, index, outcome):
        self.now += 0.001
        self.dispatch_until_idle()
        if not self.open_touches:
            return
        worker = list(self.open_touches)[index % len(self.open_touches)]
        if worker in self.roster and (outcome.host or not outcome.reason):
            if self.host_by_worker.get(worker) != outcome.host:
                self.lost_worker_at[worker.actor_type, self.host_by_worker.get(worker)] = self.now
            self.host_by_worker[worker], self.replied_at[worker.actor_type, outcome.host] = outcome.host, self.now
        elif outcome.reason in (Reason.ACTOR_ERROR, Reason.BAD_ID):
            self.host_by_worker.pop(worker, None)
        self.scheduler.finish_touch(self.open_touches.pop(worker), outcome, self.now)
        self.dispatch_until_idle()

    @rule(outcome=st.sampled_from(OUTCOMES), left_open_count=st.integers(0, 1))
    def finish_open_touches(self, outcome, left_open_count):
        for _ in range(8):
            if len(self.open_touches) > left_open_count:
                self.finish_touch(left_open_count, outcome)

    @rule(old_outcome=st.sampled_from(OUTCOMES_WITH_HOST), new_outcome=st.sampled_from(OUTCOMES_WITH_HOST))
    def move_all_but_one(self, old_outcome, new_outcome):
        for outcome, left_open_count in ((old_outcome, 0), (new_outcome, 1)):
            self.start_sweep()
            self.finish_open_touches(outcome, left_open_count)
        self.advance_time(11)

    @rule(seconds=st.sampled_from([0.1, 1, 5, 11, 61]))
    def advance_time(self, seconds):
        self.now += seconds
        self.dispatch_until_idle()

    @invariant()
    def check_limits(self):
        limits = self.scheduler.limits
        ages = [self.now - touch.started for touch in self.open_touches.values()]
        assert sum(age < MIN_SLOW_SECONDS for age in ages) <= limits.max_in_flight
        assert sum(map(self.scheduler.touches.count_slots, "AB")) <= limits.max_in_flight
        assert sum(start > self.now - 1 for start in self.start_times) <= (
            limits.max_per_second or len(self.start_times)
        )

    @invariant()
    def check_status_matches_roster(self):
        listed = query_workers(self.scheduler, StoppedWorkers(), WorkerQuery(), self.now).workers
        assert {WorkerId(each.actor_type, each.id) for each in listed} == self.roster
        assert (
            build_status(self.scheduler, StoppedWorkers(), None, Totals(), self.incidents, self.now).count_workers(
                *State
            )
            == len(listed)
            == len(self.roster)
        )
        assert all((each.state is State.FAILING) == bool(each.trouble) for each in listed)

    @invariant()
    def check_incident_bounds(self):
        list(self.incidents.pop_ended_incidents(self.now))
        assert all(
            each.workers > 0 and 0 <= each.deaf_seconds <= self.now for each in self.incidents.list_recent(self.now)
        )

    def teardown(self):
        """Check that once Touches succeed, every sweep and request completes and every worker is reached."""
        for _ in range(400 if hasattr(self, "scheduler") else 0):
            while self.open_touches:
                self.finish_touch(0, REACHED)
            if self.scheduler.compute_next_deadline() == float("inf"):
                assert not self.sweeps and not self.requested_workers and not self.scheduler.sweeps
                listed = query_workers(self.scheduler, StoppedWorkers(), WorkerQuery(), self.now).workers
                assert all(each.state is not State.PENDING for each in listed)
                assert all(each.trouble.reason is Reason.BAD_ID for each in listed if each.trouble)
                return
            self.now = self.scheduler.compute_next_deadline()
            self.dispatch_until_idle()
        assert not hasattr(self, "scheduler"), "the scheduler still has work after 400 deadlines"


def test_the_invariants_hold_in_any_order_of_events(monkeypatch):
    # The lower threshold lets consecutive failures park a type of four workers.
    monkeypatch.setattr(health, "PARK_FAILURE_THRESHOLD", 2)
    run_state_machine_as_test(SchedulerMachine, settings=settings(max_examples=200, stateful_step_count=40))
    assert len(path_counts) == 6, path_counts
