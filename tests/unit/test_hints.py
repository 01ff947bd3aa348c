"""Tests the effects of hints and probes and the limits on their Touch rate, in virtual time."""

import asyncio

import pytest

from dapr_keepalive.core.errors import SignalError
from dapr_keepalive.core.model import Hint, Outcome, State
from dapr_keepalive.signals.probes import ProbeSignal
from dapr_keepalive.signals.watch import supervise_signal
from tests.rig.cluster import generate_ids
from tests.rig.fake_hosts import FakeHosts, run_probed_keeper
from tests.rig.fakes import RAISED, create_running_records, get_loop_time, hang_forever, run_in_background, run_keeper

pytestmark = pytest.mark.looptime


def count_sweeps(keeper):
    return sum(keeper.get_status().totals.sweeps.values())


@pytest.mark.parametrize("outage_seconds", [2, 2.5, 4, 7.7, 100])
@pytest.mark.parametrize("worker_count", [3, 1000])
async def test_probes_with_empty_replies_detect_an_outage_of_2_s_or_more(outage_seconds, worker_count):
    async with run_probed_keeper(worker_count, 1, has_full_replies=False) as (_, _, hosts):
        hosts.restart_host(0)
        hosts.unroutable_until = get_loop_time() + outage_seconds
        await asyncio.sleep(outage_seconds + 1.5)
        assert len(hosts.listening) == worker_count


@pytest.mark.parametrize("outage_seconds", [0, 1.5, 100])
@pytest.mark.parametrize(("worker_count", "host_count"), [(5, 1), (12, 3), (1000, 1), (1000, 3)])
async def test_probes_with_full_replies_detect_an_app_restart_of_any_duration(
    outage_seconds, worker_count, host_count, get_logs
):
    async with run_probed_keeper(worker_count, host_count, has_full_replies=True) as (keeper, _, hosts):
        hosts.restart_host(0)
        hosts.app_down = {0}
        await asyncio.sleep(outage_seconds)
        hosts.app_down = set()
        await asyncio.sleep(1.5)
        assert len(hosts.listening) == worker_count
        await asyncio.sleep(30)
        assert count_sweeps(keeper) <= 4
    assert host_count == 1 or not get_logs("actor type parked")


async def test_the_workers_of_a_lost_host_are_touched_first():
    async with run_probed_keeper(3000, 3, has_full_replies=True, max_in_flight=1) as (_, _, hosts):
        hosts.restart_host(1)
        await asyncio.sleep(1 + 1100 * 0.005)
        assert len(hosts.listening) == 3000


async def test_workers_that_were_slow_to_activate_are_still_probed():
    async with run_keeper(create_running_records(*generate_ids(10))) as (keeper, _, actors):
        actors.set_outcomes(lambda _: None, seconds=2)
        await keeper.run_sweep("startup")
        assert len(keeper.select_probes()) == 1


@pytest.mark.parametrize("idle_seconds", [0.5, 1.5, 30.5])
@pytest.mark.parametrize("outage_seconds", [2, 4])
async def test_probes_detect_a_short_outage_after_every_worker_was_slow_to_activate(idle_seconds, outage_seconds):
    async with run_keeper(create_running_records(*generate_ids(50))) as (keeper, _, actors):
        actors.set_outcomes(lambda _: None, seconds=2)
        await keeper.run_sweep("startup")
        actors.handle_touch = (hosts := FakeHosts(1, has_full_replies=False)).handle_touch
        async with run_in_background(supervise_signal(ProbeSignal(keeper, 1), keeper.add_hint).run()):
            await asyncio.sleep(idle_seconds)
            hosts.restart_host(0)
            hosts.unroutable_until = get_loop_time() + outage_seconds
            await asyncio.sleep(outage_seconds + 1.5)
            assert len(hosts.listening) == 50


