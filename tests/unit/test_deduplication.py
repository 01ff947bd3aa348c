"""Each CloudEvent changes a worker's state once. The real kit runs on the in-memory sidecar, with injected faults."""

import asyncio
import json

import pytest

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit import Message, Topic, Worker
from dapr_keepalive.kit.inbox import digests
from dapr_keepalive.kit.inbox.digests import DIGESTS_PER_SEGMENT, MAX_SEGMENTS, DigestWindow, compute_digest
from dapr_keepalive.kit.inbox.queue import MessageQueue, QueueLimits
from dapr_keepalive.kit.testing import running

TOPIC = Topic("pubsub", "events")


class DeduplicatedCounter(Worker):
    async def topics(self):
        return [TOPIC]

    async def on_message(self, message):
        if message.json() != "stateless":
            _, count = await self._state_manager.try_get_state("count")
            await self._state_manager.set_state("count", (count or 0) + 1)


def make_message(data=b"1", topic=TOPIC, **attributes):
    return Message("1", topic, data, "application/json", "", "", {"id": "1"} | attributes)


async def test_a_redelivery_is_deduplicated_after_a_restart_and_a_different_event_with_its_id_is_not():
    async with running(DeduplicatedCounter) as harness:
        for _ in range(2):
            await harness.send("first", id="1")
            await harness.send("first", id="1")
            await harness.restart()
        assert harness.state("count") == 1
        await harness.send("second", id="1")
        await harness.send("first", id="1", subject="other")
        assert harness.state("count") == 3


async def test_a_handler_that_saves_no_state_causes_no_write():
    async with running(DeduplicatedCounter) as harness:
        state_before = dict(harness._sidecar.state)
        await harness.send("stateless")
        assert harness._sidecar.state == state_before


async def test_delete_removes_the_digests():
    async with running(DeduplicatedCounter) as harness:
        for number in range(DIGESTS_PER_SEGMENT + 1):
            await harness.send(1, id=str(number))
        await harness.call("Delete")
        assert [key for actor_type, _, key in harness._sidecar.state if actor_type == "DeduplicatedCounter"] == [
            "count"
        ]
        await harness.call("Start")
        await harness.send(1, id="0")
        assert harness.state("count") == DIGESTS_PER_SEGMENT + 2


@pytest.mark.parametrize("applied_when", ["never", "before the error", "before the retry reads"])
async def test_a_transaction_that_fails_counts_once_whenever_the_store_applies_it(monkeypatch, applied_when):
    async with running(DeduplicatedCounter) as harness:
        send_request, late_requests, failures = harness._sidecar.send_request, [], [SidecarError("it timed out")]

        async def send_faulty_request(method, path, body=None, **options):
            if path.endswith("/state/count") and late_requests:
                await late_requests.pop()
            if method == "PUT" and b'"count"' in body and failures:
                if applied_when == "before the error":
                    await send_request(method, path, body, **options)
                elif applied_when != "never":
                    late_requests.append(send_request(method, path, body, **options))
                raise failures.pop()
            return await send_request(method, path, body, **options)

        monkeypatch.setattr(harness._sidecar, "send_request", send_faulty_request)
        await harness.send(1)
        assert not failures and not late_requests and harness.state("count") == 1


def test_only_an_event_with_an_id_has_a_digest_and_it_covers_the_topic():
    assert compute_digest(make_message(id="")) is None
    assert compute_digest(make_message()) != compute_digest(make_message(topic=Topic("pubsub", "other")))


def test_redeliveries_of_a_waiting_message_share_its_entry_and_count_toward_the_limit():
    queue, message, acknowledged = MessageQueue("s", QueueLimits(10, 1000)), make_message(), []
    for delivery in range(10):
        queue.add(message, 1, lambda each=delivery: acknowledged.append(each), 0, compute_digest(message))
    assert (len(queue), queue.utilization, acknowledged) == (1, 1, [])
    queue.mark_handled(queue.head.key)
    assert (queue.utilization, sorted(acknowledged)) == (0, list(range(10)))


def test_a_handoff_that_reaches_the_same_host_keeps_the_message():
    queue, message = MessageQueue("s", QueueLimits(10, 1000)), make_message()
    for _ in ("from the broker", "from the handoff"):
        queue.add(message, 1, lambda: None, 0, compute_digest(message))
    entry = queue.head
    queue.confirm_batch(queue.prepare_batch(now=1))
    queue.mark_handed_off(entry)
    assert queue.head.message == message and queue.write_due_at is None


class DictState(dict):
    async def get(self, key, **_):
        return super().get(key, b"")

    async def transact(self, operations):
        self.update(operations)


@pytest.mark.parametrize(
    ("interval_seconds", "retained_count", "max_loaded_segments"),
    [(0.001, 10_000, MAX_SEGMENTS), (1, 300, 3), (86_400, DIGESTS_PER_SEGMENT, 1)],
)
async def test_the_digest_window_is_bounded_and_retains_the_most_recent_digests(
    interval_seconds, retained_count, max_loaded_segments
):
    state, all_digests = DictState(), [compute_digest(make_message(id=str(number))) for number in range(12_000)]
    window = DigestWindow(state)
    for index, digest in enumerate(all_digests):
        await state.transact(window.prepare_digest(digest, index * interval_seconds))
        window.commit_digest(digest, index * interval_seconds)
    loaded_window = DigestWindow(state)
    assert all(await asyncio.gather(*map(loaded_window.contains, all_digests[-retained_count:])))
    assert not await loaded_window.contains(all_digests[0])
    head = json.loads(state[digests.HEAD_KEY])
    assert len(state) == MAX_SEGMENTS + 1 and head["end"] - head["first"] == max_loaded_segments
