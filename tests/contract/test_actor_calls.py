"""Tests how Dapr handles an actor call, and how the product classifies the result."""

import asyncio
import time
from dataclasses import replace

import pytest

from dapr_keepalive.core.model import Reason, State, WorkerId
from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar, build_actor_path
from dapr_keepalive.sidecar.failures import classify_error
from dapr_keepalive.sidecar.metadata import read_metadata
from dapr_keepalive.sidecar.touch import ERROR_HEADER, SidecarToucher
from dapr_keepalive.sidecar.versions import DEFAULT_VERSION, parse_version


async def send_touch(sidecar, actor_id, method="Touch", actor_type="PlainActor"):
    return await SidecarToucher(sidecar, method).touch_worker(WorkerId(actor_type, actor_id))


async def wait_until_async(condition, description):
    await asyncio.to_thread(wait_until, condition, description, 15)


def start_held_call(sidecar, actor_id):
    path = build_actor_path("PlainActor", actor_id, "method", "Hold")
    return asyncio.create_task(sidecar.send_request("POST", path, timeout=None))


@pytest.mark.parametrize("actor_id", ["a b", "a+b", "o'k", "zürich", "a&b=c;d", "a:b@c", "...", " x ", "a||b", "日本"])
async def test_a_touch_reaches_exactly_the_actor_with_the_given_id(cluster, sidecar, actor_id):
    touches_before = cluster.get_activity()["touches"]
    assert (await send_touch(sidecar, actor_id)).state is State.REACHED
    assert cluster.get_activity()["touches"] == touches_before | {actor_id: 1}


@pytest.mark.parametrize("actor_id", ["a/b", "a\\b", "a#b", "a?b", "a\nb", "a\x7fb"])
async def test_dapr_rejects_the_ids_that_the_toucher_rejects(sidecar, actor_id):
    reply = await sidecar.send_request("POST", build_actor_path("PlainActor", actor_id, "method", "Touch"), timeout=10)
    assert classify_error(sidecar.parse_error(reply)).reason is Reason.BAD_ID
    assert (await send_touch(sidecar, actor_id)).reason is Reason.BAD_ID


@pytest.mark.parametrize(("path", "decoded_id"), [("p%2541", "pA"), ("p+q", "p q")])
async def test_dapr_decodes_percent_twice_and_plus_as_a_space(cluster, sidecar, path, decoded_id):
    await sidecar.call_api("POST", f"actors/PlainActor/{path}/method/Touch", timeout=10)
    assert decoded_id in cluster.get_activity()["touches"]


@pytest.mark.parametrize("actor_id", ["q%41", ".", ".."])
async def test_an_id_that_would_be_misrouted_is_never_sent(cluster, sidecar, actor_id):
    touches_before = cluster.get_activity()["touches"]
    assert (await send_touch(sidecar, actor_id)).reason is Reason.BAD_ID
    assert cluster.get_activity()["touches"] == touches_before


async def test_a_type_with_no_host_is_unserved(sidecar):
    outcome = await send_touch(sidecar, "a", actor_type="Nobody")
    assert (outcome.reason, outcome.is_unserved) == (Reason.NO_HOST, True)


async def test_an_actor_that_raises_is_an_actor_error(cluster, sidecar):
    cluster.set_fault_settings(raise_on_touch={"raiser": True})
    outcome = await send_touch(sidecar, "raiser")
    assert outcome.reason is Reason.ACTOR_ERROR and "this actor is broken" in outcome.detail


async def test_a_python_host_without_the_method_fails_and_does_not_activate(cluster, sidecar):
    assert (await send_touch(sidecar, "unborn", "TouchAsync")).reason is Reason.ACTOR_ERROR
    assert "unborn" not in cluster.get_activity()["activations"]


@pytest.mark.parametrize(("status", "expected_text"), [(404, "actor method not found"), (204, "(204)")])
async def test_only_200_from_the_host_is_success(sidecar, status, expected_text):
    outcome = await send_touch(sidecar, "a", f"Answer{status}")
    assert outcome.reason is Reason.ACTOR_ERROR and expected_text in outcome.detail


