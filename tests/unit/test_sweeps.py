"""Tests which workers a sweep Touches, and how a failed load affects the roster, in virtual time."""

import asyncio
from itertools import pairwise

import pytest

from dapr_keepalive.core.errors import RosterError, TooManySweepsError, UnknownWorkerError
from dapr_keepalive.core.model import Contact, State, WorkerId
from dapr_keepalive.core.roster.records import ParseFailure, ReadFailure
from dapr_keepalive.core.status.values import WorkerQuery
from dapr_keepalive.web.verdict import find_unready_reason
from tests.rig.cluster import generate_ids
from tests.rig.fakes import RAISED, create_running_records, get_loop_time, hang_forever, run_keeper

pytestmark = pytest.mark.looptime


def list_worker_ids(keeper):
    return sorted(worker.id for worker in keeper.list_workers(WorkerQuery(limit=10**6)).workers)


async def test_only_running_routed_workers_are_touched():
    records = [
        *create_running_records("a"),
        *create_running_records("b", status="stopped"),
        *create_running_records("c", routing="local"),
    ]
    async with run_keeper(records) as (keeper, _, actors):
        report = await keeper.run_sweep("poke")
    assert (report.workers, report.touched, report.failed, report.roster_fresh) == (1, 1, 0, True)
    assert list(actors.start_times) == ["a"]


@pytest.mark.parametrize("error", [None, RosterError("the store went away")])
async def test_a_stopped_worker_gets_no_touch_after_the_first_load_that_shows_it_stopped(error):
    async with run_keeper(create_running_records("a", "b")) as (keeper, source, actors):
        await keeper.run_sweep("poke")
        source.records, source.error = (
            [*create_running_records("a"), *create_running_records("b", status="stopped")],
            error,
        )
        await keeper.run_sweep("poke")
    assert {name: len(times) for name, times in actors.start_times.items()} == {"a": 2, "b": 1}


async def test_a_worker_stopped_during_a_sweep_is_removed_from_that_sweep_and_its_retries():
    async with run_keeper(create_running_records(*generate_ids(10)), max_in_flight=1) as (keeper, source, actors):
        actors.set_outcomes(lambda _: RAISED, seconds=1)
        first_sweep = asyncio.create_task(keeper.run_sweep("poke"))
        await asyncio.sleep(2.5)
        source.records = []
        await keeper.run_sweep("poke")
        await asyncio.sleep(100)
    assert (await first_sweep).workers == len(actors.all_start_times) == 3


async def test_malformed_records_are_logged_and_do_not_affect_other_workers(get_logs):
    records = [("x", ParseFailure("it is not JSON")), ("y", 7), *create_running_records("a")]
    async with run_keeper(records) as (keeper, _, _):
        assert (await keeper.run_sweep("poke")).touched == 1
        await keeper.run_sweep("poke")
    [line] = get_logs("records skipped")
    assert line["first"] == ["'x': it is not JSON", "'y': it is not an object"]
    assert line["skipped"] == {"malformed": 2}


@pytest.mark.parametrize("error", [RosterError("down"), ValueError("a library's surprise")])
async def test_an_unreadable_roster_is_not_an_empty_one(error):
    async with run_keeper(create_running_records("a", "b")) as (keeper, source, _):
        await keeper.run_sweep("poke")
        source.records, source.error = [], error
        report = await keeper.run_sweep("poke")
        assert (report.touched, report.roster_fresh) == (2, False)
        assert find_unready_reason(Contact(ok=True), keeper.get_roster_status())


async def test_a_hung_load_times_out_and_the_sweep_continues():
    async with run_keeper(create_running_records("a")) as (keeper, source, _):
        await keeper.run_sweep("poke")
        source.seconds, started_at = 10**6, get_loop_time()
        report = await keeper.run_sweep("poke")
    assert (report.touched, report.roster_fresh, round(get_loop_time() - started_at)) == (1, False, 25)


