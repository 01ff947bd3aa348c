"""Tests the example's worker without Dapr."""

import pytest

from dapr_keepalive.kit.testing import running
from examples.prices.app import COMMANDS, PRICES, Strategy


async def test_a_strategy_buys_at_each_price_below_its_limit_across_a_restart():
    async with running(Strategy, "steady", config={"limit": 100}) as worker:
        await worker.send({"price": 95}, PRICES)
        await worker.restart()
        await worker.send({"price": 85}, PRICES)
        await worker.send({"price": 105}, PRICES)
        assert worker.state("position") == {"shares": 2, "last_price": 105}


async def test_a_strategy_gets_only_its_own_commands():
    async with running(Strategy, "steady", config={"limit": 100}) as worker:
        await worker.send({"price": 95}, PRICES)
        await worker.send({"strategy": "bold", "command": "sell"}, COMMANDS)
        assert worker.state("position")["shares"] == 1
        await worker.send({"strategy": "steady", "command": "sell"}, COMMANDS)
        assert worker.state("position") == {"shares": 0, "last_price": 95}


async def test_an_unknown_command_raises():
    async with running(Strategy, "steady", config={"limit": 100}) as worker:
        with pytest.raises(ValueError, match="unknown command 'hold'"):
            await worker.send({"strategy": "steady", "command": "hold"}, COMMANDS)
