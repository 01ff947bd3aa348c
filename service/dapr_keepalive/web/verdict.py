"""Computes the verdict on whether any worker is deaf. It claims only what Touches have shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from dapr_keepalive.core.advice import ADVICE
from dapr_keepalive.core.model import Contact, Reason, State
from dapr_keepalive.core.roster.classify import SkipReason
from dapr_keepalive.core.status.values import RosterStatus, Status
from dapr_keepalive.core.text import format_count, format_duration
from dapr_keepalive.supervisor import STARTING


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "unsure", "bad"]
    headline: str
    detail: str = ""


def find_unready_reason(contact: Contact, roster: RosterStatus) -> str | None:
    """Return why the service is not ready, or None. The reason is public, so it omits details that name workers."""
    if not contact.ok:
        return "no contact with the sidecar and placement"
    if roster.last_load is None:
        return "the first load of the roster has not finished"
    return "the latest load of the roster failed" if roster.last_load.failed else None


def compute_verdict(status: Status) -> Verdict:
    """The most urgent problem is the headline. The detail continues with every other current problem."""
    if not (problems := [*_find_faults(status), *_find_warnings(status)]):
        return _describe_success(status)
    first, *others = problems
    sentences = [first.detail, *(text for other in others for text in (f"Also: {other.headline}", other.detail))]
    return Verdict(first.level, first.headline, _join_sentences(sentences))


def _find_faults(status: Status) -> Iterator[Verdict]:
    total, summary = status.count_workers(*State), status.roster.last_load
    if not status.contact.ok:
        detail = f"{status.contact.detail}. {ADVICE[Reason.SIDECAR]}"
        yield Verdict("bad", "No contact with Dapr, so any worker may be deaf", detail)
    if summary and status.roster.age_seconds is None:
        yield Verdict("bad", "The roster has never been read, so any worker may be deaf", summary.error or "")
    if failing_count := status.count_workers(State.FAILING):
        detail = "Their Touches fail. The reasons, and what to do, are below."
        yield Verdict("bad", f"{failing_count:,} of {_format_worker_count(total)} may be deaf", detail)
    if behind_count := status.count_workers(State.BEHIND):
        oldest_seconds = max(type_status.oldest_message_seconds for type_status in status.types)
        yield Verdict(
            "bad",
            f"{behind_count:,} of {_format_worker_count(total)} behind",
            f"A message has waited {format_duration(oldest_seconds)}.",
        )


def _find_warnings(status: Status) -> Iterator[Verdict]:
    """Yield each reason why workers may be deaf although their Touches succeed."""
    for type_status in status.types:
        if paused_count := type_status.stopped.paused:
            headline = f"{_format_worker_count(paused_count)} of {type_status.actor_type} paused"
            yield Verdict("unsure", headline, "A paused worker handles no messages until its type is resumed.")
    yield from _find_roster_warnings(status)
    failing_count, total = status.count_workers(State.FAILING), status.count_workers(*State)
    if pending_count := status.count_workers(State.PENDING):
        yield Verdict("unsure", f"{pending_count:,} of {_format_worker_count(total)} not Touched yet")
    # A failing worker explains each of the next two, so they would only repeat it.
    if not failing_count and status.oldest_touch_age_seconds > 2 * status.interval_seconds:
        detail = "Sweeps outlast the interval. Raise the caps, or add shards."
        yield Verdict("unsure", "Some workers have had no Touch for two intervals", detail)
    if not failing_count and any(type_status.healing for type_status in status.types):
        yield Verdict("unsure", "Workers may have been lost", "A signal saw a sign of it, and its sweep has not ended.")
    if failed_count := sum(type_status.messages_failed for type_status in status.types):
        yield Verdict(
            "unsure", format_count(failed_count, "failed message"), "Each is kept until it is retried or discarded."
        )
    if waiting_count := sum(type_status.stopped.messages_waiting for type_status in status.types):
        headline = f"{format_count(waiting_count, 'message')} waiting for stopped workers"
        yield Verdict("unsure", headline, "Each is kept until its worker is started or deleted.")
    for name, problem in status.signals.items():
        if problem and problem != STARTING:
            yield Verdict("unsure", f"The {name} signal is broken, so a loss may go unseen", problem)


def _find_roster_warnings(status: Status) -> Iterator[Verdict]:
    if (summary := status.roster.last_load) is None:
        yield Verdict("unsure", "Reading the roster")
        return
    if status.roster.age_seconds is None:
        return
    if status.roster.slow:
        yield Verdict("unsure", "The roster's store is slow to answer", "If workers use it too, they may be deaf.")
    if summary.error:
        yield Verdict("unsure", "The roster is stale, so new workers may be missed", summary.error)
    if summary.doubts:
        yield Verdict("unsure", "The settings may not fit the records", " ".join(summary.doubts))
    if not status.count_workers(*State):
        stopped_count = _count_stopped_workers(status)
        detail = f"Stopped: {stopped_count:,}." if stopped_count else "`dapr-keepalive workers` shows why."
        yield Verdict("unsure", "The roster has no running workers", detail)
    if malformed_count := summary.skipped.get(SkipReason.MALFORMED):
        headline = f"{format_count(malformed_count, 'malformed record')} in the roster, so workers may be missed"
        yield Verdict("unsure", headline, "; ".join(summary.problems[:3]))
    for type_status in status.types:
        if type_status.unlisted_workers:
            workers = format_count(type_status.unlisted_workers, "running worker")
            headline = f"The roster has lost {workers} of {type_status.actor_type}"
            examples = ", ".join(type_status.unlisted_ids) + (
                ", …" if type_status.unlisted_workers > len(type_status.unlisted_ids) else ""
            )
            advice = "This process watches them until it restarts. Start them again to record them, or Stop them."
            yield Verdict("unsure", headline, f"They are {examples}. {advice}")
        if type_status.stopped_but_listed:
            workers = format_count(type_status.states[State.STOPPED], "stopped worker")
            headline = f"The roster lists {workers} of {type_status.actor_type}"
            advice = "Check that KEEPALIVE_ROSTER reads the records that hosts now write, and that Stop updates them."
            yield Verdict("unsure", f"{headline} as running", advice)


def _describe_success(status: Status) -> Verdict:
    listening, reached = status.count_workers(State.LISTENING), status.count_workers(State.REACHED)
    stopped = _count_stopped_workers(status)
    if not (listening or reached):
        return Verdict("unsure", "Every worker in the roster says that it is stopped")
    sentences = [
        f"For {reached:,} of them the reply does not say whether subscriptions are up." if reached else "",
        f"Stopped, by their own records: {stopped:,} more." if stopped else "",
        status.blind_spot or "",
    ]
    headline = f"{_format_worker_count(reached + listening)} {'reached' if reached else 'listening'}, none failing"
    return Verdict("good", headline, _join_sentences(sentences))


def _count_stopped_workers(status: Status) -> int:
    return sum(type_status.stopped.workers for type_status in status.types)


def _join_sentences(sentences: list[str]) -> str:
    return " ".join(text if text.endswith(".") else f"{text}." for text in sentences if text)


def _format_worker_count(count: int) -> str:
    return format_count(count, "worker")