async def test_an_unread_record_keeps_its_state_while_the_other_records_are_applied():
    async with run_keeper(
        [*create_running_records("kept", "gone", "fine"), *create_running_records("off", status="stopped")]
    ) as (keeper, source, _):
        await keeper.run_sweep("poke")
        source.records = [
            ("kept", ReadFailure("timeout")),
            ("off", ReadFailure("timeout")),
            *create_running_records("fine", "new"),
        ]
        assert not (await keeper.run_sweep("poke")).roster_fresh
        assert list_worker_ids(keeper) == ["fine", "kept", "new"]
        assert not find_unready_reason(Contact(ok=True), keeper.get_roster_status())


async def test_a_poke_raises_the_roster_error_if_no_load_has_ever_succeeded():
    async with run_keeper([]) as (keeper, source, _):
        source.error = RosterError("no such key")
        with pytest.raises(RosterError, match="no such key"):
            await keeper.run_sweep("poke")


async def test_failed_loads_back_off_to_30_s_and_reset_only_after_success(get_logs):
    async with run_keeper([]) as (keeper, source, actors):
        source.error = RosterError("down")
        keeper.start_timer_sweep("startup")
        await asyncio.sleep(100)
        intervals = [later - earlier for earlier, later in pairwise(source.load_times)]
        assert [int(interval + 0.001) for interval in intervals] == [1, 2, 4, 8, 16, 30, 30]
        assert (
            all(interval % 1 <= 0.501 or interval % 1 > 0.999 for interval in intervals)
            and len({interval % 1 for interval in intervals}) > 1
        )
        assert len(get_logs("roster not read whole; known workers are kept")) == 1

        source.records, source.error = create_running_records("a"), None
        await asyncio.sleep(31)
        assert len(actors.start_times["a"]) == 1
        source.error = RosterError("down")
        await keeper.run_sweep("poke")
        await asyncio.sleep(2)
        assert 0.999 <= source.load_times[-1] - source.load_times[-2] <= 1.501


async def test_an_empty_roster_is_reloaded_every_30_s_and_logs_the_observed_statuses(get_logs):
    async with run_keeper(create_running_records("a", status="Active")) as (keeper, source, actors):
        keeper.start_timer_sweep("startup")
        await asyncio.sleep(70)
        source.records = create_running_records("a")
        await asyncio.sleep(100)
    assert [round(time - source.load_times[0]) for time in source.load_times] == [0, 30, 60, 90]
    assert len(actors.start_times["a"]) == 1
    [warning] = get_logs("no workers")
    assert "active (1)" in warning["detail"]


async def test_routing_that_resembles_an_enum_with_its_zero_value_omitted_logs_one_warning(get_logs):
    async with run_keeper([*create_running_records("local"), *create_running_records("routed", routing=1)]) as (
        keeper,
        _,
        _,
    ):
        await keeper.run_sweep("poke")
        await keeper.run_sweep("poke")
    [warning] = get_logs("the settings may not fit the records")
    assert "KEEPALIVE_ROUTED_VALUES" in warning["doubts"][0]


async def test_a_request_is_served_by_a_load_that_starts_after_it_and_requests_are_coalesced():
    async with run_keeper(create_running_records("old")) as (keeper, source, _):
        source.seconds = 5
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(1)
        source.records = create_running_records("old", "new")
        reports = await asyncio.gather(*(keeper.run_sweep("poke") for _ in range(50)))
    assert {report.touched for report in reports} == {2}
    assert len(source.load_times) == 2


async def test_a_worker_marked_dirty_during_its_touch_is_touched_again_after_it():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: None, seconds=4)
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(1)
        await asyncio.gather(keeper.run_sweep("poke"), keeper.touch_worker(WorkerId("WorkerActor", "a")))
    first, second = actors.start_times["a"]
    assert (round(second - first), actors.max_open_per_worker) == (4, 1)


async def test_a_sweep_does_not_wait_for_an_overdue_touch_of_an_earlier_sweep():
    async with run_keeper(create_running_records("stuck", "fine")) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: hang_forever if worker.id == "stuck" else None)
        await keeper.run_sweep("poke")
        report = await keeper.run_sweep("poke")
    assert (report.touched, report.failed, report.duration_seconds) == (1, 1, 0.01)


