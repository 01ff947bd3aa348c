"""Tests the kit's test harness, and through it the kit's public API."""

import threading

import pytest
from dapr.serializers import DefaultJSONSerializer
from opentelemetry import baggage, trace

from dapr_keepalive.kit import Topic, Worker
from dapr_keepalive.kit.testing import running

INPUT_TOPIC, OUTPUT_TOPIC = Topic("p", "in"), Topic("p", "out")


class EchoWorker(Worker):
    async def topics(self):
        return [Topic("p", name) for name in self.config or ["in"]]

    async def on_message(self, message):
        await self._state_manager.set_state("last", message.data.decode())
        if message.data == b"raise":
            raise RuntimeError("as asked")
        if message.data == b"stop":
            await self.stop()
        await self.publish(OUTPUT_TOPIC, f"{trace.get_current_span().get_span_context().trace_id:x}")

    async def on_delete(self):
        await self._state_manager.try_remove_state("last")


async def test_a_handlers_exception_propagates_to_the_test_and_its_state_changes_are_discarded():
    async with running(EchoWorker) as worker:
        await worker.send(b"fine")
        with pytest.raises(RuntimeError, match="as asked"):
            await worker.send(b"raise")
        assert worker.state("last") == "fine"


async def test_topics_follow_the_configuration_a_stop_and_a_delete():
    async with running(EchoWorker, config=["a", "b"]) as worker:
        assert worker.topics == [Topic("p", "a"), Topic("p", "b")]
        await worker.call("Start", ["in"])
        await worker.send(b"stop", INPUT_TOPIC)
        with pytest.raises(LookupError, match="not subscribed"):
            await worker.send(b"more")
        await worker.call("Delete")
        assert [worker.state(key) for key in ("keepalive", "keepalive-config", "last")] == [None] * 3


async def test_each_message_is_handled_in_its_own_trace():
    async with running(EchoWorker) as worker:
        await worker.send(1, traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")
        await worker.send(2)
        assert worker.published == [(OUTPUT_TOPIC, "ab" * 16), (OUTPUT_TOPIC, "0")]


async def test_a_factory_creates_each_worker():
    class InjectedWorker(EchoWorker):
        def __init__(self, context, actor_id, received):
            super().__init__(context, actor_id)
            self.received = received

        async def on_message(self, message):
            self.received.append(message.json())

    received = []
    async with running(
        InjectedWorker, factory=lambda cls, context, actor_id: cls(context, actor_id, received)
    ) as worker:
        await worker.send(7)
    assert received == [7]


async def test_a_synchronous_handler_runs_once_and_in_a_thread():
    threads = []

    class SynchronousWorker(EchoWorker):
        def on_message(self, message):
            threads.append(threading.current_thread())

    async with running(SynchronousWorker) as worker:
        await worker.send(1)
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


async def test_a_workers_own_state_uses_its_serializer_and_the_kits_does_not():
    class WrappingSerializer(DefaultJSONSerializer):
        def serialize(self, value, custom_hook=None):
            return super().serialize({"wrapped": value})

    async with running(EchoWorker, state_serializer=WrappingSerializer()) as worker:
        await worker.send(b"text")
        assert (worker.state("last"), worker.state("keepalive")) == ({"wrapped": "text"}, {"status": "running"})


async def test_a_messages_baggage_is_current_in_its_handler_and_in_no_other():
    class BaggageWorker(EchoWorker):
        async def on_message(self, message):
            await self.publish(OUTPUT_TOPIC, baggage.get_baggage("tenant"))

    async with running(BaggageWorker) as worker:
        await worker.send(1, baggage="tenant=north")
        await worker.send(2)
        assert worker.published == [(OUTPUT_TOPIC, "north"), (OUTPUT_TOPIC, None)]


async def test_topics_that_differ_only_in_their_metadata_are_both_subscribed():
    class RoutingKeyWorker(EchoWorker):
        async def topics(self):
            return [Topic("p", "in", {"routingKey": key}) for key in "aba"]

    async with running(RoutingKeyWorker) as worker:
        assert worker.topics == [INPUT_TOPIC, INPUT_TOPIC]