@pytest.mark.parametrize("fast_worker_count", [0, 1, 2])
async def test_workers_that_are_always_slow_start_no_sweep(fast_worker_count):
    async def handle_touch(worker):
        await asyncio.sleep(0.005 if worker.id in generate_ids(fast_worker_count) else 2)

    async with run_keeper(create_running_records(*generate_ids(10))) as (keeper, _, actors):
        actors.handle_touch = handle_touch
        await keeper.run_sweep("startup")
        async with run_in_background(supervise_signal(ProbeSignal(keeper, 1), keeper.add_hint).run()):
            await asyncio.sleep(60)
        assert count_sweeps(keeper) == 1


async def test_an_unresponsive_host_delays_the_others_once_and_its_touches_are_cancelled_when_it_is_lost():
    async with run_probed_keeper(900, 3, has_full_replies=True) as (keeper, actors, hosts):
        hosts.frozen = {"host0"}
        await asyncio.sleep(15)
        started_at = get_loop_time()
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(1)
        assert all(
            actors.start_times[name][-1] >= started_at for name in generate_ids(900) if hosts.get_host_index(name)
        )
        assert not actors.cancellations

        hosts.restart_host(0)
        await asyncio.sleep(25)
        assert len(hosts.listening) == keeper.get_status().count_workers(State.LISTENING) == 900


async def test_a_departure_cancels_recent_hung_touches_but_not_an_older_one():
    async with run_keeper(create_running_records("busy", "lost")) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: hang_forever if worker.id == "busy" else None)
        await keeper.run_sweep("poke")
        await asyncio.sleep(100)
        actors.set_outcomes(lambda _: hang_forever)
        keeper.start_timer_sweep("timer")
        await asyncio.sleep(5)
        actors.set_outcomes(lambda _: None)
        keeper.add_hint(Hint("placement", "WorkerActor", is_departure=True))
        await asyncio.sleep(6)
        assert [name for name, _ in actors.cancellations] == ["lost"]
        assert keeper.get_status().count_workers(State.REACHED) == 1


@pytest.mark.parametrize("has_full_replies", [False, True])
async def test_the_idle_touch_rate_does_not_grow_with_the_worker_count(has_full_replies):
    async def count_idle_touches(worker_count):
        async with run_probed_keeper(worker_count, 3, has_full_replies=has_full_replies) as (keeper, actors, hosts):

            async def handle_touch(worker):
                if worker.id in ("w1", "w20", "w50"):
                    return RAISED
                await asyncio.sleep(3 if worker.id in ("w2", "w30", "w70") else 0)
                return await hosts.handle_touch(worker)

            actors.handle_touch = handle_touch
            await keeper.run_sweep("timer")
            initial_touch_count = len(actors.all_start_times)
            await asyncio.sleep(590)
            return len(actors.all_start_times) - initial_touch_count

    expected_probe_count = 590 * (3 if has_full_replies else 1)
    for worker_count in (100, 10_000):
        assert expected_probe_count - 5 <= await count_idle_touches(worker_count) <= expected_probe_count + 35


@pytest.mark.parametrize("downtime_seconds", [0, 2.5])
async def test_a_host_that_flaps_for_ten_minutes_stays_within_the_sweep_rate_limit(downtime_seconds):
    async with run_probed_keeper(500, 1, has_full_replies=True) as (keeper, actors, hosts):
        for _ in range(120):
            hosts.restart_host(0)
            hosts.app_down = {0}
            await asyncio.sleep(downtime_seconds)
            hosts.app_down = set()
            await asyncio.sleep(5 - downtime_seconds)
        max_sweep_count = 20 + 600 / 30
        assert 20 < count_sweeps(keeper) - 1 <= max_sweep_count
        assert len(actors.all_start_times) <= 500 * (max_sweep_count + 1) + 2 * 600
        await asyncio.sleep(32)
        assert len(hosts.listening) == 500


