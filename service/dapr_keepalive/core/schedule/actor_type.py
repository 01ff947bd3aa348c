"""Applies each hint and each outcome to one actor type's workers and sweeps."""

import math
from collections.abc import Callable, Iterator

from dapr_keepalive.core.model import (
    PERMANENT_REASONS,
    SLOW_SECONDS,
    UNREACHABLE_REASONS,
    Hint,
    Outcome,
    Reason,
    RosterOrigin,
    State,
    TouchResult,
    WorkerId,
)
from dapr_keepalive.core.pacing import TokenBucket
from dapr_keepalive.core.schedule.backlogs import Backlogs
from dapr_keepalive.core.schedule.events import Event, TouchCompleted, TypeParked, TypeUnparked, WorkerChanged
from dapr_keepalive.core.schedule.health import TypeHealth
from dapr_keepalive.core.schedule.hosts import HostTracker
from dapr_keepalive.core.schedule.latency import TouchLatency
from dapr_keepalive.core.schedule.open_touches import OpenTouch, OpenTouches
from dapr_keepalive.core.schedule.queue import Ticket, TouchQueue, TouchTrigger
from dapr_keepalive.core.schedule.record_audit import RecordAudit
from dapr_keepalive.core.schedule.sweeps import Sweep, SweepTracker
from dapr_keepalive.core.schedule.table import WorkerTable

RECOVERY_TRIGGER = "recovery"
_ACTOR_REPLY_REASONS = (Reason.ACTOR_ERROR, Reason.NOT_LISTENING, Reason.NO_RECORD)


