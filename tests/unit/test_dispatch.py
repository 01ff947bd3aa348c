"""Tests concurrency and rate limits, timeouts, retries and parking, in virtual time."""

import asyncio
from bisect import bisect_left
from itertools import pairwise

import pytest

from dapr_keepalive.core.model import Reason, State, WorkerId, create_failure
from dapr_keepalive.core.pacing import compute_backoff
from dapr_keepalive.core.schedule.open_touches import MAX_SLOW_TOUCHES_PER_SLOT
from dapr_keepalive.core.status.values import WorkerQuery
from tests.rig.cluster import generate_ids
from tests.rig.fake_hosts import run_probed_keeper
from tests.rig.fakes import APP_DOWN, RAISED, UNSERVED, create_running_records, get_loop_time, hang_forever, run_keeper

pytestmark = pytest.mark.looptime


def compute_intervals(times):
    return [round(later - earlier, 3) for earlier, later in pairwise(times)]


async def test_slow_activations_never_exceed_the_concurrency_limit():
    async with run_keeper(create_running_records(*generate_ids(200)), max_in_flight=10) as (keeper, _, actors):
        actors.set_outcomes(lambda _: None, seconds=2)
        report = await keeper.run_sweep("poke")
    assert (report.touched, actors.max_open, round(report.duration_seconds)) == (200, 10, 40)


async def test_the_concurrency_limit_holds_when_every_worker_of_an_active_type_becomes_slow():
    async with run_keeper(create_running_records(*generate_ids(1000))) as (keeper, _, actors):
        await keeper.run_sweep("startup")
        actors.set_outcomes(lambda worker: None, seconds=2)
        report = await keeper.run_sweep("poke")
    assert (report.touched, actors.max_open) == (1000, 64)


async def test_the_concurrency_limit_holds_when_every_worker_of_a_host_is_slow():
    async with run_probed_keeper(3000, 3, has_full_replies=True) as (keeper, actors, hosts):
        hosts.frozen = {"host0"}
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(9)
        assert actors.max_open == 64


@pytest.mark.parametrize("touch_seconds", [0.001, 0.03, 0.3])
async def test_hung_workers_add_a_bounded_delay_to_healthy_ones_in_the_first_sweep(touch_seconds):
    async with run_keeper(create_running_records(*generate_ids(4800), *generate_ids(200, "hung"))) as (
        keeper,
        _,
        actors,
    ):
        actors.set_outcomes(lambda worker: hang_forever if worker.id.startswith("hung") else None, touch_seconds)
        keeper.start_timer_sweep("startup")
        await asyncio.sleep(2 * (5000 / 64 * touch_seconds) + 4)
        assert keeper.get_status().count_workers(State.REACHED) == 4800 and not actors.cancellations


async def test_slow_touches_that_hold_no_slot_are_bounded():
    async with run_keeper(create_running_records(*generate_ids(5000)), max_in_flight=4, touch_timeout=1000) as (
        keeper,
        _,
        actors,
    ):
        actors.set_outcomes(lambda worker: hang_forever if worker.id.endswith("7") else None)
        keeper.start_timer_sweep("startup")
        await asyncio.sleep(100)
    assert actors.max_open == 4 + 4 * MAX_SLOW_TOUCHES_PER_SLOT


async def test_the_rate_limit_holds_with_retries_and_a_long_sweep_is_reported(get_logs):
    async with run_keeper(create_running_records(*generate_ids(50_000)), max_per_second=1000, interval=30) as (
        keeper,
        _,
        actors,
    ):
        actors.set_outcomes(
            lambda worker: RAISED if worker.id.endswith("00") and len(actors.start_times[worker.id]) < 3 else None
        )
        report = await keeper.run_sweep("poke")
        await asyncio.sleep(10)
        assert keeper.get_status().count_workers(State.REACHED) == 50_000
    start_times = actors.all_start_times
    assert len(start_times) > 50_900
    assert max(bisect_left(start_times, start + 1) - index for index, start in enumerate(start_times)) <= 1000
    assert report.overran and report.duration_seconds < 53
    assert len(get_logs("a sweep has outlasted the interval")) == 1


async def test_overlapping_sweeps_starve_no_worker():
    async with run_keeper(create_running_records(*generate_ids(100)), max_per_second=1, interval=30) as (
        keeper,
        source,
        actors,
    ):
        for tick in range(20):
            source.records += create_running_records(f"new{tick}")
            keeper.start_timer_sweep("timer")
            await asyncio.sleep(30)
    assert all(
        len(actors.start_times[name]) >= 4 and max(compute_intervals(actors.start_times[name])) < 240
        for name in generate_ids(100)
    )