@pytest.mark.parametrize(("touch_seconds", "period_seconds"), [(0.01, 30), (5, 100)])
async def test_continuous_hints_cause_a_burst_and_then_one_sweep_per_period(touch_seconds, period_seconds):
    async with run_keeper(create_running_records(*generate_ids(10)), max_in_flight=1) as (keeper, source, actors):
        actors.set_outcomes(lambda _: None, touch_seconds)
        await keeper.run_sweep("startup")
        for _ in range(10_000):
            keeper.add_hint(Hint("notice"))
            await asyncio.sleep(0.1)
        last_hint_at = get_loop_time()
        assert 20 < count_sweeps(keeper) - 1 <= 20 + 1000 / period_seconds
        assert len(source.load_times) <= 22 + 1000 / 30
        await asyncio.sleep(4 * period_seconds)
        assert all(times[-1] > last_hint_at - 0.1 for times in actors.start_times.values())


async def test_a_hint_touches_known_workers_immediately_and_new_workers_after_its_reload():
    async with run_keeper([*create_running_records("old"), *create_running_records("other", actor_type="Other")]) as (
        keeper,
        source,
        actors,
    ):
        await keeper.run_sweep("startup")
        source.records, source.seconds, started_at = (
            [*source.records, *create_running_records("new")],
            5,
            get_loop_time(),
        )
        keeper.add_hint(Hint("notice", "WorkerActor"))
        await asyncio.sleep(10)
    touch_delays = {
        name: [round(time - started_at) for time in times if time >= started_at]
        for name, times in actors.start_times.items()
    }
    assert touch_delays == {"old": [0], "new": [5], "other": []}


async def test_a_deferred_hint_is_delayed_and_not_dropped():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        await keeper.run_sweep("startup")
        started_at = get_loop_time()
        keeper.defer_hints(3)
        keeper.add_hint(Hint("notice"))
        await asyncio.sleep(10)
    assert round(actors.start_times["a"][1] - started_at) == 3


async def test_repeated_deferrals_do_not_starve_a_hint():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        await keeper.run_sweep("startup")
        keeper.add_hint(Hint("notice"))
        for _ in range(40):
            keeper.defer_hints(1)
            await asyncio.sleep(0.25)
    assert len(actors.start_times["a"]) == 2


async def test_probes_cannot_starve_a_sweep_under_a_rate_limit():
    async with run_probed_keeper(30, 3, has_full_replies=True, max_per_second=1) as (keeper, _, _):
        assert (await asyncio.wait_for(keeper.run_sweep("timer"), 70)).touched == 30


async def test_a_failing_signal_is_logged_once_and_is_retried(get_logs):
    class FlakySignal:
        name, start_count = "flaky", 0

        async def iter_hints(self):
            self.start_count += 1
            if self.start_count < 6:
                raise SignalError("no answer")
            yield Hint("flaky")
            await hang_forever()

    hints = []
    supervisor = supervise_signal(FlakySignal(), hints.append)
    async with run_in_background(supervisor.run()):
        await asyncio.sleep(8.9)
        assert (supervisor.problem, hints) == ("no answer", [])
        await asyncio.sleep(2.7)
        assert (supervisor.problem, hints) == (None, [Hint("flaky")])
    assert [line["log_level"] for line in get_logs()] == ["warning", "info"]


async def test_a_busy_workers_touch_is_not_cancelled_when_its_hosts_only_other_worker_moves():
    async with run_keeper(create_running_records("busy", "other")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="a"))
        await keeper.run_sweep("startup")
        async with run_in_background(supervise_signal(ProbeSignal(keeper, 1), keeper.add_hint).run()):
            actors.set_outcomes(
                lambda worker: hang_forever if worker.id == "busy" else Outcome(State.LISTENING, host="a")
            )
            await asyncio.sleep(13)
            actors.set_outcomes(
                lambda worker: hang_forever if worker.id == "busy" else Outcome(State.LISTENING, host="b")
            )
            await asyncio.sleep(300)
            assert keeper.get_status().overdue_touches == 1 and not actors.cancellations
