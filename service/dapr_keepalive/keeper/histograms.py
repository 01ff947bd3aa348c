"""Holds the metrics that are recorded as events occur. All others are read from the status at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dapr_keepalive.core.histogram import Histogram

_TOUCH_BOUNDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 10)
_DEAF_BOUNDS = (1, 2.5, 5, 10, 15, 30, 60, 120, 300, 600, 1800)


class Histograms(Collector):
    def __init__(self) -> None:
        self.touch_seconds = Histogram(_TOUCH_BOUNDS)
        self.deaf_seconds = Histogram(_DEAF_BOUNDS)

    def collect(self) -> Iterator[Metric]:
        for name, help_text, histogram in (
            ("keepalive_touch_duration_seconds", "Time to an answer or a timeout.", self.touch_seconds),
            ("keepalive_deaf_seconds", "The length of each incident that has ended.", self.deaf_seconds),
        ):
            yield HistogramMetricFamily(name, help_text, histogram.list_buckets(), histogram.total)