async def test_a_report_lists_the_first_100_failures_and_counts_them_all():
    async with run_keeper(create_running_records(*generate_ids(1000))) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: RAISED if int(worker.id[1:]) < 300 else None)
        report = await keeper.run_sweep("poke")
    assert (report.workers, report.touched, report.failed, len(report.failures)) == (1000, 700, 300, 100)


async def test_poking_a_new_worker_reloads_first_and_an_unknown_worker_raises_with_the_reason():
    async with run_keeper(create_running_records("a")) as (keeper, source, _):
        await keeper.run_sweep("poke")
        source.records = [*create_running_records("a", "new"), *create_running_records("off", status="stopped")]
        assert (await keeper.touch_worker(WorkerId("WorkerActor", "new"))).outcome.state is State.REACHED
        with pytest.raises(UnknownWorkerError, match="not_running"):
            await keeper.touch_worker(WorkerId("WorkerActor", "off"))
        with pytest.raises(UnknownWorkerError, match="not in the roster"):
            await keeper.touch_worker(WorkerId("Other", "a"))


async def test_pokes_above_the_open_sweep_limit_are_rejected_but_timer_sweeps_are_not():
    async with run_keeper(create_running_records(*generate_ids(50)), max_per_second=0.1) as (keeper, _, _):
        for _ in range(100):
            keeper.start_sweep("poke")
            await asyncio.sleep(0.01)
        with pytest.raises(TooManySweepsError):
            keeper.start_sweep("poke")
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(0.01)
        assert keeper.get_status().open_sweeps == 101


async def test_a_refresh_touches_only_new_workers_and_removes_those_that_stopped():
    async with run_keeper(create_running_records("old", "leaves"), refresh=10) as (keeper, source, actors):
        await keeper.run_sweep("startup")
        source.records = create_running_records("old", "new")
        await asyncio.sleep(10.5)
        assert list_worker_ids(keeper) == ["new", "old"]
        await asyncio.sleep(100)
    assert {name: len(times) for name, times in actors.start_times.items()} == {"old": 1, "leaves": 1, "new": 1}


@pytest.mark.parametrize("seconds", [0.001, 0.1, 3, 20])
async def test_refreshes_take_at_most_one_percent_of_the_time(seconds):
    async with run_keeper(create_running_records("a"), refresh=10) as (keeper, source, _):
        source.seconds = seconds
        await keeper.run_sweep("startup")
        await asyncio.sleep(4100)
    idle_durations = [later - earlier - seconds for earlier, later in pairwise(source.load_times)]
    assert idle_durations and idle_durations == pytest.approx([max(10, 100 * seconds)] * len(idle_durations), abs=0.01)


async def test_a_hung_store_is_reported_as_slow_before_its_load_times_out():
    async with run_keeper(create_running_records("a"), refresh=10) as (keeper, source, _):
        await keeper.run_sweep("startup")
        source.seconds = 10**6
        await asyncio.sleep(14)
        assert not keeper.get_roster_status().slow
        await asyncio.sleep(2)
        assert keeper.get_roster_status().slow


async def test_a_few_slow_loads_do_not_delay_the_next_refresh():
    async with run_keeper(create_running_records("a"), refresh=10) as (keeper, source, _):
        for source.seconds in (0.5, 0.01, 5, 5, 5):
            await keeper.run_sweep("poke")
        await asyncio.sleep(10.1)
        assert len(source.load_times) == 6


async def test_the_timer_sweeps_the_known_workers_even_if_every_load_fails_after_a_partial_read():
    async with run_keeper(create_running_records("a")) as (keeper, source, actors):
        source.error = RosterError("the store went away")
        for _ in range(3):
            keeper.start_timer_sweep("timer")
            await asyncio.sleep(100)
    assert len(actors.start_times["a"]) == 3
