"""Tests the example's workers without Dapr."""

import pytest

from dapr_keepalive.kit.testing import running
from examples.tenants.app import ALERTS, Spending


async def test_one_alert_is_published_when_the_budget_is_exceeded_across_a_restart():
    async with running(Spending, "north", config={"budget": 100}) as worker:
        await worker.send({"amount": 60})
        await worker.restart()
        await worker.send({"amount": 60})
        await worker.send({"amount": 5})
        assert worker.published == [(ALERTS, {"tenant": "north", "total": 120})]
        assert worker.state("total") == 125


async def test_a_redelivered_charge_is_counted_once():
    async with running(Spending, config={"budget": 100}) as worker:
        for _ in range(2):
            await worker.send({"amount": 60}, id="charge-1")
        assert worker.state("total") == 60


async def test_the_worker_does_not_start_without_a_budget():
    with pytest.raises(ValueError, match="needs a budget"):
        async with running(Spending):
            pass
