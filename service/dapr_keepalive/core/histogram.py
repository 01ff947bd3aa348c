"""Counts values in buckets. The classes of prometheus-client take locks, which cost measurable CPU on a hot path."""

from bisect import bisect_left
from itertools import accumulate


class Histogram:
    """Only one thread may record values. `bounds` are the inclusive upper bounds of the buckets, in ascending order."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.total = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def record_value(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def list_buckets(self) -> list[tuple[str, float]]:
        """Return the label and the cumulative count of each bucket, as Prometheus expects them."""
        labels = (*(str(float(bound)) for bound in self._bounds), "+Inf")
        return list(zip(labels, accumulate(self._counts), strict=True))
