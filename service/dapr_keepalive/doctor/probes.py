"""Checks whether a probe can distinguish a healthy worker from one that was lost."""

from dapr_keepalive.core.model import Outcome
from dapr_keepalive.doctor.findings import Finding, create_broken, create_ok


def check_probes(name: str, first: Outcome, second: Outcome) -> Finding:
    """`first` and `second` are consecutive Touches of the worker `name`, so `second` must show no loss."""
    consequence = "So each probe starts a sweep, and a real loss waits behind the budget for those."
    if second.reason:
        return create_broken(
            "signal", f"probe: a second Touch of {name} failed: {second.detail}", "Touch must be repeatable."
        )
    if second.healed:
        advice = "Say `healed` only in the first reply after a self-heal."
        return create_broken("signal", f"probe: {name} says `healed` twice in a row. {consequence}", advice)
    if second.host != first.host:
        advice = "Make `host` one value for the life of the process."
        return create_broken(
            "signal", f"probe: {name} names the host {first.host!r}, then {second.host!r}. {consequence}", advice
        )
    return create_ok("signal", "probe")
