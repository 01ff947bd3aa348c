"""Formats the results of the commands that inspect and change workers."""

from collections.abc import Iterable, Iterator

from dapr_keepalive.cli.output import format_failure, join_lines
from dapr_keepalive.core.text import format_count, format_duration, format_json, truncate_text
from dapr_keepalive.fleet.values import Action, BulkReport, FailedListing, FailedMessage, WorkerChange, WorkerDetail

PAST_TENSE = {
    Action.START: "Started",
    Action.STOP: "Stopped",
    Action.DELETE: "Deleted",
    Action.PAUSE: "Paused",
    Action.RESUME: "Resumed",
    Action.RETRY: "Retried",
    Action.DISCARD: "Discarded",
}


def format_worker(worker: WorkerDetail, *, include_config: bool) -> str:
    backlog, trouble = worker.backlog, worker.trouble
    oldest = (
        f", the oldest for {format_duration(backlog.waiting_seconds)}" if backlog and backlog.waiting_seconds else ""
    )
    rows = [
        ("Host", worker.host),
        *(("Topic", str(topic)) for topic in worker.topics or ()),
        ("Backlog", backlog and f"{backlog.waiting:,} waiting{oldest}; {backlog.failed:,} failed"),
        ("Dropped", worker.dropped and f"{worker.dropped:,} to the dead topic"),
        ("Problem", worker.problem),
        ("Last error", worker.last_error),
        ("Failing", trouble and f"{trouble.reason}: {trouble.detail}. {trouble.advice}"),
        *(
            ("Failed Touch", f"{format_duration(round(each.age_seconds))} ago, {each.reason}: {each.detail}")
            for each in worker.recent_failures
        ),
        ("Not inspected", worker.call_error),
        ("Kit", None if worker.kit else "none"),
    ]
    lines = [f"{worker.actor_type}/{worker.id} is {'paused' if worker.paused else worker.state}."]
    lines += (f"  {label + ':':<15}{value}" for label, value in rows if value)
    if include_config and worker.topics is not None:
        lines += ("Configuration:", *format_json(worker.config).split("\n"))
    return join_lines(lines)


def format_change(change: WorkerChange) -> str:
    sentences = [f"{PAST_TENSE[change.action]} {change.actor_type}/{change.id}."]
    if change.running:
        sentences.append(
            f"It is listening on {change.host}." if change.listening else f"It is not listening: {change.problem}."
        )
    elif change.waiting or change.failed:
        sentences.append(f"It keeps {change.waiting:,} waiting and {change.failed:,} failed messages.")
    return join_lines([" ".join(sentences)])


def format_bulk_report(report: BulkReport) -> str:
    workers, shard = format_count(report.changed, "worker"), _describe_shard(report.shard)
    is_about_messages = report.action in (Action.RETRY, Action.DISCARD)
    subject = f"{format_count(report.messages, 'message')} of {workers}" if is_about_messages else workers
    unchanged_count = report.done - report.changed - len(report.failures)
    sentences = [
        f"{PAST_TENSE[report.action]} {subject}{shard} in {report.duration_seconds:.2f} s.",
        f"Unchanged: {unchanged_count:,}." if unchanged_count else "",
        f"Messages left: {report.messages_left:,}." if report.messages_left else "",
        f"Failed: {len(report.failures):,}." if report.failures else "",
        f"Not called: {report.workers - report.done:,}." if report.done < report.workers else "",
    ]
    advice = [] if report.is_clean else ["Run the command again to continue."]
    summary = " ".join(filter(None, sentences))
    return join_lines([summary, *map(format_failure, report.failures), *advice, *report.warnings])


def format_worker_messages(messages: list[FailedMessage]) -> str:
    return join_lines([*_iter_message_lines(messages), f"{format_count(len(messages), 'failed message')}."])


def format_failed_listing(listing: FailedListing) -> str:
    lines = list[str]()
    for worker in listing.workers:
        lines.append(f"{worker.actor_type}/{worker.id}: {format_count(worker.failed, 'failed message')}")
        lines += (f"  {line}" for line in _iter_message_lines(worker.messages))
        if omitted_count := worker.failed - len(worker.messages):
            lines.append(f"  and {omitted_count:,} more, which `failed TYPE ID` lists")
    messages = format_count(sum(worker.failed for worker in listing.workers), "failed message")
    lines.append(f"{messages} of {format_count(len(listing.workers), 'worker')}{_describe_shard(listing.shard)}.")
    if listing.failures:
        lines += ("These workers could not be listed:", *map(format_failure, listing.failures))
    return join_lines([*lines, *listing.warnings])


def _iter_message_lines(messages: Iterable[FailedMessage]) -> Iterator[str]:
    for message in messages:
        yield f"{message.failed_at} {message.topic} {message.id}: {message.error} (key {message.key})"
        yield f"  {truncate_text(message.preview, 110)}"


def _describe_shard(shard: str) -> str:
    return "" if shard == "0/1" else f" in shard {shard} only"
