"""Formats the output of the commands. All text from users passes through `escape_unprintable`."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec

from dapr_keepalive.app.oneshot import RosterListing
from dapr_keepalive.core.advice import ADVICE
from dapr_keepalive.core.model import Failure, Report
from dapr_keepalive.core.status.descriptions import describe_incident
from dapr_keepalive.core.status.values import Incident
from dapr_keepalive.core.text import escape_unprintable, format_counts
from dapr_keepalive.doctor.findings import Finding


def join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(escape_unprintable, lines))


def format_failure(failure: Failure) -> str:
    return f"  {failure.actor_type}/{failure.id}  {failure.reason}: {failure.detail}"


def format_report(report: Report) -> str:
    shard = "" if report.shard == "0/1" else f" in shard {report.shard}"
    lines = [
        f"Touched {report.touched} of {report.workers} workers{shard} in {report.duration_seconds:.2f} s; "
        f"{report.failed} failed.",
        *map(format_failure, report.failures),
    ]
    if omitted_count := report.failed - len(report.failures):
        lines.append(f"  and {omitted_count} more")
    lines += (f"{reason}: {ADVICE[reason]}" for reason in sorted({failure.reason for failure in report.failures}))
    if not report.roster_fresh:
        lines.append("The roster was not read completely, so some workers may be missing.")
    return join_lines(lines)


def format_status(status: dict[str, Any]) -> str:
    lines = [status["verdict"]["headline"], status["verdict"]["detail"]]
    for type_status in status["types"]:
        reasons = (
            {f"parked as {type_status['parked']['reason']}": type_status["workers"]}
            if type_status["parked"]
            else type_status.get("reasons", {})
        )
        stopped = type_status["stopped"]
        stopped_counts = {"stopped": stopped["workers"] - stopped["paused"], "paused": stopped["paused"]}
        all_counts = type_status["states"] | stopped_counts | reasons
        counts = (f"{count:,} {name}" for name, count in all_counts.items() if count)
        lines.append(f"  {type_status['actor_type']}: {', '.join(counts)}")
    lines += (f"  The {name} signal: {problem}" for name, problem in status["signals"].items() if problem)
    for incident in msgspec.convert(status["incidents"][:3], list[Incident]):
        lines.append(f"  {incident.began:%Y-%m-%dT%H:%M:%SZ} {describe_incident(incident)}")
    started = datetime.fromisoformat(status["started"])
    lines.append(f"  The service started at {started:%Y-%m-%dT%H:%M:%SZ}, and knows nothing from before then.")
    return join_lines(filter(None, lines))


def format_listing(listing: RosterListing) -> Iterator[str]:
    for worker in listing.iter_workers():
        yield f"{escape_unprintable(worker.actor_type)}\t{escape_unprintable(worker.id)}\n"
    for record in listing.skipped_records or ():
        yield "\t".join(map(escape_unprintable, record)).rstrip("\t") + "\n"
    summary = listing.summary
    lines = (
        "",
        f"Workers: {summary.workers}, from {summary.records} records",
        f"Skipped: {format_counts(summary.skipped)}",
        f"Status values: {format_counts(summary.status_values)}",
        f"Routing values: {format_counts(summary.routing_values)}",
        *(f"Bad record: {problem}" for problem in summary.problems),
    )
    yield from (f"{escape_unprintable(line)}\n" for line in lines)


def encode_listing(listing: RosterListing) -> Iterator[str]:
    """Yield the JSON in chunks, so that a large roster is never in memory as one object for each worker."""
    yield '{"workers": ['
    for index, worker in enumerate(listing.iter_workers()):
        yield (", " if index else "") + json.dumps({"actor_type": worker.actor_type, "id": worker.id})
    other_fields = {name: value for name, value in vars(listing.summary).items() if name not in ("workers", "failed")}
    if listing.skipped_records is not None:
        other_fields["skipped_records"] = [record._asdict() for record in listing.skipped_records]
    yield f"], {json.dumps(other_fields).removeprefix('{')}\n"


def print_finding(finding: Finding) -> None:
    print(escape_unprintable(f"{finding.level:<8}{finding.category:<14}{finding.text}"), flush=True)
    for line in finding.advice:
        print(escape_unprintable(f"{'':<22}-> {line}"))
