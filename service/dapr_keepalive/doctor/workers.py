"""Reports the failures and backlogs that one sweep of every worker finds."""

from collections.abc import Iterator

from dapr_keepalive.core.advice import ADVICE
from dapr_keepalive.core.model import Reason, State
from dapr_keepalive.core.status.values import Status, TypeStatus, WorkerQuery
from dapr_keepalive.core.text import format_count, format_duration
from dapr_keepalive.doctor.findings import Finding, create_broken, create_note, create_ok
from dapr_keepalive.keeper import Keeper
from dapr_keepalive.settings.model import Settings

_CATEGORY = "touch"


def check_workers(keeper: Keeper, status: Status, settings: Settings) -> Iterator[Finding]:
    for type_status in status.types:
        yield from _check_failures(keeper, type_status, settings)
        yield from _check_backlogs(keeper, type_status)
        if not type_status.states[State.FAILING] and not type_status.states[State.BEHIND]:
            states = ", ".join(f"{count:,} {state}" for state, count in type_status.states.items() if count)
            hosts = f", on {format_count(type_status.hosts, 'host')}" if type_status.hosts else ""
            yield create_ok(_CATEGORY, f"{type_status.actor_type}: {states}{hosts}")


def _check_failures(keeper: Keeper, type_status: TypeStatus, settings: Settings) -> Iterator[Finding]:
    counts = {type_status.parked.reason: type_status.workers} if type_status.parked else type_status.reasons
    for reason, count in counts.items():
        [example] = keeper.list_workers(WorkerQuery(actor_type=type_status.actor_type, reason=reason, limit=1)).workers
        trouble = type_status.parked or example.trouble
        assert trouble
        advice = [ADVICE[reason]]
        if type_status.parked and reason is Reason.NO_HOST and type_status.actor_type == settings.keepalive_actor_type:
            advice.append(f"A record with no {settings.keepalive_type_field!r} field gets KEEPALIVE_ACTOR_TYPE.")
        workers = format_count(type_status.workers, "worker")
        subject = f"{count:,} of {workers} of {type_status.actor_type}, such as {example.id!r}"
        yield create_broken(_CATEGORY, f"{subject}: {reason}: {trouble.detail}", *advice)


def _check_backlogs(keeper: Keeper, type_status: TypeStatus) -> Iterator[Finding]:
    if behind_count := type_status.states[State.BEHIND]:
        [example] = keeper.list_workers(WorkerQuery(State.BEHIND, type_status.actor_type, limit=1)).workers
        longest_wait = format_duration(type_status.oldest_message_seconds)
        text = f"messages have waited up to {longest_wait} for {format_count(behind_count, 'worker')}"
        yield create_broken(
            "flow", f"{text} of {type_status.actor_type}, such as {example.id!r}", "Look for a slow or failing handler."
        )
    if type_status.messages_failed:
        [example] = keeper.list_workers(
            WorkerQuery(actor_type=type_status.actor_type, failed_messages=True, limit=1)
        ).workers
        messages = format_count(type_status.messages_failed, "failed message")
        text = f"{type_status.actor_type} keeps {messages}, as in {example.id!r}"
        yield create_note("flow", text, "Retry or discard them.")
