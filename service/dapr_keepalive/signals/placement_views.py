"""Parses what a placement authority reports about one namespace, and derives hints from two such reports.

The authority is either the placement service or the Scheduler.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from dapr_keepalive.core.model import Cause

_PLACEMENT_PREFIX, _SCHEDULER_PREFIX = "dapr_placement_", "dapr_scheduler_placement_"
_METRIC_LINE = re.compile(rb"\n((?:dapr_(?:scheduler_)?placement_|process_start_time_seconds )[^\n]*)")


class NotLeaderError(ValueError):
    """The server is part of Dapr's control plane, but does not place actors now."""


class Change(NamedTuple):
    actor_type: str | None
    """None stands for every type."""
    cause: Cause


@dataclass(frozen=True)
class TableView:
    """The placement service's table, from `/placement/state`."""

    namespaces: frozenset[str]
    hosts_by_type: dict[str, set[str]]
    version: int
    process_start: float = 0

    def find_changes(self, previous: TableView) -> Iterator[Change]:
        old_hosts_by_type, new_hosts_by_type = previous.hosts_by_type, self.hosts_by_type
        # A host can leave and return under its name between two polls. Then only the version shows it.
        has_skipped_versions = self.version not in (
            previous.version,
            previous.version + (old_hosts_by_type != new_hosts_by_type),
        )
        for actor_type in old_hosts_by_type | new_hosts_by_type:
            old_hosts, new_hosts = old_hosts_by_type.get(actor_type, set()), new_hosts_by_type.get(actor_type, set())
            if old_hosts != new_hosts:
                yield Change(actor_type, Cause.HOST_LOST if old_hosts - new_hosts else Cause.HOST_JOINED)
            elif has_skipped_versions:
                yield Change(actor_type, Cause.REBALANCED)


@dataclass(frozen=True)
class HostCountView:
    """The placement service's metrics, which count a namespace's hosts and name no type."""

    namespaces: frozenset[str]
    host_count: float
    process_start: float

    def find_changes(self, previous: HostCountView) -> Iterator[Change]:
        if self.host_count != previous.host_count:
            yield Change(None, Cause.HOST_LOST if self.host_count < previous.host_count else Cause.HOST_JOINED)


@dataclass(frozen=True)
class SchedulerView:
    """The Scheduler's metrics, which count table updates for each type, and sidecars whether or not they are hosts."""

    namespaces: frozenset[str]
    update_counts: dict[str, float]
    sidecar_count: float
    started_rounds: float
    completed_rounds: float
    process_start: float

    def find_changes(self, previous: SchedulerView) -> Iterator[Change]:
        cause = Cause.REBALANCED
        if self.sidecar_count != previous.sidecar_count:
            cause = Cause.HOST_LOST if self.sidecar_count < previous.sidecar_count else Cause.HOST_JOINED
        for actor_type, update_count in self.update_counts.items():
            if update_count != previous.update_counts.get(actor_type):
                yield Change(actor_type, cause)


View = TableView | HostCountView | SchedulerView


class _TableHost(msgspec.Struct):
    name: str = ""
    entities: list[str] = []


class _Table(msgspec.Struct):
    version: int = 0
    hosts: list[_TableHost] = []


class _PlacementState(msgspec.Struct, forbid_unknown_fields=True):
    """Dapr omits empty fields."""

    tables: dict[str, _Table] = {}


def parse_view(body: bytes, namespace: str) -> View:
    """Raise `NotLeaderError` for a reply from a server that is not the leader, and `ValueError` for a foreign one."""
    if not body.startswith(b"#"):
        return _parse_table(body, namespace)
    # The Scheduler also exports all of etcd's metrics, which would cost far more to parse.
    families = text_string_to_metric_families(b"\n".join(_METRIC_LINE.findall(body)).decode())
    samples = [sample for family in families for sample in family.samples if math.isfinite(sample.value)]
    if _sum_values(samples, f"{_PLACEMENT_PREFIX}leader_status"):
        return _parse_placement_metrics(samples, namespace)
    if _sum_values(samples, f"{_SCHEDULER_PREFIX}leader"):
        return _parse_scheduler_metrics(samples, namespace)
    if any(sample.name in (f"{_PLACEMENT_PREFIX}leader_status", f"{_SCHEDULER_PREFIX}leader") for sample in samples):
        raise NotLeaderError("is not the leader; name every member of its HA set")
    if b"\ndapr_scheduler_" in body or b"\netcd_server_" in body:
        raise NotLeaderError("is a Scheduler that does not serve placement; name the placement service too")
    raise ValueError("its metrics are another program's")


def _parse_table(body: bytes, namespace: str) -> TableView:
    if (state := msgspec.json.decode(body, type=_PlacementState | None)) is None:
        raise NotLeaderError("is not the leader; name every member of its HA set")
    table, hosts_by_type = state.tables.get(namespace, _Table()), dict[str, set[str]]()
    for host in table.hosts:
        for actor_type in host.entities:
            hosts_by_type.setdefault(actor_type, set()).add(host.name)
    return TableView(frozenset(state.tables), hosts_by_type, table.version)


def _parse_placement_metrics(samples: list[Sample], namespace: str) -> HostCountView:
    sidecar_counts = _group_values(samples, f"{_PLACEMENT_PREFIX}runtimes_total", "host_namespace")
    host_counts = _group_values(samples, f"{_PLACEMENT_PREFIX}actor_runtimes_total", "host_namespace")
    return HostCountView(
        namespaces=frozenset(name for name, count in sidecar_counts.items() if count),
        host_count=host_counts.get(namespace, 0),
        process_start=_sum_values(samples, "process_start_time_seconds"),
    )


def _parse_scheduler_metrics(samples: list[Sample], namespace: str) -> SchedulerView:
    sidecar_counts = _group_values(samples, f"{_SCHEDULER_PREFIX}streams_connected", "namespace")
    in_namespace = [sample for sample in samples if sample.labels.get("namespace") == namespace]
    return SchedulerView(
        namespaces=frozenset(name for name, count in sidecar_counts.items() if count),
        update_counts=_group_values(in_namespace, f"{_SCHEDULER_PREFIX}table_updates_total", "actor_type"),
        sidecar_count=sidecar_counts.get(namespace, 0),
        started_rounds=_sum_values(in_namespace, f"{_SCHEDULER_PREFIX}disseminations_total"),
        completed_rounds=_sum_values(in_namespace, f"{_SCHEDULER_PREFIX}dissemination_latency_count"),
        process_start=_sum_values(samples, "process_start_time_seconds"),
    )


def _sum_values(samples: list[Sample], name: str) -> float:
    return sum(sample.value for sample in samples if sample.name == name)


def _group_values(samples: list[Sample], name: str, label: str) -> dict[str, float]:
    return {sample.labels.get(label, ""): sample.value for sample in samples if sample.name == name}
