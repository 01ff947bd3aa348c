"""Describes incidents and sweeps in words, for the status page and the `status` command."""

from dapr_keepalive.core.model import Cause
from dapr_keepalive.core.status.values import Bound, Incident
from dapr_keepalive.core.text import format_count, format_duration

_CAUSE_DESCRIPTIONS = {
    Cause.CONTACT_LOST: "Contact with placement was lost",
    Cause.LEADER_CHANGED: "Placement got a new leader",
    Cause.HOST_LOST: "A host was lost",
    Cause.HOST_JOINED: "A host joined",
    Cause.REBALANCED: "Placement rebalanced the type",
    Cause.HOST_UNRESPONSIVE: "A host did not answer",
    Cause.MOVED: "Workers moved to another host",
    Cause.NOTICE: "A notice came",
    Cause.DEACTIVATED: "Workers were deactivated",
    Cause.FOUND_DEAF: "Workers were deaf at their first Touch",
}
TRIGGER_DESCRIPTIONS = {
    "startup": "the service started",
    "timer": "the timer fired",
    "poke": "an operator poked",
    "probe": "a probe saw a loss",
    "placement": "the hosts changed",
    "notice": "a notice came",
    "recovery": "a host came back",
    "contact": "Dapr came back",
}
_QUALIFIERS = {None: "", Bound.AT_MOST: "at most ", Bound.AT_LEAST: "at least "}


def describe_trigger(trigger: str) -> str:
    return TRIGGER_DESCRIPTIONS.get(trigger, trigger)


def describe_incident(incident: Incident) -> str:
    def format_seconds(seconds: float) -> str:
        return _QUALIFIERS[incident.bound] + format_duration(round(seconds, 1))

    hosts = f" ({', '.join(incident.hosts)})" if incident.hosts else ""
    workers = ("at most " if incident.bound is Bound.AT_MOST else "") + format_count(incident.workers, "worker")
    subject = f"{_CAUSE_DESCRIPTIONS[incident.cause]}{hosts}. {incident.actor_type}: {workers}"
    worst = format_seconds(incident.deaf_seconds)
    if incident.slowest_heal_seconds is None or incident.median_deaf_seconds is None:
        return f"{subject}, deaf for {worst}{'' if incident.ended else ' so far'}."
    healed = f"{subject}. {incident.healed_workers:,} healed in {format_seconds(incident.slowest_heal_seconds)}"
    if incident.healed_workers > 1:
        healed += f" (median {format_duration(round(incident.median_deaf_seconds, 1))})"
    if incident.destination_hosts:
        healed += f" on {', '.join(incident.destination_hosts)}"
    if incident.failing_workers:
        return f"{healed}, and {incident.failing_workers:,} still failing after {worst}."
    if removed_count := incident.workers - incident.healed_workers:
        return f"{healed}, and {removed_count:,} left the roster after {worst}."
    return f"{healed}{'' if incident.ended else ' so far'}."
