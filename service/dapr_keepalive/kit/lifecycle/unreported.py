"""What has happened to a worker on this host since its last Touch."""

SHARED_LOSS_SECONDS = 30.0
"""A subscriber that heals up to this long after its router counts as part of the same loss."""


class UnreportedChanges:
    """A worker is reported as healed only if it was deaf, so a move that leaves no gap is not reported."""

    def __init__(self) -> None:
        self.healed_at: float | None = None
        """The time at which a self-heal last subscribed."""
        self.has_new_failures = False
        self._loaded_at: float | None = None
        """The time at which a self-heal loaded the worker on this host."""

    def record_load(self, now: float) -> None:
        self._loaded_at = now

    def record_heal(self, now: float) -> None:
        self.healed_at = now

    def record_router_heal(self, router_healed_at: float) -> None:
        """A subscriber that was lost has been deaf only if its router was lost with it."""
        if self._loaded_at is not None and router_healed_at > self._loaded_at - SHARED_LOSS_SECONDS:
            self.healed_at = self.healed_at or router_healed_at

    def record_failure_change(self) -> None:
        self.has_new_failures = True

    def discard_heal(self) -> None:
        self.healed_at = self._loaded_at = None
