"""Compares each reported incident with the simulated loss, in virtual time."""

import asyncio

import pytest

from dapr_keepalive.core.model import Cause, Hint, Outcome, Reason, State, create_failure
from dapr_keepalive.core.status.descriptions import describe_incident
from dapr_keepalive.core.status.values import WorkerQuery
from tests.rig.cluster import generate_ids
from tests.rig.fake_hosts import run_probed_keeper
from tests.rig.fakes import APP_DOWN, RAISED, UNSERVED, create_running_records, get_loop_time, hang_forever, run_keeper

pytestmark = pytest.mark.looptime


def list_incidents_after_startup(keeper):
    return [each for each in keeper.get_status().incidents if each.cause is not Cause.FOUND_DEAF]


@pytest.mark.parametrize("outage_type", ["unroutable", "app down"])
@pytest.mark.parametrize("outage_seconds", [2.5, 23, 200])
@pytest.mark.parametrize("has_full_replies", [True, False])
async def test_an_outage_of_the_only_host_is_one_incident_with_its_actual_duration(
    outage_type, outage_seconds, has_full_replies, get_logs
):
    async with run_probed_keeper(40, 1, has_full_replies=has_full_replies) as (keeper, _, hosts):
        await asyncio.sleep(100)
        hosts.restart_host(0)
        hosts.unroutable_until, hosts.app_down = (
            (get_loop_time() + outage_seconds, set()) if outage_type == "unroutable" else (0, {0})
        )
        await asyncio.sleep(outage_seconds)
        hosts.app_down = set()
        await asyncio.sleep(60)
        for _ in range(60):
            await keeper.run_sweep("timer")
        [incident] = list_incidents_after_startup(keeper)
    # Dapr's retries hide a short outage, and an empty reply cannot show that the host is new.
    cause = (
        "host_unresponsive"
        if (outage_type, outage_seconds, has_full_replies) == ("unroutable", 2.5, False)
        else "host_lost"
    )
    assert (incident.cause, incident.workers, incident.bound) == (cause, 40, None if has_full_replies else "at_most")
    assert (incident.healed_workers, incident.failing_workers) == (40, 0)
    assert incident.hosts == (["host0"] if has_full_replies else [])
    assert outage_seconds <= incident.deaf_seconds <= outage_seconds + 2.1
    assert (incident.ended - incident.began).total_seconds() == pytest.approx(incident.deaf_seconds, abs=0.01)
    assert get_logs("incident ended")[-1]["deaf_seconds"] == incident.deaf_seconds


@pytest.mark.parametrize("another_replica_heals", [False, True])
async def test_a_quick_restart_of_one_host_counts_only_its_workers(another_replica_heals):
    async with run_probed_keeper(900, 3, has_full_replies=True) as (keeper, _, hosts):
        await asyncio.sleep(100)
        hosts.restart_host(1)
        lost_count = 900 - len(hosts.listening)
        if another_replica_heals:
            hosts.listening = set(generate_ids(900))
        await asyncio.sleep(20)
        [incident] = list_incidents_after_startup(keeper)
    assert (incident.cause, incident.workers, incident.bound) == ("host_lost", lost_count, None)
    assert incident.deaf_seconds < 2


async def test_a_host_that_keeps_its_name_through_a_loss_is_measured_from_its_last_probe():
    async with run_probed_keeper(900, 3, has_full_replies=True) as (keeper, _, hosts):
        await asyncio.sleep(100)
        hosts.listening -= (lost_ids := {name for name in generate_ids(900) if hosts.get_host_index(name) == 1})
        await asyncio.sleep(20)
        [incident] = list_incidents_after_startup(keeper)
    assert (incident.cause, incident.workers, incident.bound) == ("deactivated", len(lost_ids), None)
    assert incident.deaf_seconds < 2


async def test_a_transient_touch_failure_on_an_unaffected_host_is_excluded_from_the_incident():
    async with run_probed_keeper(900, 3, has_full_replies=True) as (keeper, actors, hosts):
        await asyncio.sleep(100)
        hosts.listening -= (lost_ids := {name for name in generate_ids(900) if hosts.get_host_index(name) == 1})
        failing_id, fails_until = (
            next(name for name in reversed(generate_ids(900)) if name not in lost_ids),
            get_loop_time() + 4,
        )
        actors.handle_touch = lambda worker: (
            asyncio.sleep(0, APP_DOWN)
            if worker.id == failing_id and get_loop_time() < fails_until
            else hosts.handle_touch(worker)
        )
        await asyncio.sleep(2)
        assert keeper.get_status().types[0].states[State.FAILING] == 1
        await asyncio.sleep(20)
        [incident] = list_incidents_after_startup(keeper)
    assert incident.workers == len(lost_ids) and incident.deaf_seconds < 2