async def test_a_dotnet_exception_is_a_200_with_a_header(sidecar):
    url = sidecar.base_url + build_actor_path("PlainActor", "a", "method", "Answer200")
    async with sidecar.session.post(url, data=b'"as .NET raises"') as response:
        assert response.status == 200 and ERROR_HEADER in response.headers


async def test_a_wrong_token_is_classified_as_a_sidecar_failure(sidecar):
    async with Sidecar(replace(sidecar.endpoint, token="wrong")) as unauthorized_sidecar:
        outcome = await send_touch(unauthorized_sidecar, "a")
    assert outcome.reason is Reason.SIDECAR and "DAPR_API_TOKEN" in outcome.detail


async def test_a_touch_waits_for_a_busy_actors_turn(cluster, sidecar):
    held_call = start_held_call(sidecar, "busy")
    await wait_until_async(lambda: cluster.get_activity()["holding"].get("busy"), "the turn lock to be acquired")
    waiting_touch = asyncio.create_task(send_touch(sidecar, "busy"))
    assert not (await asyncio.wait([waiting_touch], timeout=1))[0]
    cluster.release_held_calls()
    assert (await waiting_touch).state is State.REACHED and (await held_call).status == 200


async def test_cancelling_a_waiting_call_lets_two_calls_run_concurrently_only_before_dapr_1_18_8(dapr_or_stand_in):
    cluster = dapr_or_stand_in.start()  # The shared cluster's short idle timeout would also end the turn.
    async with Sidecar(Endpoint(f"http://127.0.0.1:{cluster.client.http_port}", "")) as sidecar:
        version = parse_version((await read_metadata(sidecar)).runtime_version) or DEFAULT_VERSION
        first_call = start_held_call(sidecar, "locked")
        await wait_until_async(lambda: cluster.get_activity()["holding"].get("locked"), "the turn lock to be acquired")
        second_call = start_held_call(sidecar, "locked")
        await asyncio.sleep(0.3)
        waiting_touch = asyncio.create_task(send_touch(sidecar, "locked"))
        await asyncio.sleep(0.3)
        assert cluster.get_activity()["most_at_once"]["locked"] == 1
        waiting_touch.cancel()
        if version < (1, 18, 8):
            await wait_until_async(
                lambda: cluster.get_activity()["most_at_once"]["locked"] == 2, "two calls to run concurrently"
            )
        else:
            await asyncio.sleep(1)
            cluster.release_held_calls()
            await first_call
            await wait_until_async(lambda: cluster.get_activity()["holding"]["locked"], "the second call's turn")
            assert cluster.get_activity()["most_at_once"]["locked"] == 1
        cluster.release_held_calls()
        await asyncio.gather(first_call, second_call)


async def test_cancelling_a_running_call_releases_the_turn_lock_but_python_keeps_running_it(cluster, sidecar):
    running_call = start_held_call(sidecar, "abandoned")
    await wait_until_async(lambda: cluster.get_activity()["holding"].get("abandoned"), "the turn lock to be acquired")
    running_call.cancel()
    assert (await send_touch(sidecar, "abandoned")).state is State.REACHED
    assert cluster.get_activity()["holding"]["abandoned"] == 1
    cluster.release_held_calls()


async def test_a_touch_resets_the_idle_timer(cluster, sidecar):
    await send_touch(sidecar, "neglected")
    deadline = time.monotonic() + 20
    while "neglected" in cluster.get_activity()["active"] and time.monotonic() < deadline:
        await send_touch(sidecar, "tended")
        await asyncio.sleep(0.3)
    await asyncio.sleep(1)
    deactivations = cluster.get_activity()["deactivations"]
    assert "neglected" in deactivations and "tended" not in deactivations


async def test_a_killed_app_with_a_running_sidecar_is_no_host_but_its_type_is_still_served(cluster, sidecar):
    host = cluster.hosts[0]
    host.app.kill()
    await asyncio.sleep(0.5)  # Until the sidecar has dropped its pooled connections, a call fails with a reset.
    try:
        outcome = await send_touch(sidecar, "a")
    finally:
        host.app.start()
        host.wait_until_ready()
    assert (outcome.reason, outcome.is_unserved) == (Reason.NO_HOST, False)
