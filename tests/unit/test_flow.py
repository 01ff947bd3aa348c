"""Tests the handling of Touch replies that report a backlog, in virtual time."""

import asyncio

import pytest

from dapr_keepalive.core.model import Backlog, Outcome, State
from dapr_keepalive.core.status.values import WorkerQuery
from tests.rig.cluster import generate_ids
from tests.rig.fake_hosts import run_probed_keeper

pytestmark = pytest.mark.looptime


def create_backlog_responder(behind_ids):
    def build_outcome(worker):
        attention_ids = tuple(sorted(behind_ids - {worker.id})[:10])
        if worker.id in behind_ids:
            return Outcome(State.BEHIND, host="host0", backlog=Backlog(7, 61, 1), attention_ids=attention_ids)
        return Outcome(State.LISTENING, host="host0", attention_ids=attention_ids)

    return build_outcome


async def test_one_probe_finds_a_worker_that_is_behind_among_thousands_and_its_recovery_is_reported():
    async with run_probed_keeper(5000, 1, has_full_replies=True) as (keeper, actors, _):
        actors.set_outcomes(create_backlog_responder(behind_ids := {"w4321", "stranger"}))
        await asyncio.sleep(1.1)
        [worker] = keeper.list_workers(WorkerQuery(State.BEHIND)).workers
        assert (worker.id, worker.backlog) == ("w4321", Backlog(7, 61, 1))
        assert keeper.get_status().types[0].messages_failed == 1
        behind_ids.clear()
        await asyncio.sleep(5.1)
        assert (
            keeper.get_status().count_workers(State.LISTENING) == 5000
            and not keeper.get_status().types[0].messages_failed
        )
        assert "stranger" not in actors.start_times


async def test_the_touch_count_is_bounded_when_every_worker_is_behind():
    async with run_probed_keeper(500, 1, has_full_replies=True) as (keeper, actors, _):
        actors.set_outcomes(create_backlog_responder(set(generate_ids(500))))
        await keeper.run_sweep("timer")
        initial_touch_count = len(actors.all_start_times)
        await asyncio.sleep(100)
        assert 900 < len(actors.all_start_times) - initial_touch_count <= 100 * 11


async def test_cyclic_attention_ids_cause_a_bounded_number_of_touches():
    async with run_probed_keeper(50, 1, has_full_replies=True) as (_, actors, _):
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="host0", attention_ids=tuple(generate_ids(10))))
        initial_touch_count = len(actors.all_start_times)
        await asyncio.sleep(100)
        assert len(actors.all_start_times) - initial_touch_count <= 100 * 11
