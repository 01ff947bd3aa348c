"""The kit's metrics, in the host's default Prometheus registry. None has a label for a worker."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dapr_keepalive.core.histogram import Histogram
from dapr_keepalive.kit.concurrency.clock import get_time

MessageOutcome = Literal["handled", "retried", "failed", "duplicate", "expired", "dropped", "routed", "unmatched"]

_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0)


class TypeMetrics:
    """It holds plain numbers with no lock, so only the event loop may change it."""

    def __init__(self) -> None:
        self.counts: dict[MessageOutcome, int] = dict.fromkeys(get_args(MessageOutcome), 0)
        self.handler_seconds = Histogram(_BUCKET_SECONDS)
        self.delay_seconds = Histogram(_BUCKET_SECONDS)

    def count_outcome(self, outcome: MessageOutcome, message_count: int = 1) -> None:
        self.counts[outcome] += message_count

    def record_handler_start(self, received_at: float) -> float:
        """Return the argument for `record_handler_end`."""
        now = get_time()
        self.delay_seconds.record_value(now - received_at if now > received_at else 0)
        return now

    def record_handler_end(self, started_at: float) -> None:
        self.handler_seconds.record_value(get_time() - started_at)


_metrics_by_type: defaultdict[str, TypeMetrics] = defaultdict(TypeMetrics)


def get_metrics(actor_type: str) -> TypeMetrics:
    """The first call creates every series of the type, so that its first increase can be seen."""
    return _metrics_by_type[actor_type]


class _KitCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        labels = ["actor_type"]
        messages = CounterMetricFamily("keepalive_kit_messages", "Messages, by outcome.", labels=[*labels, "outcome"])
        handler = HistogramMetricFamily("keepalive_kit_handler_seconds", "The duration of a handler.", labels=labels)
        delay = HistogramMetricFamily(
            "keepalive_kit_delay_seconds", "The time from a message's receipt until a handler began.", labels=labels
        )
        for actor_type, metrics in list(_metrics_by_type.items()):
            for outcome, count in metrics.counts.items():
                messages.add_metric([actor_type, outcome], count)
            for family, histogram in ((handler, metrics.handler_seconds), (delay, metrics.delay_seconds)):
                family.add_metric([actor_type], histogram.list_buckets(), histogram.total)
        yield from (messages, handler, delay)


REGISTRY.register(_KitCollector())
