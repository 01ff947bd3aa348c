"""Tests in virtual time that no record change leaves a running worker unmonitored under a good verdict."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from dapr_keepalive.core.errors import RosterError
from dapr_keepalive.core.model import Contact, Outcome, RosterOrigin, State
from dapr_keepalive.core.roster.records import ParseFailure
from dapr_keepalive.core.schedule.health import TypeHealth
from dapr_keepalive.core.schedule.record_audit import MAX_RECHECKS_PER_LOAD, RETENTION_SECONDS, RecordAudit
from dapr_keepalive.core.schedule.table import WorkerTable
from dapr_keepalive.core.status.values import WorkerQuery
from dapr_keepalive.web.verdict import compute_verdict
from tests.rig.cluster import generate_ids
from tests.rig.fakes import APP_DOWN, REACHED, create_running_records, run_keeper

pytestmark = pytest.mark.looptime

LISTENING = Outcome(State.LISTENING, host="h", is_running=True)
STOPPED = Outcome(State.STOPPED, host="h")
STOPPED_ON_RECORD = Outcome(State.STOPPED, host="h", is_recorded=True)
WITHOUT_RECORD = Outcome(State.STOPPED, host="h", is_recorded=False)


@asynccontextmanager
async def start_keeper(origin, initial_reply=LISTENING):
    """Yield a keeper that has swept `a`, `b` and `c`, its source, its actors, and each worker's reply."""
    async with run_keeper(create_running_records(*"abc"), origin, refresh=10) as (keeper, source, actors):
        replies = dict.fromkeys("abcd", initial_reply)
        actors.set_outcomes(lambda worker: replies[worker.id])
        await keeper.run_sweep("startup")
        yield keeper, source, actors, replies


def get_states(keeper):
    workers = keeper.list_workers(WorkerQuery()).workers
    return {worker.id: worker.trouble.reason if worker.trouble else worker.state for worker in workers}


def get_verdict(keeper):
    return compute_verdict(replace(keeper.get_status(), contact=Contact(ok=True)))


@pytest.mark.parametrize("origin", RosterOrigin)
async def test_a_worker_that_is_stopped_and_started_between_two_loads_is_monitored_within_one_refresh(origin):
    async with start_keeper(origin) as (keeper, _, _, replies):
        replies["a"] = STOPPED_ON_RECORD
        await keeper.run_sweep("poke")
        replies["a"] = LISTENING
        await asyncio.sleep(10.1)
        assert get_states(keeper)["a"] == "listening" and get_verdict(keeper).level == "good"


@pytest.mark.parametrize("reply", [STOPPED, STOPPED_ON_RECORD])
@pytest.mark.parametrize("origin", [RosterOrigin.APP_LIST, RosterOrigin.STORE_KEYS])
async def test_a_worker_that_was_stopped_or_deleted_is_dropped_after_one_touch(origin, reply):
    async with start_keeper(origin) as (keeper, source, actors, replies):
        source.records, replies["a"] = create_running_records(*"bc"), reply
        await asyncio.sleep(100)
        assert get_states(keeper).keys() == set("bc") and len(actors.start_times["a"]) == 2
        assert get_verdict(keeper).level == "good"


async def test_a_worker_that_is_removed_from_a_declared_roster_gets_no_further_touch():
    async with start_keeper(RosterOrigin.DECLARED) as (keeper, source, actors, _):
        source.records = []
        await asyncio.sleep(100)
        assert not get_states(keeper) and len(actors.all_start_times) == 3


async def test_a_running_worker_that_is_missing_from_the_roster_is_reported_and_swept_until_it_is_listed():
    async with start_keeper(RosterOrigin.APP_LIST) as (keeper, source, _, _):
        source.records = create_running_records(*"bc")
        await asyncio.sleep(21)
        verdict = get_verdict(keeper)
        assert verdict.level == "unsure" and "They are a." in verdict.detail
        await asyncio.sleep(2 * RETENTION_SECONDS)
        assert (await keeper.run_sweep("poke")).touched == 3
        source.records = create_running_records(*"abc")
        await asyncio.sleep(10.1)
        assert get_verdict(keeper).level == "good"


