"""Assigns hints and Touch outcomes to losses, and describes each loss as an incident."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from dapr_keepalive.core.model import UNREACHABLE_REASONS, Cause, Hint, Outcome, Reason, State
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.open_touches import OpenTouch
from dapr_keepalive.core.status.loss import MEASURED_SECONDS, QUIET_SECONDS, FailedWorker, Loss
from dapr_keepalive.core.status.values import Bound, Incident

MAX_INCIDENTS = 50
MAX_NAMED_HOSTS = 10

_UNRELATED_TO_LOSS = frozenset({Reason.BAD_ID, Reason.SIDECAR, Reason.RESILIENCY})


class IncidentTracker:
    """A type has at most one *current* loss, which takes new evidence. An older one stays open for its failing workers.

    This class only reads the types, and must receive each outcome before they do.
    """

    def __init__(self, epoch: float, is_sidecar_responsive: Callable[[float], bool] = lambda _: True) -> None:
        """`epoch` is the Unix time at which the callers' clock read zero.

        `is_sidecar_responsive` says whether the service's own sidecar has answered promptly since a given time.
        """
        self._epoch = epoch
        self._is_sidecar_responsive = is_sidecar_responsive
        self._current_losses: dict[ActorType, Loss] = {}
        self._open_losses: list[Loss] = []
        self._ended_incidents: deque[Incident] = deque(maxlen=MAX_INCIDENTS)

    def record_hint(self, actor_type: ActorType, hint: Hint, now: float) -> None:
        observed_at = now if hint.seen_at is None else hint.seen_at
        is_own_stall = hint.cause is Cause.HOST_UNRESPONSIVE and not self._is_sidecar_responsive(observed_at)
        if hint.cause and not is_own_stall:
            self._get_or_begin_loss(actor_type, now).add_evidence(hint.cause, observed_at, now)
        if hint.healthy_at is not None and (loss := self._current_losses.get(actor_type)):
            loss.add_healthy_time(hint.healthy_at)

    def record_outcome(self, actor_type: ActorType, touch: OpenTouch, outcome: Outcome, now: float) -> None:
        if not (self._open_losses or outcome.reason or outcome.healed or outcome.host):
            return
        if (row := actor_type.table.find_row(actor_id := touch.worker.id)) is None:
            return
        losses = (loss for loss in self._open_losses if loss.actor_type is actor_type and actor_id in loss.failing)
        worker_loss = next(losses, None)
        if outcome.reason:
            self._record_failure(actor_type, row, touch, outcome.reason, now, is_counted=worker_loss is not None)
        elif worker_loss:
            worker = worker_loss.failing.pop(actor_id)
            if worker_loss.has_evidence:
                worker_loss.add_reply(outcome, worker.last_host, worker.last_success, now)
        else:
            self._record_success(actor_type, row, touch, outcome, now)

    def _record_failure(
        self, actor_type: ActorType, row: int, touch: OpenTouch, reason: Reason, now: float, *, is_counted: bool
    ) -> None:
        if (last_success := actor_type.get_last_success(row)) is None or reason in _UNRELATED_TO_LOSS:
            return
        if reason is Reason.TIMEOUT and not self._is_sidecar_responsive(touch.started):
            return
        failing, host = actor_type.health.failing.get(touch.worker.id), actor_type.table.get_host(row)
        is_new = not is_counted and (not failing or failing.outcome.reason in _UNRELATED_TO_LOSS)
        if is_new:
            self._get_or_begin_loss(actor_type, now).add_failure(touch.worker.id, FailedWorker(host, last_success, now))
        if reason is Reason.NO_HOST and not (failing and failing.outcome.reason is reason):
            self._get_or_begin_loss(actor_type, now).add_unreachable(host, touch.started, now)
        elif reason is Reason.TIMEOUT and is_new and host and actor_type.hosts.get_answered_at(host) <= touch.started:
            self._current_losses[actor_type].add_host_timeout(host, touch.started, now)

    def _record_success(self, actor_type: ActorType, row: int, touch: OpenTouch, outcome: Outcome, now: float) -> None:
        failing, last_host = actor_type.health.failing.get(touch.worker.id), actor_type.table.get_host(row)
        if outcome.state is State.STOPPED or (failing and failing.outcome.reason not in UNREACHABLE_REASONS):
            return  # Neither a stopped worker nor recovery from a worker's own failure is evidence of a loss.
        has_moved = last_host and outcome.host and outcome.host != last_host
        if outcome.healed or has_moved:
            last_success = actor_type.get_last_success(row)
            cause = Cause.FOUND_DEAF if last_success is None else Cause.MOVED if has_moved else Cause.DEACTIVATED
            loss = self._get_or_begin_loss(actor_type, now)
            loss.add_evidence(cause, failing.since if failing else touch.started, now)
            loss.add_reply(outcome, last_host, last_success, now)
        elif outcome.state is State.REACHED and touch.ticket.generations:
            current = self._current_losses.get(actor_type)
            if current and current.has_evidence:
                current.unverified.add_heal(now)

    def _get_or_begin_loss(self, actor_type: ActorType, now: float) -> Loss:
        if actor_type not in self._current_losses:
            self._current_losses[actor_type] = Loss(actor_type, now)
            self._open_losses.append(self._current_losses[actor_type])
        return self._current_losses[actor_type]

    def pop_ended_incidents(self, now: float) -> Iterator[Incident]:
        """Yield the incidents that have ended since the last call. Call this about once a second."""
        for actor_type, loss in list(self._current_losses.items()):
            if actor_type.is_idle and loss.last_evidence_at + QUIET_SECONDS <= now:
                loss.update_lost_hosts()
                del self._current_losses[actor_type]
        for loss in [loss for loss in self._open_losses if loss is not self._current_losses.get(loss.actor_type)]:
            for removed_id in loss.failing.keys() - loss.actor_type.health.failing.keys():
                del loss.failing[removed_id]
                loss.record_removal(now)
            if not (loss.failing and loss.cause):
                self._open_losses.remove(loss)
                if incident := self._describe_loss(loss, now):
                    self._ended_incidents.append(incident)
                    yield incident

    def is_healing(self, actor_type: ActorType) -> bool:
        loss = self._current_losses.get(actor_type)
        return loss is not None and loss.has_evidence and not actor_type.is_idle

    def list_recent(self, now: float) -> list[Incident]:
        for loss in self._current_losses.values():
            loss.update_lost_hosts()
        still_open = filter(None, (self._describe_loss(loss, now) for loss in self._open_losses[-MAX_INCIDENTS:]))
        return sorted([*still_open, *self._ended_incidents], key=lambda incident: incident.began, reverse=True)

    def convert_to_datetime(self, time: float) -> datetime:
        return datetime.fromtimestamp(round(self._epoch + time, 3), UTC)

    def _describe_loss(self, loss: Loss, now: float) -> Incident | None:
        """Return None if the loss has no cause, or no worker is known or suspected to have been lost."""
        actor_type, groups = loss.actor_type, loss.get_lost_groups()
        heal_times = sum((group.heal_times for group in groups), Counter[float]())
        affected_count = heal_times.total() + len(loss.failing) + loss.removed_count
        if not (affected_count and (cause := loss.cause)):
            return None
        is_current = loss is self._current_losses.get(actor_type)
        type_size = len(actor_type.table) + loss.removed_count or affected_count
        parked_count = len(actor_type.table) if is_current and actor_type.health.parked_outcome else 0
        failing_count = max(parked_count, len(loss.failing))
        # A worker with an empty reply is counted once for each sweep.
        healed_count = max(0, min(heal_times.total(), type_size - failing_count - loss.removed_count))

        healthy_at = loss.find_last_healthy_time()
        began_at = loss.first_evidence_at if healthy_at is None else min(healthy_at, loss.first_evidence_at)
        last_healed_at = max(began_at, *(group.last_healed_at for group in groups))
        is_open = loss.failing or (is_current and not actor_type.is_idle)
        ended_at = None if is_open else max(last_healed_at, loss.last_removed_at)
        median_healed_at = min(max(began_at, _find_median(heal_times)), last_healed_at) if healed_count else None
        is_upper_bound = loss.unverified.heal_times or loss.first_evidence_at - began_at > MEASURED_SECONDS
        return Incident(
            actor_type=actor_type.name,
            cause=cause,
            hosts=sorted(loss.faulty_hosts)[:MAX_NAMED_HOSTS],
            began=self.convert_to_datetime(began_at),
            ended=None if ended_at is None else self.convert_to_datetime(ended_at),
            workers=healed_count + failing_count + loss.removed_count,
            healed_workers=healed_count,
            failing_workers=failing_count,
            deaf_seconds=round((now if ended_at is None else ended_at) - began_at, 3),
            median_deaf_seconds=None if median_healed_at is None else round(median_healed_at - began_at, 3),
            slowest_heal_seconds=round(last_healed_at - began_at, 3) if healed_count else None,
            bound=Bound.AT_LEAST if healthy_at is None else Bound.AT_MOST if is_upper_bound else None,
            destination_hosts=sorted(loss.destination_hosts)[:MAX_NAMED_HOSTS],
        )


def _find_median(counts: Counter[float]) -> float:
    """Return the lower median of the values in `counts`, which must not be empty."""
    remaining = counts.total() / 2
    for value in sorted(counts):
        if (remaining := remaining - counts[value]) <= 0:
            break
    return value