class ActorType:
    """This class is the only writer of its table, queue, health, hosts and backlogs, and keeps them consistent.

    While the type is parked it starts only trial Touches, and every sweep counts all its workers as failed.
    """

    def __init__(
        self,
        name: str,
        interval: float,
        origin: RosterOrigin,
        touches: OpenTouches,
        sweeps: SweepTracker,
        emit_event: Callable[[Event], None],
    ) -> None:
        self.name = name
        self.table = WorkerTable()
        self.queue = TouchQueue(self.table)
        self.health = TypeHealth(self.table, interval)
        self.hosts = HostTracker(self.table)
        self.backlogs = Backlogs()
        self.audit = RecordAudit(self.table, self.health, origin)
        self.last_started_at = -math.inf
        self.resembles_kit: bool | None = None
        """It is from the latest reply, and None before the first."""
        self._latency = TouchLatency()
        self._touches = touches
        self._sweeps = sweeps
        self._emit_event = emit_event
        self._pending_hint: Hint | None = None
        self._hint_tokens = TokenBucket()
        self._swept_at = -math.inf

    def get_last_success(self, row: int) -> float | None:
        failing = self.health.failing.get(self.table.get_id(row))
        was_reached = failing.was_reached if failing else self.table.get_state(row) is not State.PENDING
        return self.table.get_since(row) if was_reached else None

    @property
    def is_idle(self) -> bool:
        """Whether no sweep of the type is pending or running, and every worker is reachable."""
        is_busy = self._pending_hint or self._sweeps.is_waiting_for(self.name) or self.health.trial_at < math.inf
        return not (is_busy and self.table)

    # The roster

    def add_workers(self, ids: list[str], now: float) -> list[int]:
        """Add new workers, and return their rows."""
        self.queue.register_rows(rows := self.table.add_workers(ids, now))
        return rows

    def remove_worker(self, row: int, now: float) -> None:
        actor_id = self.table.get_id(row)
        self._resolve_waiters(WorkerId(self.name, actor_id), None, now)
        self.health.remove_worker(actor_id)
        self.backlogs.remove_worker(actor_id)
        self.audit.remove_worker(actor_id)
        self.table.remove_row(row)

    def record_absence(self, row: int, now: float, *, is_record_lost: bool) -> None:
        """Remove a worker that a complete load did not contain, or Touch it to find out whether it was stopped."""
        is_new = (actor_id := self.table.get_id(row)) not in self.audit.unlisted_ids
        if not self.audit.record_absence(row, now, is_record_lost=is_record_lost):
            self.remove_worker(row, now)
        elif is_new:
            self.queue.enqueue_worker(actor_id)

    def enqueue_rechecks(self, load_started_at: float) -> None:
        for actor_id in self.audit.select_rechecks(load_started_at):
            self.queue.enqueue_worker(actor_id)

    def enqueue_pending_workers(self) -> None:
        if self.table.count_state(State.PENDING):
            self.queue.start_scan()

    # Requesting Touches

    def join_sweep(self, sweep: Sweep, now: float) -> None:
        """Add every worker to `sweep`, which also clears the pending hint."""
        hint, self._pending_hint, self._swept_at = self._pending_hint, None, now
        if not self.table:
            return
        generation = self.queue.enqueue_all(first_host=hint.host if hint else None)
        self._sweeps.add_share(sweep, self.name, generation, len(self.table), now)
        if self.health.parked_outcome:
            self._sweeps.fail_waiting_workers(self.name, self.health.parked_outcome, self._iter_waiting_ids)
        for worker, touch in self._touches.overdue.items():
            if worker.actor_type == self.name and worker.id in self.health.failing:
                self._resolve_waiters(worker, self._touches.create_timeout_result(touch, now), now)

    def add_hint(self, hint: Hint, now: float) -> None:
        if hint.is_departure:
            self.hosts.record_departure(now)
        is_covered = hint.seen_at is not None and hint.seen_at < self._swept_at
        if not is_covered and not self.health.parked_outcome and (self._pending_hint is None or hint.host):
            self._pending_hint = hint

    @property
    def has_pending_hint(self) -> bool:
        return self._pending_hint is not None

    @property
    def hint_due_at(self) -> float:
        return self._hint_tokens.ready_at if self._pending_hint else math.inf

    def consume_hint_token(self, now: float) -> str:
        """Consume a token for the pending hint. Return the hint's signal, which becomes the sweep's trigger."""
        assert self._pending_hint
        self._hint_tokens.consume_token(now, self._sweeps.get_last_duration(self.name))
        return self._pending_hint.signal

    def request_touch(self, actor_id: str) -> None:
        self.queue.enqueue_worker(actor_id, is_requested=True)

    @property
    def next_retry_at(self) -> float:
        return min(self.health.next_retry_at, self.backlogs.next_recheck_at)

    def enqueue_retries(self, now: float) -> None:
        for actor_id in (*self.health.pop_due_ids(now), *self.backlogs.pop_due_ids(now)):
            self.queue.enqueue_worker(actor_id)

    # Starting Touches

    def start_next_touch(self, now: float) -> OpenTouch | None:
        is_healthy = not (self.health.failing or self.health.parked_outcome)
        if is_healthy:
            ticket = self.queue.dequeue_next(None, include_suspects=True)
        else:
            ticket = self._dequeue_during_failures(now)
        if not ticket:
            return None
        self.last_started_at = now
        touch = OpenTouch(WorkerId(self.name, ticket.id), now, ticket, self._latency.success_count)
        self._touches.add_touch(touch)
        return touch

    def is_slow(self, touch: OpenTouch, now: float) -> bool:
        """Return whether `touch` is far slower than the Touches that have run concurrently with it.

        If few of those have succeeded, or none on its own host, the type or the host is slow as a whole. Its slots
        must then stay occupied, so that activations are paced.
        """
        host = self.table.find_host(touch.worker.id)
        return (
            now - touch.started >= self._latency.slow_seconds
            and self._latency.success_count - touch.successes_at_start >= self._touches.count_slots(self.name)
            and (host is None or self.hosts.get_answered_at(host) > touch.started)
        )

    @property
    def ready_at(self) -> float:
        """The earliest time at which `start_next_touch` may return a Touch, if no Touch ends first."""
        if not self.health.parked_outcome and self.queue.has_work(
            include_suspects=self._touches.has_suspect_slot(self.name)
        ):
            return -math.inf
        return self.health.trial_at if self._touches.has_trial_slot(self.name) else math.inf

    def _dequeue_during_failures(self, now: float) -> Ticket | None:
        queue, health = self.queue, self.health
        is_trial_due = health.trial_at <= now and self._touches.has_trial_slot(self.name)
        if is_trial_due and (actor_id := health.start_trial(queue.peek_requested_id(), queue.processing, now)):
            return queue.dequeue_worker(actor_id, TouchTrigger.TRIAL)
        has_suspect_slot = self._touches.has_suspect_slot(self.name)
        return (
            None if health.parked_outcome else queue.dequeue_next(self._is_suspect, include_suspects=has_suspect_slot)
        )

    def _is_suspect(self, actor_id: str) -> bool:
        if failing := self.health.failing.get(actor_id):
            return failing.outcome.reason is Reason.TIMEOUT
        return self.hosts.is_stalled(self.table.find_host(actor_id))

    # Finishing Touches

    def record_timeout(self, touch: OpenTouch, now: float) -> None:
        """Count the worker as failed in every sweep that waits for it, so that they can end. `touch` stays open."""
        result = self._touches.create_timeout_result(touch, now)
        self._report_outcome(touch, result.outcome, now)
        if (row := self.table.find_row(touch.worker.id)) is not None:
            self._resolve_waiters(touch.worker, result, now)
            self.hosts.record_timeout(self.table.get_host(row), touch.started)
            self._record_failure(touch, row, result.outcome, now)

    def finish_touch(self, touch: OpenTouch, outcome: Outcome | None, now: float) -> None:
        """Record the end of `touch`. `outcome` is None for an overdue Touch that was cancelled."""
        self._touches.remove_touch(touch)
        if outcome and not touch.is_overdue:
            self._report_outcome(touch, outcome, now)
        if not outcome:
            self.health.schedule_retry(touch.worker.id, now, is_immediate=touch.should_retry_immediately)
        elif (row := self.table.find_row(touch.worker.id)) is not None:
            if outcome.reason in (None, Reason.NOT_LISTENING, Reason.NO_RECORD):
                self._record_reply(touch, row, outcome, now)
            (self._record_failure if outcome.reason else self._record_success)(touch, row, outcome, now)
        self.queue.mark_done(touch.worker.id)

    def _record_reply(self, touch: OpenTouch, row: int, outcome: Outcome, now: float) -> None:
        table, actor_id = self.table, touch.worker.id
        self.hosts.record_answer(outcome.host, table.get_host(row), now)
        self.backlogs.record_reply(actor_id, outcome, now)
        if outcome.reason is not Reason.NO_RECORD:
            self.resembles_kit = outcome.resembles_kit
        # Two replies that name each other must not loop.
        if outcome.attention_ids and touch.ticket.trigger is not TouchTrigger.REQUEUE:
            for other_id in outcome.attention_ids:
                state = None if (other_row := table.find_row(other_id)) is None else table.get_state(other_row)
                if state not in (None, State.FAILING, State.BEHIND):
                    self.queue.enqueue_worker(other_id)

    def _report_outcome(self, touch: OpenTouch, outcome: Outcome, now: float) -> None:
        self._sweeps.record_outcome(touch.worker, touch.ticket.generations, outcome, now)
        if touch.ticket.is_requested:
            self._emit_event(TouchCompleted(touch.worker, TouchResult(outcome, touch.started, now - touch.started)))

    def _resolve_waiters(self, worker: WorkerId, result: TouchResult | None, now: float) -> None:
        """Give `result` to every sweep and request that waits for a Touch of `worker` that has not started."""
        generations, is_requested = self.queue.mark_clean(worker.id)
        self._sweeps.record_outcome(worker, generations, result.outcome if result else None, now)
        if is_requested:
            self._emit_event(TouchCompleted(worker, result))

    def _record_success(self, touch: OpenTouch, row: int, outcome: Outcome, now: float) -> None:
        self.table.record_success(
            row, outcome.state, outcome.host, was_fast=now - touch.started < SLOW_SECONDS, now=now
        )
        self._latency.record_success(now - touch.started)
        previous_failure = self.health.record_success(touch.worker.id, now)
        if self.health.parked_outcome:
            self._unpark_type(now)
        elif previous_failure:
            self._emit_event(WorkerChanged(touch.worker, outcome))
            if (
                previous_failure.outcome.reason in UNREACHABLE_REASONS
                and not touch.ticket.generations
                and not self.queue.is_dirty(row)
            ):
                # The worker's host is back, and no sweep covers the other workers that were lost with it.
                self.add_hint(Hint(RECOVERY_TRIGGER, self.name), now)
        if not self.audit.record_success(touch.worker.id, outcome):
            self.remove_worker(row, now)

    def _record_failure(self, touch: OpenTouch, row: int, outcome: Outcome, now: float) -> None:
        health, state_before = self.health, self.table.get_state(row)
        assert state_before
        is_new_failure = health.record_failure(touch.worker.id, outcome, state_before=state_before, now=now)
        # Any other failure comes from the worker's current host, which need not be its last known one.
        is_unanswered = outcome.reason is Reason.TIMEOUT or outcome.reason in UNREACHABLE_REASONS
        self.table.record_failure(row, self.table.get_host(row) if is_unanswered else outcome.host)
        if health.parked_outcome:
            if outcome.reason in UNREACHABLE_REASONS:
                health.mark_parked(outcome, now)
            elif health.parked_outcome.reason in UNREACHABLE_REASONS and outcome.reason in _ACTOR_REPLY_REASONS:
                self._unpark_type(now)
            return
        if is_new_failure and touch.ticket.trigger is TouchTrigger.SCAN and outcome.reason not in PERMANENT_REASONS:
            health.extend_streak(touch.started, now)
        if health.should_park(
            outcome, touch.started, (active.started for active in self._touches.iter_active(self.name))
        ):
            self._park_type(outcome, now)
        elif is_new_failure:
            self._emit_event(WorkerChanged(touch.worker, outcome))

    def _park_type(self, outcome: Outcome, now: float) -> None:
        self.health.mark_parked(outcome, now)
        self._pending_hint = None
        self._sweeps.fail_waiting_workers(self.name, outcome, self._iter_waiting_ids)
        self._emit_event(TypeParked(self.name, len(self.table), outcome))

    def _unpark_type(self, now: float) -> None:
        self.health.mark_unparked()
        self.queue.clear_unrequested()  # Queued workers wait for the sweep, which is rate-limited.
        self.add_hint(Hint(RECOVERY_TRIGGER, self.name), now)
        self._emit_event(TypeUnparked(self.name))

    def _iter_waiting_ids(self, generation: int) -> Iterator[str]:
        yield from (
            active.worker.id
            for active in self._touches.iter_active(self.name)
            if generation in active.ticket.generations
        )
        yield from self.queue.iter_waiting_ids(generation)
