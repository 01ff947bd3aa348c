"""Tests typed messages, the worker's logger, its hooks and its metrics, through the kit's test harness."""

import asyncio
import logging
import threading
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import pytest
from prometheus_client import REGISTRY
from pydantic import BaseModel, Field

from dapr_keepalive.core.errors import OutageError
from dapr_keepalive.kit import Message, Topic, Worker
from dapr_keepalive.kit.lifecycle import handlers
from dapr_keepalive.kit.testing import running

OUTPUT_TOPIC = Topic("p", "out")


class Order(BaseModel):
    order_id: int = Field(alias="orderId", gt=0)
    price: Decimal
    placed_at: datetime


@dataclass
class Shipment:
    label: bytes
    orders: list[Order]


ORDER = Order(orderId=7, price=Decimal("0.10000000000000000001"), placed_at=datetime(2027, 1, 2, 3, 4, 5))


class BaseWorker(Worker):
    async def topics(self):
        return [Topic("p", "in", fanout=self.config == "fanout")]

    async def on_message(self, message):
        if message.json() == "raise":
            raise RuntimeError("as asked")


@pytest.mark.parametrize(
    ("value", "value_type"), [(ORDER, Order), ([ORDER], list[Order]), (Shipment(b"\xff", [ORDER]), Shipment)]
)
async def test_a_typed_value_is_the_same_after_it_is_published_and_parsed(value, value_type):
    received = []

    class TypedWorker(BaseWorker):
        async def on_message(self, message):
            received.append(message.json(value_type))
            await self.publish(OUTPUT_TOPIC, received[-1])

    async with running(TypedWorker) as worker:
        await worker.send(value)
        await worker.send(worker.published[0].value)
    assert received == [value, value]


@pytest.mark.parametrize(
    ("data", "value_type", "field"),
    [(b'{"orderId": 0}', Order, "orderId"), (b'{"label": 1}', Shipment, "label"), (b"text", Order, "JSON")],
)
def test_data_that_does_not_fit_the_type_raises_an_error_that_names_the_cause(data, value_type, field):
    with pytest.raises(ValueError, match=field):
        Message("1", OUTPUT_TOPIC, data, "", "", "").json(value_type)


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_log_line_has_the_ids_as_text_and_names_its_caller(caplog, is_async):
    class LoggingWorker(BaseWorker):
        def write_line(self, _):
            self.log.warning("total %d", 3)

        async def write_line_in_coroutine(self, message):
            self.write_line(message)

        on_message = write_line_in_coroutine if is_async else write_line

        async def on_start(self):
            self.log.warning("100%")

    caplog.set_level(logging.WARNING)
    async with running(LoggingWorker, "north") as worker:
        await worker.send(1, id="%s\n\x1b[2J")
    assert caplog.messages == ["[LoggingWorker/north] 100%", r"[LoggingWorker/north %s\n\x1b[2J] total 3"]
    record = caplog.records[-1]
    assert (record.actor_id, record.message_id, record.funcName) == ("north", "%s\n\x1b[2J", "write_line")


async def test_a_subclass_can_still_assign_its_own_log():
    class OwnLogWorker(BaseWorker):
        async def on_message(self, _):
            self.log = ["own"]
            await self._state_manager.set_state("log", self.log)

    async with running(OwnLogWorker) as worker:
        await worker.send(1)
        assert worker.state("log") == ["own"]


async def test_each_start_hook_is_followed_by_one_stop_hook():
    events = []

    class TimerWorker(BaseWorker):
        async def on_start(self):
            events.append(f"start {self.config}")

        async def on_stop(self):
            events.append("stop")
            raise RuntimeError("this must not prevent anything")

    async with running(TimerWorker, config="a") as worker:
        for method, value in [("Touch", None), ("Start", "b"), ("Stop", None), ("Stop", None), ("Touch", None)]:
            await worker.call(method, value)
        assert events == ["start a", "stop", "start b", "stop"]
        await worker.restart()
        await worker.call("Start")
        await worker.restart()
    assert events[4:] == ["start b", "stop", "start b", "stop"]


async def test_a_start_hook_that_raises_fails_each_call_until_it_succeeds_but_allows_a_stop():
    errors = []

    class FailingHookWorker(BaseWorker):
        async def on_start(self):
            if errors:
                raise errors.pop()
            await self._state_manager.set_state("started", True)

    async with running(FailingHookWorker) as worker:
        errors += [RuntimeError("no timer")] * 3
        for method in ("Start", "Touch"):
            with pytest.raises(RuntimeError, match="no timer"):
                await worker.call(method)
        assert not (await worker.call("Stop"))["running"]
        assert worker.state("started")


@pytest.mark.parametrize("config", ["direct", "fanout"])
async def test_metrics_count_each_outcome_and_have_no_label_for_a_worker(config):
    worker_class = type(f"Measured{config.title()}", (BaseWorker,), {})

    def read_sample(name, **labels):
        return REGISTRY.get_sample_value(f"keepalive_kit_{name}", {"actor_type": worker_class.__name__, **labels})

    async with running(worker_class, config=config) as worker:
        assert read_sample("messages_total", outcome="failed") == 0
        await worker.send(1)
        await worker.send(2, expiration="2001-01-01T00:00:00Z")
        with pytest.raises(RuntimeError):
            await worker.send("raise")
    assert [read_sample("messages_total", outcome=each) for each in ("handled", "expired", "failed")] == [1, 1, 1]
    assert read_sample("handler_seconds_count") == read_sample("delay_seconds_bucket", le="+Inf") == 2


async def test_no_handler_gets_a_thread_while_too_many_cancelled_ones_still_run(monkeypatch):
    monkeypatch.setattr(handlers, "MAX_ABANDONED_THREADS", 2)
    has_started, may_return = threading.Semaphore(0), threading.Event()
    handler = handlers.make_async(lambda _: has_started.release() or (may_return.wait() and None))
    try:
        for _ in range(2):
            task = asyncio.create_task(handler(None))
            await asyncio.to_thread(has_started.acquire)
            task.cancel()
            await asyncio.wait([task])
        with pytest.raises(OutageError, match="2 cancelled handlers"):
            await handler(None)
    finally:
        may_return.set()
    await asyncio.sleep(0.2)
    await handler(None)
