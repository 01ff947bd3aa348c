"""Tests the hints that the placement watch derives from successive replies of placement or the Scheduler."""

from contextlib import aclosing

import pytest

from dapr_keepalive.core.errors import SignalError
from dapr_keepalive.signals import placement
from dapr_keepalive.signals.placement import PlacementWatch
from tests.rig.scripted_server import build_response, serve_responses


@pytest.fixture(autouse=True)
def _poll_without_delay(monkeypatch):
    monkeypatch.setattr(placement, "POLL_SECONDS", 0)


def make_table(version, *hosts, namespace="default"):
    entries = [{"name": name, "entities": list(types)} for name, types in hosts]
    return build_response(200, {"tables": {namespace: {"version": version, "hosts": entries}}})


def make_metrics(*lines, started_at=1):
    return build_response(200, "\n".join(["# HELP", *lines, f"process_start_time_seconds {started_at}", ""]).encode())


def make_placement_metrics(host_count, *, sidecar_count=5, leader=1, namespace="default", started_at=1):
    return make_metrics(
        f"dapr_placement_leader_status {leader}",
        f'dapr_placement_runtimes_total{{host_namespace="{namespace}"}} {sidecar_count}',
        f'dapr_placement_actor_runtimes_total{{host_namespace="{namespace}"}} {host_count}',
        started_at=started_at,
    )


def make_scheduler_metrics(sidecar_count, *, rounds=(0, 0), leader=1, namespace="default", started_at=1, **updates):
    prefix, label = "dapr_scheduler_placement", f'namespace="{namespace}"'
    return make_metrics(
        f"{prefix}_leader {leader}",
        f"{prefix}_streams_connected{{{label}}} {sidecar_count}",
        f"{prefix}_disseminations_total{{{label}}} {rounds[0]}",
        f"{prefix}_dissemination_latency_count{{{label}}} {rounds[1]}",
        *(f'{prefix}_table_updates_total{{actor_type="{name}",{label}}} {count}' for name, count in updates.items()),
        started_at=started_at,
    )


async def collect_hints(*replies, other_urls=()):
    """Poll once for each reply, and return the type and the cause of each hint."""
    async with (
        serve_responses(*replies) as server,
        aclosing(PlacementWatch([*other_urls, server.endpoint.http], "default").iter_hints()) as hints,
    ):
        collected = []
        for _ in replies:
            while hint := await anext(hints):
                assert hint.is_departure == (hint.cause == "host_lost" and hint.actor_type is not None)
                collected.append((hint.actor_type, hint.cause))
        return collected


@pytest.mark.parametrize(
    ("next_reply", "expected"),
    [
        (make_table(5, ("a", "AB")), []),
        (make_table(6, ("a", "AB"), ("b", "B")), [("B", "host_joined")]),
        (make_table(6, ("b", "AB")), [("A", "host_lost"), ("B", "host_lost")]),
        (make_table(7, ("a", "AB")), [("A", "rebalanced"), ("B", "rebalanced")]),
        (make_table(0, ("a", "AB")), [("A", "rebalanced"), ("B", "rebalanced")]),
        (make_table(6), [("A", "host_lost"), ("B", "host_lost")]),
    ],
    ids=[
        "no change",
        "a join",
        "a host replaced",
        "a host rejoined with the same name",
        "placement restarted",
        "no host",
    ],
)
async def test_the_table_shows_which_types_changed(next_reply, expected):
    assert await collect_hints(make_table(5, ("a", "AB")), next_reply) == expected


@pytest.mark.parametrize(
    ("next_reply", "expected"),
    [
        (make_placement_metrics(2, sidecar_count=9), []),
        (make_placement_metrics(3), [(None, "host_joined")]),
        (make_placement_metrics(1), [(None, "host_lost")]),
        (make_placement_metrics(2, started_at=2), [(None, "leader_changed")]),
        (make_scheduler_metrics(2, A=1), [(None, "leader_changed")]),
    ],
    ids=["same count", "one host added", "one host removed", "a restart", "the other authority"],
)
async def test_the_placement_services_metrics_show_a_change_of_the_host_count(next_reply, expected):
    assert await collect_hints(make_placement_metrics(2), next_reply) == expected


@pytest.mark.parametrize(
    ("next_reply", "expected"),
    [
        (make_scheduler_metrics(4, A=1, B=1), []),
        (make_scheduler_metrics(4, A=2, B=1), [("A", "host_joined")]),
        (make_scheduler_metrics(4, A=1, B=1, C=1), [("C", "host_joined")]),
        (make_scheduler_metrics(2, A=1, B=2), [("B", "host_lost")]),
        (make_scheduler_metrics(3, A=3, B=1), [("A", "rebalanced")]),
        (make_scheduler_metrics(3, A=1, B=1, started_at=2), [(None, "leader_changed")]),
    ],
    ids=["a client connects", "a join", "a new type", "a departure", "a host replaced", "a restart"],
)
async def test_the_schedulers_metrics_show_which_types_changed(next_reply, expected):
    assert await collect_hints(make_scheduler_metrics(3, A=1, B=1), next_reply) == expected


async def test_a_dissemination_round_that_is_observed_in_progress_is_hinted_again_on_completion():
    mid_round_reply, next_reply = (make_scheduler_metrics(4, A=2, rounds=(2, completed)) for completed in (1, 2))
    hints = await collect_hints(
        make_scheduler_metrics(3, A=1, rounds=(1, 1)), mid_round_reply, mid_round_reply, next_reply, next_reply
    )
    assert hints == [("A", "host_joined"), ("A", None)]


@pytest.mark.parametrize(
    "other_reply",
    [
        build_response(500),
        make_placement_metrics(0, sidecar_count=0),
        make_metrics("dapr_scheduler_sidecars_connected 3"),
    ],
    ids=["a follower", "a leader that no sidecar uses", "a Scheduler without placement"],
)
async def test_the_watch_follows_the_server_that_the_sidecars_use(other_reply):
    async with serve_responses(other_reply) as other_server:
        replies = make_scheduler_metrics(1), make_scheduler_metrics(2, A=1)
        assert await collect_hints(*replies, other_urls=[other_server.endpoint.http]) == [("A", "host_joined")]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (build_response(404), "metrics port"),
        (build_response(200, b"null"), "not the leader"),
        (make_placement_metrics(1, leader=0), "not the leader"),
        (make_scheduler_metrics(1, leader=0), "not the leader"),
        (make_metrics("dapr_scheduler_sidecars_connected 3"), "a Scheduler that does not serve placement"),
        (build_response(200, {}), "NAMESPACE"),
        (make_placement_metrics(1, namespace="shop"), "NAMESPACE"),
        (make_scheduler_metrics(1, namespace="shop"), "NAMESPACE"),
        (make_table(1, namespace="shop"), "NAMESPACE"),
        (make_metrics("up 1"), "another program's"),
        (build_response(200, {"status": "fine"}), "does not answer like placement"),
    ],
)
async def test_a_misconfigured_watch_raises_an_error_that_states_the_fix(reply, message):
    with pytest.raises(SignalError, match=message):
        await collect_hints(reply)
