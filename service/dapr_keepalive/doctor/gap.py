"""Estimates the worst deaf gap of a configuration, and says what would shorten it."""

from dapr_keepalive.doctor.findings import Finding, create_note
from dapr_keepalive.settings.model import Settings

_DAPR_RETRY_SECONDS = 1.0


def estimate_worst_gap(settings: Settings, *, has_full_replies: bool) -> Finding:
    """Credit a signal only with the losses that it always detects. All others wait for the timer."""
    probe_seconds = settings.keepalive_probe_seconds
    undetected_losses, advice = [], []
    if not probe_seconds:
        undetected_losses.append("a host's app restarts")
        advice.append("Unset KEEPALIVE_PROBE_SECONDS: probes see an outage within seconds.")
    elif not has_full_replies:
        undetected_losses.append("a host's app restarts in under 2 s, or is one of several")
    if not has_full_replies:
        advice.append("Return `host` and `healed` from Touch, so that a probe sees any loss that it lands on.")
    if not (settings.keepalive_placement_url or settings.keepalive_notices):
        undetected_losses.append("a host joins")
        advice.append(
            "To see a host join, set KEEPALIVE_PLACEMENT_URL to the metrics port of placement or of the Scheduler."
        )

    if undetected_losses:
        text = f"at worst {settings.limits.interval:g} s plus one sweep, when {'; or when '.join(undetected_losses)}"
        return create_note("deaf gap", text, *advice)
    gap = min(probe_seconds + _DAPR_RETRY_SECONDS, settings.limits.interval)
    text = f"at worst {gap:g} s plus one sweep, while signals are within their budget"
    return create_note(
        "deaf gap", text, "Only a shorter sweep would help much: more hosts, or KEEPALIVE_MAX_IN_FLIGHT."
    )