async def test_a_hung_touch_is_reported_and_stays_open_for_one_interval():
    async with run_keeper(create_running_records(*generate_ids(100)), max_in_flight=1) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: hang_forever if worker.id == "w7" else None)
        for _ in range(5):
            report = await keeper.run_sweep("poke")
            assert (report.touched, [(each.id, each.reason) for each in report.failures]) == (99, [("w7", "timeout")])
            await asyncio.sleep(100)
        assert (await keeper.touch_worker(WorkerId("WorkerActor", "w7"))).outcome.reason is Reason.TIMEOUT
        assert len(actors.start_times["w7"]) == 1 and not actors.cancellations
        await asyncio.sleep(100)
        [(_, cancelled_at)] = actors.cancellations
        assert [round(time - actors.start_times["w7"][0]) for time in (cancelled_at, actors.start_times["w7"][1])] == [
            600,
            600,
        ]
    assert actors.max_open_per_worker == 1


async def test_a_late_reply_clears_a_timeout():
    async with run_keeper(create_running_records("slow")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: None, seconds=15)
        assert (await keeper.run_sweep("poke")).failed == 1
        await asyncio.sleep(60)
        assert keeper.get_status().count_workers(State.REACHED) == len(actors.start_times["slow"]) == 1


async def test_the_oldest_overdue_touches_are_cancelled_above_the_limit_of_512():
    async with run_keeper(create_running_records(*generate_ids(1200)), max_in_flight=1200) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: hang_forever if int(worker.id[1:]) < 600 else None)
        await keeper.run_sweep("poke")
        await asyncio.sleep(0.5)
        assert (keeper.get_status().overdue_touches, len(actors.cancellations)) == (512, 88)


async def test_workers_known_to_hang_do_not_slow_the_others():
    async with run_keeper(create_running_records(*generate_ids(2000)), interval=100) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: hang_forever if worker.id.endswith("0") else None)
        await keeper.run_sweep("poke")
        for _ in range(10):
            await asyncio.sleep(37)
            started_at = get_loop_time()
            keeper.start_timer_sweep("timer")
            await asyncio.sleep(0.5)
            assert all(times[-1] >= started_at for name, times in actors.start_times.items() if not name.endswith("0"))


async def test_a_hung_actor_type_leaves_slots_for_another_type():
    async with run_keeper(
        [
            *create_running_records(*generate_ids(500), actor_type="Stuck"),
            *create_running_records("a", actor_type="Fine"),
        ]
    ) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: hang_forever if worker.actor_type == "Stuck" else None)
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(3)
        started_at = get_loop_time()
        await keeper.touch_worker(WorkerId("Fine", "a"))
        assert get_loop_time() - started_at < 0.1


async def test_a_failing_worker_backs_off_to_the_interval_and_every_sweep_retries_it():
    async with run_keeper(create_running_records("bad", "good"), interval=60) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: RAISED if worker.id == "bad" else None, seconds=0)
        await keeper.run_sweep("poke")
        await asyncio.sleep(200)
        assert [int(interval) for interval in compute_intervals(actors.start_times["bad"])] == [
            1,
            2,
            4,
            8,
            16,
            32,
            60,
            60,
        ]
        assert all(interval % 1 <= 0.502 for interval in compute_intervals(actors.start_times["bad"]))
        assert (await keeper.run_sweep("poke")).failed == 1
        await asyncio.sleep(59)
        assert (len(actors.start_times["bad"]), len(actors.start_times["good"])) == (10, 2)


def test_backoff_keeps_its_jitter_after_any_number_of_failures():
    delays = {compute_backoff(100_000) for _ in range(20)}
    assert len(delays) > 1 and all(30 <= delay <= 30.5 for delay in delays)


async def test_an_invalid_id_is_reported_and_is_not_retried_and_does_not_park_its_type():
    async with run_keeper(create_running_records(*generate_ids(50))) as (keeper, _, actors):
        actors.set_outcomes(lambda _: create_failure(Reason.BAD_ID, "no"))
        assert {each.reason for each in (await keeper.run_sweep("poke")).failures} == {"bad_id"}
        await asyncio.sleep(500)
        assert len(actors.all_start_times) == 50 and not keeper.get_status().types[0].parked


