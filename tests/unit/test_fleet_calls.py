"""Tests the bounds on an operator's calls, and the text of their errors, against a local HTTP server."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp import test_utils, web

from dapr_keepalive.core.model import Limits, WorkerId
from dapr_keepalive.fleet.bulk import MAX_FAILURES, BulkJob
from dapr_keepalive.fleet.pacer import Pacer
from dapr_keepalive.fleet.values import Action, BulkReport
from dapr_keepalive.fleet.worker_client import MAX_OVERDUE_CALLS, KitReply, WorkerClient
from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.kit_calls import ActorCallError, call_kit_method
from tests.rig.cluster import generate_ids
from tests.rig.scripted_server import TOKEN, build_response, serve_responses

WORKER = WorkerId("T", "a")
LIMITS = Limits(max_in_flight=8, touch_timeout=0.02)


@asynccontextmanager
async def serve_held_calls():
    """Yield a sidecar that answers no call until the event is set, and the count of calls that it has received."""
    call_counts, release_event = Counter(), asyncio.Event()

    async def answer_call(request):
        call_counts[request.path.removeprefix("/v1.0/actors/T/")] += 1
        await release_event.wait()
        return web.json_response({"failed": 0})

    async with (
        test_utils.RawTestServer(answer_call) as server,
        Sidecar(Endpoint(str(server.make_url("")), "")) as sidecar,
    ):
        yield sidecar, call_counts, release_event
        release_event.set()


async def wait_for_calls(call_counts, count):
    async with asyncio.timeout(30):
        while call_counts.total() < count:
            await asyncio.sleep(0.01)


async def test_a_hung_worker_gets_one_read_and_one_change_until_it_moves():
    hosts = {WORKER: "old"}
    async with serve_held_calls() as (sidecar, call_counts, _):
        client = WorkerClient(sidecar, LIMITS, hosts.get)
        for offset in range(5):
            for call in (client.list_messages(WORKER, offset), client.change_worker(WORKER, Action.STOP)):
                with pytest.raises(ActorCallError, match="no answer within"):
                    await call
        await wait_for_calls(call_counts, 2)
        assert call_counts == {"a/method/KeepaliveFailed": 1, "a/method/Stop": 1}
        hosts[WORKER] = "new"
        with pytest.raises(ActorCallError, match="may still take effect"):
            await client.change_worker(WORKER, Action.START)
        await wait_for_calls(call_counts, 3)


async def test_a_job_against_hung_hosts_bounds_its_open_calls_and_reports_each_failure():
    workers = [WorkerId("T", name) for name in generate_ids(5 * MAX_FAILURES)]
    async with serve_held_calls() as (sidecar, call_counts, _):
        report = BulkReport(Action.PAUSE, "0/1", len(workers))
        job = BulkJob(report, workers, WorkerClient(sidecar, LIMITS), Pacer(LIMITS), lambda: asyncio.sleep(0))
        await job.wait_for_report()
        await wait_for_calls(call_counts, MAX_OVERDUE_CALLS)
        assert call_counts.total() <= LIMITS.max_in_flight + MAX_OVERDUE_CALLS
    assert MAX_FAILURES <= len(report.failures) == report.done <= MAX_FAILURES + LIMITS.max_in_flight
    assert not report.is_clean


async def test_concurrent_jobs_share_the_limit_of_calls_in_flight():
    limits = Limits(max_in_flight=8)
    async with serve_held_calls() as (sidecar, call_counts, release_event):
        client, pacer = WorkerClient(sidecar, limits), Pacer(limits)
        jobs = [
            BulkJob(
                BulkReport(Action.STOP, "0/1", 20),
                [WorkerId("T", name) for name in generate_ids(20, prefix)],
                client,
                pacer,
                lambda: asyncio.sleep(0),
            )
            for prefix in "ab"
        ]
        await wait_for_calls(call_counts, 8)
        await asyncio.sleep(0.2)
        assert call_counts.total() == 8
        release_event.set()
        assert [(await job.wait_for_report()).changed for job in jobs] == [20, 20]


def quote_app_error(message):
    return f"error invoke actor method: error from actor service: (500) {json.dumps({'message': message})}"


@pytest.mark.parametrize(
    ("dapr_message", "expected_detail"),
    [
        (quote_app_error(repr(ValueError('it\'s "bad"'))), 'Start failed: ValueError: it\'s "bad"'),
        (quote_app_error(repr(KeyError())), "Start failed: KeyError"),
        (quote_app_error(repr(OSError(2, "gone"))), "Start failed: FileNotFoundError: 2, 'gone'"),
        (quote_app_error("Odd(<object at 0x1>)"), "Start failed: Odd: <object at 0x1>"),
        (quote_app_error(f"the token is {TOKEN}"), "Start failed: the token is ***"),
        ("error from actor service: (500) {broken}", "Start failed: error from actor service: (500) {broken}"),
    ],
)
async def test_an_actors_exception_is_taken_out_of_daprs_message(dapr_message, expected_detail):
    response = build_response(500, {"errorCode": "ERR_ACTOR_INVOKE_METHOD", "message": dapr_message})
    async with serve_responses(response) as sidecar:
        with pytest.raises(ActorCallError) as raised:
            await call_kit_method(sidecar, WORKER, "Start", b"", KitReply)
    assert raised.value.detail == expected_detail
