"""Converts the scheduler's state into status values."""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

from dapr_keepalive.core.advice import ADVICE
from dapr_keepalive.core.model import Backlog, Outcome, State, WorkerId
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.status.incidents import IncidentTracker
from dapr_keepalive.core.status.stopped import StoppedEntry, StoppedWorkers
from dapr_keepalive.core.status.totals import Totals
from dapr_keepalive.core.status.values import (
    Bound,
    HostStatus,
    RosterStatus,
    Status,
    StoppedTotals,
    Trouble,
    TypeStatus,
    WorkerStatus,
)

MAX_NAMED_WORKERS = 10


def build_status(
    scheduler: Scheduler,
    stopped: StoppedWorkers,
    roster: RosterStatus,
    totals: Totals,
    incidents: IncidentTracker,
    now: float,
) -> Status:
    return Status(
        shard=str(scheduler.limits.shard),
        interval_seconds=scheduler.limits.interval,
        started=incidents.convert_to_datetime(totals.started_at),
        uptime_seconds=_compute_age(totals.started_at, now),
        roster=roster,
        types=[
            _build_type_status(name, scheduler.types.get(name), stopped, incidents, now)
            for name in list_type_names(scheduler, stopped)
        ],
        open_touches=len(scheduler.touches.active),
        overdue_touches=len(scheduler.touches.overdue),
        open_sweeps=len(scheduler.sweeps),
        oldest_touch_age_seconds=_compute_age(
            min(
                (actor_type.table.oldest_since for actor_type in scheduler.types.values() if actor_type.table),
                default=now,
            ),
            now,
        ),
        sweeps=totals.list_recent_sweeps(now),
        incidents=incidents.list_recent(now),
        timeline=totals.get_timeline(now),
        totals=totals.get_counts(),
    )


def list_type_names(scheduler: Scheduler, stopped: StoppedWorkers) -> list[str]:
    """Return the types that have any worker, sorted."""
    names = {name for name, actor_type in scheduler.types.items() if actor_type.table}
    return sorted(names.union(filter(stopped.get_entries, stopped.list_type_names())))


def list_stored_states(actor_type: ActorType, state: State) -> list[State]:
    """Return the stored states that are shown as `state`. Every worker of a parked type is shown as failing."""
    if not actor_type.health.parked_outcome:
        return [state]
    return list(State) if state is State.FAILING else []


def _compute_age(time: float, now: float) -> float:
    return round(now - time, 3)


def _build_trouble(outcome: Outcome, since: float, now: float, detail: str = "", *, has_seen_success: bool) -> Trouble:
    assert outcome.reason
    bound = None if has_seen_success else Bound.AT_LEAST
    return Trouble(outcome.reason, detail or outcome.detail, ADVICE[outcome.reason], _compute_age(since, now), bound)


def _build_type_status(
    name: str, actor_type: ActorType | None, stopped: StoppedWorkers, incidents: IncidentTracker, now: float
) -> TypeStatus:
    status = (
        _build_roster_type_status(actor_type, incidents, now)
        if actor_type
        else TypeStatus(name, 0, dict.fromkeys(State, 0), 0, None)
    )
    entries = stopped.select_current_entries(name, actor_type)
    counted_twice = len(actor_type.table.find_rows_by_id(entries.keys())) if actor_type else 0
    totals = StoppedTotals(
        workers=len(entries) + status.states[State.STOPPED] - counted_twice,
        paused=sum(map(attrgetter("paused"), entries.values())),
        messages_waiting=sum(map(attrgetter("waiting"), entries.values())),
        messages_failed=sum(map(attrgetter("failed"), entries.values())),
        problem=stopped.get_problem(name),
    )
    failed_count = status.messages_failed + totals.messages_failed
    return replace(status, messages_failed=failed_count, kit=stopped.has_kit(name), stopped=totals)


def _build_roster_type_status(actor_type: ActorType, incidents: IncidentTracker, now: float) -> TypeStatus:
    table, health, backlogs = actor_type.table, actor_type.health, actor_type.backlogs.by_id.values()
    worker_counts, tracker = {} if health.parked_outcome else actor_type.hosts.count_workers(), actor_type.hosts
    hosts = [
        HostStatus(name, worker_count, _compute_age(tracker.get_answered_at(name), now), tracker.is_stalled(name))
        for name, worker_count in sorted(worker_counts.items())
    ]
    unlisted_ids = actor_type.audit.running_unlisted_ids
    return TypeStatus(
        actor_type=actor_type.name,
        workers=len(table),
        states={state: sum(map(table.count_state, list_stored_states(actor_type, state))) for state in State},
        hosts=len(hosts),
        parked=_build_trouble(health.parked_outcome, health.parked_at, now, has_seen_success=health.has_seen_success)
        if health.parked_outcome
        else None,
        by_host=hosts,
        reasons={} if health.parked_outcome else dict(Counter(health.iter_reasons())),
        healing=actor_type.has_pending_hint or incidents.is_healing(actor_type),
        messages_waiting=sum(backlog.waiting for backlog in backlogs),
        oldest_message_seconds=max((backlog.waiting_seconds for backlog in backlogs), default=0),
        messages_failed=sum(backlog.failed for backlog in backlogs),
        unlisted_workers=len(unlisted_ids),
        unlisted_ids=unlisted_ids[:MAX_NAMED_WORKERS],
        stopped_but_listed=actor_type.audit.has_stopped_but_listed,
    )


def find_worker_status(
    scheduler: Scheduler, stopped: StoppedWorkers, worker: WorkerId, now: float
) -> WorkerStatus | None:
    actor_type = scheduler.types.get(worker.actor_type)
    row = actor_type.table.find_row(worker.id) if actor_type else None
    status = build_worker_status(actor_type, row, now) if actor_type and row is not None else None
    entry = stopped.get_entries(worker.actor_type).get(worker.id)
    if entry and (not status or status.state is State.STOPPED):
        return build_stopped_status(worker.actor_type, worker.id, entry)
    return status


def build_stopped_status(type_name: str, actor_id: str, entry: StoppedEntry) -> WorkerStatus:
    backlog = Backlog(entry.waiting, 0, entry.failed) if entry.waiting or entry.failed else None
    return WorkerStatus(type_name, actor_id, State.STOPPED, None, None, None, backlog, entry.paused)


def build_worker_status(actor_type: ActorType, row: int, now: float) -> WorkerStatus:
    actor_id, health, last_success = actor_type.table.get_id(row), actor_type.health, actor_type.get_last_success(row)
    trouble = None
    if health.parked_outcome:  # The parked outcome's own detail names another worker.
        trouble = _build_trouble(
            health.parked_outcome,
            health.parked_at,
            now,
            "its type is parked",
            has_seen_success=last_success is not None,
        )
    elif failing := health.failing.get(actor_id):
        trouble = _build_trouble(failing.outcome, failing.since, now, has_seen_success=failing.was_reached)
    host = actor_type.table.get_host(row)
    state = State.FAILING if health.parked_outcome else actor_type.table.get_state(row)
    assert state
    return WorkerStatus(
        actor_type=actor_type.name,
        id=actor_id,
        state=state,
        host=None if trouble and actor_type.hosts.is_replaced(host) else host,
        last_success_age_seconds=None if last_success is None else _compute_age(last_success, now),
        trouble=trouble,
        backlog=actor_type.backlogs.by_id.get(actor_id),
    )