async def test_an_exception_in_the_toucher_fails_only_one_touch():
    async with run_keeper(create_running_records("a", "b")) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: 1 / 0 if worker.id == "a" else None)
        report = await keeper.run_sweep("poke")
    assert (report.touched, report.failed) == (1, 1)


@pytest.mark.parametrize(("outage", "seconds"), [(UNSERVED, 5), (APP_DOWN, 0.001), (RAISED, 0.01)])
async def test_an_outage_parks_the_type_warns_once_and_ends_with_a_sweep(outage, seconds, get_logs):
    async with run_keeper(create_running_records(*generate_ids(1000))) as (keeper, _, actors):
        actors.set_outcomes(lambda _: outage, seconds)
        assert (await keeper.run_sweep("poke")).failed == 1000
        await asyncio.sleep(10)
        touch_count_at_parking = len(actors.all_start_times)
        assert touch_count_at_parking < 200
        for _ in range(3):
            report = await keeper.run_sweep("timer")
            assert (report.workers, report.failed, report.duration_seconds) == (1000, 1000, 0)
            await asyncio.sleep(600)
        assert {
            round(interval, 1) for interval in compute_intervals(actors.all_start_times[touch_count_at_parking:])
        } == {max(1, seconds)}
        assert keeper.list_workers(WorkerQuery(State.FAILING)).total == 1000
        [warning] = get_logs("actor type parked")
        assert (warning["actor_type"], warning["waiting"]) == ("WorkerActor", 1000)
        assert len(get_logs()) < 30

        actors.set_outcomes(lambda _: None)
        await asyncio.sleep(seconds + 1.5)
        assert keeper.get_status().count_workers(State.REACHED) == 1000


async def test_a_parked_type_blocks_no_other_type_and_a_new_type_needs_no_restart():
    async with run_keeper(create_running_records(*generate_ids(500), actor_type="Gone")) as (keeper, source, actors):
        actors.set_outcomes(lambda worker: UNSERVED if worker.actor_type == "Gone" else None)
        await keeper.run_sweep("poke")
        source.records += create_running_records("x", "y", actor_type="New")
        report = await keeper.run_sweep("poke")
    assert (report.touched, report.failed, report.duration_seconds) == (2, 500, 0.01)


async def test_more_parked_types_than_slots_block_no_other_type_and_each_gets_its_trials():
    unserved_records = [
        record for name in generate_ids(20, "Gone") for record in create_running_records(name, actor_type=name)
    ]
    async with run_keeper([*unserved_records, *create_running_records(*generate_ids(400))], max_in_flight=8) as (
        keeper,
        _,
        actors,
    ):
        actors.handle_touch = lambda worker: (
            asyncio.sleep(0.01) if worker.actor_type == "WorkerActor" else asyncio.sleep(5, UNSERVED)
        )
        await keeper.run_sweep("poke")
        await asyncio.sleep(100)
        report = await keeper.run_sweep("poke")
    assert report.touched == 400 and report.duration_seconds < 2.1
    assert min(len(actors.start_times[name]) for name in generate_ids(20, "Gone")) >= 4


@pytest.mark.parametrize("failure", [RAISED, APP_DOWN, hang_forever])
@pytest.mark.parametrize("max_in_flight", [1, 64])
async def test_a_contiguous_range_of_failing_workers_does_not_park_the_healthy_ones(failure, max_in_flight, get_logs):
    async def handle_touch(worker):
        if int(worker.id[1:]) >= 150:
            return await asyncio.sleep(2)  # A cold activation is slower than a failure.
        return await hang_forever() if failure is hang_forever else failure

    async with run_keeper(create_running_records(*generate_ids(300)), max_in_flight=max_in_flight, interval=10_000) as (
        keeper,
        _,
        actors,
    ):
        actors.handle_touch = handle_touch
        assert (await keeper.run_sweep("poke")).touched == 150
    assert not get_logs("actor type parked")


async def test_a_single_failing_worker_resumes_backoff_when_its_host_recovers():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: UNSERVED)
        await keeper.run_sweep("poke")
        actors.set_outcomes(lambda _: RAISED)
        await asyncio.sleep(600)
        assert len(actors.start_times["a"]) < 15 and not keeper.get_status().types[0].parked


async def test_successful_sweeps_do_not_evict_a_failed_sweep_from_the_history():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: RAISED)
        await keeper.run_sweep("poke")
        actors.set_outcomes(lambda _: None)
        for _ in range(100):
            await keeper.run_sweep("poke")
        assert [past.report.failed for past in keeper.get_status().sweeps] == [0] * 20 + [1]
