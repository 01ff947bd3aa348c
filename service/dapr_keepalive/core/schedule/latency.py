"""Estimates the usual duration of one actor type's Touches."""

MIN_SLOW_SECONDS = 0.5
SLOW_FACTOR = 10
_SMOOTHING = 1 / 64


class TouchLatency:
    """Keeps an exponential moving average of the durations of successful Touches."""

    def __init__(self) -> None:
        self.success_count = 0
        self._mean_seconds = 0.0

    def record_success(self, seconds: float) -> None:
        self.success_count += 1
        self._mean_seconds += (seconds - self._mean_seconds) * max(_SMOOTHING, 1 / self.success_count)

    @property
    def slow_seconds(self) -> float:
        """The duration past which a Touch is far slower than usual."""
        return max(MIN_SLOW_SECONDS, SLOW_FACTOR * self._mean_seconds)