async def test_a_loss_that_only_the_timer_detects_has_an_upper_bound_as_its_duration():
    async with run_keeper(create_running_records("a", "b")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="h"))
        await keeper.run_sweep("startup")
        await asyncio.sleep(600)
        actors.set_outcomes(lambda worker: Outcome(State.LISTENING, host="h", healed=worker.id == "a"))
        await keeper.run_sweep("timer")
        [incident] = keeper.get_status().incidents
    assert (incident.cause, incident.workers, incident.bound) == ("deactivated", 1, "at_most")
    assert round(incident.deaf_seconds) == 600


async def test_neither_a_hint_without_lost_workers_nor_an_actor_error_opens_an_incident():
    async with run_keeper(create_running_records("a", "b")) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: RAISED if worker.id == "a" else Outcome(State.LISTENING, host="h"))
        await keeper.run_sweep("startup")
        keeper.add_hint(Hint("placement", cause=Cause.HOST_JOINED, healthy_at=get_loop_time()))
        assert keeper.get_status().types[0].healing
        await asyncio.sleep(10)
        assert not keeper.get_status().incidents and not keeper.get_status().types[0].healing


async def test_a_worker_that_does_not_heal_keeps_its_incident_open_and_the_next_loss_opens_another():
    async with run_probed_keeper(90, 3, has_full_replies=True) as (keeper, actors, hosts):
        await asyncio.sleep(10)
        hosts.restart_host(hosts.get_host_index("w1"))
        actors.handle_touch = lambda worker: (
            asyncio.sleep(0.1, RAISED) if worker.id == "w1" else hosts.handle_touch(worker)
        )
        await asyncio.sleep(60)
        hosts.restart_host((hosts.get_host_index("w1") + 1) % 3)
        await asyncio.sleep(60)
        assert [bool(each.ended) for each in list_incidents_after_startup(keeper)] == [True, False]
        actors.handle_touch = hosts.handle_touch
        await keeper.run_sweep("poke")
        await asyncio.sleep(10)
        assert [round(each.deaf_seconds, -1) for each in list_incidents_after_startup(keeper)] == [0, 120]


async def test_a_worker_that_healed_itself_long_before_its_touch_was_deaf_only_until_then():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="h"))
        await keeper.run_sweep("startup")
        await asyncio.sleep(600)
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="h", healed=True, healed_seconds=590))
        await keeper.run_sweep("timer")
        assert [round(each.deaf_seconds) for each in keeper.get_status().incidents] == [10]


def get_worker_status(keeper, actor_id):
    return keeper.list_workers(WorkerQuery(search=actor_id)).workers[0]


@pytest.mark.parametrize("failing_index", range(6))
async def test_a_worker_that_still_fails_is_reported_separately_from_the_workers_that_healed(failing_index):
    async with run_probed_keeper(6, 1, has_full_replies=True) as (keeper, actors, hosts):
        await asyncio.sleep(10)
        hosts.restart_host(0)
        hosts.unroutable_until, failing_id = get_loop_time() + 2, f"w{failing_index}"

        async def handle_touch(worker):
            outcome = await hosts.handle_touch(worker)
            return RAISED if worker.id == failing_id else outcome

        actors.handle_touch = handle_touch
        await asyncio.sleep(77)
        [incident], status = list_incidents_after_startup(keeper), keeper.get_status()
        assert get_worker_status(keeper, failing_id).host is None
    assert (incident.cause, incident.hosts, incident.ended) == ("host_lost", ["host0"], None)
    assert (incident.workers, incident.healed_workers, incident.failing_workers) == (6, 5, 1)
    assert 2 <= incident.median_deaf_seconds <= incident.slowest_heal_seconds <= 4.1
    assert 77 <= incident.deaf_seconds <= 79
    assert "5 healed in " in describe_incident(incident) and "1 still failing" in describe_incident(incident)
    assert [(host.name, host.workers) for host in status.types[0].by_host] == [("host0'", 5)]


async def test_a_worker_that_hangs_after_its_host_was_replaced_is_not_shown_on_the_old_host():
    async with run_probed_keeper(6, 1, has_full_replies=True) as (keeper, actors, hosts):
        hosts.restart_host(0)
        actors.handle_touch = lambda worker: hang_forever() if worker.id == "w3" else hosts.handle_touch(worker)
        await asyncio.sleep(30)
        worker = get_worker_status(keeper, "w3")
        assert (worker.trouble.reason, worker.host) == ("timeout", None)
        assert [host.name for host in keeper.get_status().types[0].by_host] == ["host0'"]