@pytest.mark.parametrize("is_listed", [True, False])
async def test_a_worker_that_finds_no_record_fails_until_it_is_started_or_stopped(is_listed):
    async with start_keeper(RosterOrigin.APP_LIST) as (keeper, source, _, replies):
        source.records = create_running_records(*"abc" if is_listed else "c")
        replies.update(a=WITHOUT_RECORD, b=WITHOUT_RECORD)
        await keeper.run_sweep("poke")
        await asyncio.sleep(2 * RETENTION_SECONDS)
        assert get_states(keeper) == {"a": "no_record", "b": "no_record", "c": "listening"}
        source.records = create_running_records(*"ac")
        replies.update(a=LISTENING, b=STOPPED_ON_RECORD)
        await asyncio.sleep(10.1)
        assert get_states(keeper) == {"a": "listening", "c": "listening"}


@pytest.mark.parametrize("origin", RosterOrigin)
async def test_a_worker_that_was_never_seen_running_needs_a_record_only_if_the_index_lists_it(origin):
    expected = "no_record" if origin is RosterOrigin.KIT_INDEX else "stopped"
    async with start_keeper(origin) as (keeper, source, _, replies):
        source.records = create_running_records(*"abcd")
        replies.update(a=WITHOUT_RECORD, d=WITHOUT_RECORD)
        await keeper.run_sweep("poke")
        assert get_states(keeper) == {"a": "no_record", "b": "listening", "c": "listening", "d": expected}


async def test_a_worker_that_leaves_the_roster_while_its_host_is_down_is_kept_until_it_replies():
    async with start_keeper(RosterOrigin.APP_LIST) as (keeper, source, _, replies):
        replies["a"] = APP_DOWN
        await keeper.run_sweep("poke")
        source.records = create_running_records(*"bc")
        await asyncio.sleep(100)
        replies["a"] = WITHOUT_RECORD
        await asyncio.sleep(2)
        assert get_states(keeper)["a"] == "no_record"


@pytest.mark.parametrize(("reply_before", "reply_after"), [(REACHED, REACHED), (LISTENING, STOPPED)])
@pytest.mark.parametrize("origin", [RosterOrigin.STORE_KEYS, RosterOrigin.APP_LIST])
async def test_a_store_that_restarts_empty_is_reported_even_if_replies_cannot_confirm_it(
    origin, reply_before, reply_after
):
    async with start_keeper(origin, reply_before) as (keeper, source, _, replies):
        if origin is RosterOrigin.APP_LIST:
            source.records, source.error = [], RosterError("the key was not found")
            await keeper.run_sweep("poke")
        source.records, source.error = create_running_records("d"), None
        replies.update(dict.fromkeys("abc", reply_after))
        await asyncio.sleep(RETENTION_SECONDS - 10)
        assert [get_states(keeper)[actor_id] for actor_id in "abc"] == ["no_record"] * 3
        await asyncio.sleep(40)
        assert get_states(keeper).keys() == {"d"}


async def test_a_roster_that_reads_stale_records_is_reported():
    async with start_keeper(RosterOrigin.STORE_KEYS) as (keeper, _, _, replies):
        replies["a"] = STOPPED
        await keeper.run_sweep("poke")
        await asyncio.sleep(11)
        verdict = get_verdict(keeper)
        assert verdict.level == "unsure" and "lists 1 stopped worker of WorkerActor as running" in verdict.headline


@pytest.mark.parametrize("origin", RosterOrigin)
async def test_a_worker_whose_record_becomes_malformed_is_kept_and_reported(origin):
    async with start_keeper(origin) as (keeper, source, _, _):
        source.records = [("a", ParseFailure("it is not JSON")), *create_running_records(*"bc")]
        assert (await keeper.run_sweep("poke")).touched == 3
        verdict = get_verdict(keeper)
        assert verdict.level == "unsure" and "'a': it is not JSON" in verdict.detail


async def test_rechecks_are_bounded_for_each_load_and_reach_every_worker_in_turn():
    worker_ids = generate_ids(3 * MAX_RECHECKS_PER_LOAD)
    async with run_keeper(create_running_records(*worker_ids), refresh=10) as (keeper, _, actors):
        actors.set_outcomes(lambda _: STOPPED)
        await keeper.run_sweep("startup")
        await asyncio.sleep(35)
    assert {len(actors.start_times[actor_id]) for actor_id in worker_ids} == {2}


def test_a_worker_that_leaves_the_index_before_its_first_touch_is_kept_for_one():
    table = WorkerTable()
    [row] = table.add_workers(["a"], 0)
    audit = RecordAudit(table, TypeHealth(table, 600), RosterOrigin.KIT_INDEX)
    assert audit.record_absence(row, 1, is_record_lost=False)
    assert audit.record_success("a", LISTENING) and not audit.record_success("a", STOPPED_ON_RECORD)
