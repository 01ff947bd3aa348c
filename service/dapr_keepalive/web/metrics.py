"""Exports one `Status` as Prometheus metrics. No label names a worker."""

from collections.abc import Iterator, Mapping
from operator import attrgetter

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dapr_keepalive import __version__
from dapr_keepalive.core.roster.classify import SkipReason
from dapr_keepalive.core.status.descriptions import TRIGGER_DESCRIPTIONS
from dapr_keepalive.core.status.values import Status
from dapr_keepalive.web.verdict import find_unready_reason

_BACKLOG_METRICS = (
    ("messages_waiting", "Messages of the workers that are behind.", attrgetter("messages_waiting")),
    ("oldest_message_age_seconds", "How long the oldest of those has waited.", attrgetter("oldest_message_seconds")),
    ("messages_failed", "Messages that workers keep as failed.", attrgetter("messages_failed")),
)


class StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        roster, totals = status.roster, status.totals

        workers = GaugeMetricFamily("keepalive_workers", "Workers in the roster.", labels=["actor_type", "state"])
        for type_status in status.types:
            for state, count in type_status.states.items():
                workers.add_metric([type_status.actor_type, state], count)
        yield workers
        parked = {type_status.actor_type: bool(type_status.parked) for type_status in status.types}
        yield _create_labelled_gauge("type_parked", "1 while a type gets only trial Touches.", "actor_type", parked)
        for name, help_text, get_value in _BACKLOG_METRICS:
            yield _create_labelled_gauge(
                name,
                help_text,
                "actor_type",
                {type_status.actor_type: get_value(type_status) for type_status in status.types},
            )
        yield _create_gauge(
            "incidents_open", "Incidents that have not ended.", sum(not incident.ended for incident in status.incidents)
        )

        yield _create_labelled_counter("touches", "Touches, by how each ended.", "outcome", totals.touches)
        yield _create_gauge("touches_open", "Open Touches that have not timed out.", status.open_touches)
        yield _create_gauge("touches_overdue", "Touches that timed out and are left open.", status.overdue_touches)
        yield _create_gauge(
            "oldest_touch_age_seconds",
            "The longest that any worker has gone without a successful Touch.",
            status.oldest_touch_age_seconds,
        )
        yield _create_counter("workers_healed", "Touches whose reply said that the self-heal had run.", totals.healed)

        # Each series exists from the start, so that `increase` sees its first event.
        sweep_counts = dict.fromkeys(TRIGGER_DESCRIPTIONS, 0) | totals.sweeps
        yield _create_labelled_counter("sweeps", "Finished sweeps.", "trigger", sweep_counts)
        yield _create_counter("sweep_overruns", "Sweeps that outlasted the interval.", totals.overruns)
        yield _create_gauge("interval_seconds", "The time between sweeps.", status.interval_seconds)

        age = float("inf") if roster.age_seconds is None else roster.age_seconds
        yield _create_gauge("roster_age_seconds", "Since the last load that did not fail as a whole.", age)
        yield _create_counter("roster_errors", "Loads that failed in whole or in part.", roster.errors)
        skipped = dict.fromkeys(SkipReason, 0) | (roster.last_load.skipped if roster.last_load else {})
        yield _create_labelled_gauge("records_skipped", "Records that the latest load skipped.", "reason", skipped)

        yield _create_labelled_gauge(
            "build_info", "Always 1. The label is this process's version.", "version", {__version__: 1}
        )
        shards = {status.shard: int(status.shard.partition("/")[2])}
        yield _create_labelled_gauge(
            "shards", "The number of shards. The label is the one that this process keeps.", "shard", shards
        )
        yield _create_gauge("contact", "1 while the sidecar answers and has placement.", status.contact.ok)
        yield _create_gauge("ready", "1 while /readyz answers 200.", not find_unready_reason(status.contact, roster))
        signal_states = {name: not problem for name, problem in status.signals.items()}
        yield _create_labelled_gauge("signal_up", "1 while a signal works.", "signal", signal_states)


def _create_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"keepalive_{name}", help_text, value)


def _create_counter(name: str, help_text: str, value: float) -> Metric:
    return CounterMetricFamily(f"keepalive_{name}", help_text, value)


def _create_labelled_gauge(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _add_samples(GaugeMetricFamily(f"keepalive_{name}", help_text, labels=[label]), values)


def _create_labelled_counter(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    return _add_samples(CounterMetricFamily(f"keepalive_{name}", help_text, labels=[label]), values)


def _add_samples(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