async def test_a_type_that_never_had_a_host_has_no_incident():
    async with run_keeper(create_running_records("a", "b")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: UNSERVED)
        await keeper.run_sweep("startup")
        keeper.add_hint(Hint("placement", cause=Cause.HOST_LOST, healthy_at=get_loop_time()))
        await asyncio.sleep(60)
        status = keeper.get_status()
    assert not status.incidents and status.types[0].parked.bound == "at_least"


@pytest.mark.parametrize("has_full_replies", [True, False])
@pytest.mark.parametrize("worker_count", [1, 30])
async def test_one_hung_worker_opens_no_incident(worker_count, has_full_replies):
    async with run_probed_keeper(worker_count, 1, has_full_replies=has_full_replies) as (keeper, actors, hosts):
        await asyncio.sleep(10)
        actors.handle_touch = lambda worker: hang_forever() if worker.id == "w0" else hosts.handle_touch(worker)
        await asyncio.sleep(60)
        assert keeper.get_status().count_workers(State.FAILING) == 1 and not list_incidents_after_startup(keeper)


@pytest.mark.parametrize(
    ("outcome", "has_full_replies"),
    [
        (APP_DOWN, True),
        (create_failure(Reason.DAPR_ERROR, "connection reset by peer"), True),
        (create_failure(Reason.DAPR_ERROR, "connection reset by peer"), False),
        (create_failure(Reason.SIDECAR, "connection reset by peer"), False),
    ],
)
async def test_one_failed_call_opens_no_incident(outcome, has_full_replies):
    async with run_probed_keeper(30, 1, has_full_replies=has_full_replies) as (keeper, actors, hosts):
        await asyncio.sleep(10)
        outcomes = [outcome]
        actors.handle_touch = lambda worker: (
            asyncio.sleep(0, outcomes.pop()) if outcomes else hosts.handle_touch(worker)
        )
        await asyncio.sleep(60)
        assert not outcomes and not list_incidents_after_startup(keeper)


@pytest.mark.parametrize("worker_count", [1, 30])
async def test_a_worker_that_failed_before_a_restart_adds_no_incident_when_it_recovers(worker_count):
    async with run_probed_keeper(worker_count, 1, has_full_replies=True) as (keeper, actors, hosts):
        actors.handle_touch = lambda worker: (
            asyncio.sleep(0, RAISED) if worker.id == "w0" else hosts.handle_touch(worker)
        )
        await keeper.run_sweep("poke")
        await asyncio.sleep(60)
        hosts.restart_host(0)
        await asyncio.sleep(60)
        incidents_before = list_incidents_after_startup(keeper)
        actors.handle_touch = hosts.handle_touch
        await keeper.run_sweep("poke")
        await asyncio.sleep(10)
        assert list_incidents_after_startup(keeper) == incidents_before
    assert [incident.workers for incident in incidents_before] == ([29] if worker_count > 1 else [])


async def test_a_paused_host_is_reported_as_unresponsive_and_not_as_lost():
    async with run_probed_keeper(90, 3, has_full_replies=True) as (keeper, actors, hosts):
        await asyncio.sleep(10)
        resumes_at = get_loop_time() + 25

        async def handle_touch(worker):
            await asyncio.sleep(max(0, resumes_at - get_loop_time()) if hosts.get_host_index(worker.id) == 1 else 0)
            return await hosts.handle_touch(worker)

        actors.handle_touch = handle_touch
        await asyncio.sleep(60)
        [incident] = list_incidents_after_startup(keeper)
    assert (incident.cause, incident.hosts) == ("host_unresponsive", ["host1"]) and 25 <= incident.deaf_seconds <= 27


async def test_a_host_whose_only_worker_moves_to_a_new_host_is_not_reported_as_lost():
    async with run_keeper(create_running_records("a")) as (keeper, _, actors):
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="old"))
        await keeper.run_sweep("startup")
        actors.set_outcomes(lambda _: Outcome(State.LISTENING, host="new", healed=True))
        await keeper.run_sweep("poke")
        [incident] = keeper.get_status().incidents
    assert (incident.cause, incident.hosts) == ("moved", [])


async def test_the_age_of_a_failure_is_a_lower_bound_until_this_process_has_seen_a_success():
    async with run_keeper(create_running_records("a", "b")) as (keeper, _, actors):
        actors.set_outcomes(lambda worker: RAISED if worker.id == "a" else None)
        await keeper.run_sweep("startup")
        actors.set_outcomes(lambda _: RAISED)
        await keeper.run_sweep("poke")
        await asyncio.sleep(16)
        assert [get_worker_status(keeper, actor_id).trouble.bound for actor_id in "ab"] == ["at_least", None]
        assert round(keeper.get_status().uptime_seconds) == 16
