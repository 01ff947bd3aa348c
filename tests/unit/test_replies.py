"""Any reply from a sidecar or from placement results in a value or in one of the package's errors."""

import asyncio
from contextlib import aclosing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dapr_keepalive.core.errors import RosterError, SignalError
from dapr_keepalive.core.model import Backlog, Outcome, Reason, State, WorkerId
from dapr_keepalive.rosters.factory import RosterLocation, open_source
from dapr_keepalive.sidecar.contact import ContactWatch
from dapr_keepalive.sidecar.touch import SidecarToucher
from dapr_keepalive.signals.placement import PlacementWatch
from tests.rig.scripted_server import TOKEN, build_response, serve_responses


def build_dapr_error(message, code="ERR_ACTOR_INVOKE_METHOD", status=500):
    return build_response(status, {"errorCode": code, "message": message})


async def send_touch(reply):
    async with serve_responses(reply) as sidecar:
        return await SidecarToucher(sidecar, "Touch").touch_worker(WorkerId("T", "a"))


@pytest.mark.parametrize(
    ("reply", "reason", "is_unserved"),
    [
        (build_dapr_error("did not find address for actor 'T/a'"), Reason.NO_HOST, True),
        (build_dapr_error("", "ERR_ACTOR_NO_ADDRESS", 404), Reason.NO_HOST, True),
        (build_dapr_error("failed to invoke target 127.0.0.1:1 after 5 retries"), Reason.NO_HOST, False),
        (build_dapr_error("dial tcp 127.0.0.1:1: connection refused"), Reason.NO_HOST, False),
        (build_dapr_error("error from actor service: (500) did not find address for actor"), Reason.ACTOR_ERROR, False),
        (build_dapr_error("rpc error: code = Unavailable desc = connection error"), Reason.NO_HOST, False),
        (build_dapr_error("app is not in a healthy state"), Reason.NO_HOST, False),
        (build_dapr_error("failed to read response data: context canceled"), Reason.RESILIENCY, False),
        (build_dapr_error("circuit breaker is open"), Reason.RESILIENCY, False),
        (build_dapr_error("read tcp 127.0.0.1:1: connection reset by peer"), Reason.DAPR_ERROR, False),
        (build_dapr_error("an error that a later Dapr introduces"), Reason.DAPR_ERROR, False),
        (build_response(502, b"did not find address for actor"), Reason.SIDECAR, False),
        (build_dapr_error("x" * 500 + " did not find address for actor"), Reason.NO_HOST, True),
        (build_dapr_error("actor method not found: Touch"), Reason.ACTOR_ERROR, False),
        (build_response(200, b"boom", "X-DaprErrorResponseHeader: 1\r\n"), Reason.ACTOR_ERROR, False),
        (build_response(401, b"invalid api token"), Reason.SIDECAR, False),
        (build_dapr_error("", "ERR_ACTOR_NO_PLACEMENT", 400), Reason.SIDECAR, False),
        (build_dapr_error("", "ERR_ACTOR_RUNTIME_NOT_FOUND"), Reason.SIDECAR, False),
        (build_dapr_error("invalid request: invalid actorId", "ERR_BAD_REQUEST", 400), Reason.BAD_ID, False),
        (build_response(400, b"Client sent an HTTP request to an HTTPS server."), Reason.SIDECAR, False),
        (build_response(204), Reason.SIDECAR, False),
        (build_response(307, headers="Location: /elsewhere\r\n"), Reason.SIDECAR, False),
        (build_response(200, b"0123456789")[:-5], Reason.SIDECAR, False),
        (b"", Reason.SIDECAR, False),
        (build_response(200, {"listening": False}), Reason.NOT_LISTENING, False),
    ],
)
async def test_each_failure_reply_maps_to_its_reason(reply, reason, is_unserved):
    outcome = await send_touch(reply)
    assert (outcome.state, outcome.reason, outcome.is_unserved) == (State.FAILING, reason, is_unserved)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", Outcome(State.REACHED)),
        (b"null", Outcome(State.REACHED)),
        (b"<xml/>", Outcome(State.REACHED)),
        pytest.param(b"[" * 5_000_000, Outcome(State.REACHED), id="huge"),
        ({"listening": "yes", "host": 7, "healed": 1}, Outcome(State.REACHED)),
        ({"Host": "h", "Listening": True, "Healed": True}, Outcome(State.LISTENING, host="h", healed=True)),
        ('{"listening": true}', Outcome(State.LISTENING)),
        ({"running": False, "listening": False}, Outcome(State.STOPPED)),
        ({"running": False, "recorded": False}, Outcome(State.STOPPED, is_recorded=False)),
        ({"running": True}, Outcome(State.REACHED, is_running=True)),
        ({"waiting": 3, "waiting_seconds": 59.9, "failed": 0}, Outcome(State.REACHED)),
        ({"Waiting": 3, "WaitingSeconds": 60.5}, Outcome(State.BEHIND, backlog=Backlog(3, 60.5, 0))),
        ({"failed": 2, "attention": ["b", 7]}, Outcome(State.REACHED, backlog=Backlog(0, 0, 2), attention_ids=("b",))),
        ({"waiting_seconds": "inf", "failed": True, "waiting": 10**400, "attention": "b"}, Outcome(State.REACHED)),
    ],
)
async def test_a_successful_outcome_contains_only_the_valid_fields_of_the_reply(body, expected):
    assert await send_touch(build_response(200, body)) == expected


async def test_an_echoed_token_is_redacted():
    for reply in (build_dapr_error("x" * 360 + TOKEN * 3), build_response(200, {"host": TOKEN}), TOKEN.encode()):
        assert "token-" not in repr(await send_touch(reply))


FIELDS = ["host", "listening", "running", "errorCode", "message", "key", "data", "error", "tables", "default", "hosts"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*FIELDS, "actorRuntime"]), inner),
)
complete_replies = st.builds(
    build_response, st.sampled_from([200, 200, 204, 301, 400, 404, 500, 999]), json_values | st.binary(max_size=30)
)
replies = (
    complete_replies
    | st.binary(max_size=50)
    | st.builds(lambda reply, end: reply[:end], complete_replies, st.integers(0, 90))
)


@settings(max_examples=200)
@given(replies)
def test_no_reply_raises_an_unexpected_exception_type(reply):
    async def run_all_readers():
        async with serve_responses(build_response(200, ["a", "b"]), reply) as sidecar:
            with suppress(RosterError):
                source = open_source(RosterLocation("dapr://s/k", "", "worker:{id}", None, ""), sidecar)
                assert [len(batch) async for batch in source.read_batches()] == [2]
            outcome = await SidecarToucher(sidecar, "Touch").touch_worker(WorkerId("T", "a"))
            assert (outcome.state is State.FAILING) == bool(outcome.reason)
            assert outcome.reason or reply.startswith(b"HTTP/1.1 200")
            assert not (await ContactWatch(sidecar).check_contact()).ok
            with suppress(SignalError):
                async with aclosing(PlacementWatch([sidecar.endpoint.http], "default").iter_hints()) as hints:
                    assert await anext(hints) is None

    asyncio.run(run_all_readers())
