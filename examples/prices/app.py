"""Runs trading strategies. Each gets every price from one topic, and only its own commands from another."""

from fastapi import FastAPI

from dapr_keepalive.kit import Message, Topic, Worker, attach

PRICES = Topic("pubsub", "prices", fanout=True)
COMMANDS = Topic("pubsub", "commands")


class Strategy(Worker):
    """It buys one share at each price below its limit. Start it with a configuration such as `{"limit": 100}`."""

    async def topics(self) -> list[Topic]:
        if not isinstance((self.config or {}).get("limit"), int | float):
            raise ValueError("the configuration needs a limit")
        return [PRICES, Topic(*COMMANDS, match={"data.strategy": self.id.id})]

    async def on_message(self, message: Message) -> None:
        _, position = await self._state_manager.try_get_state("position")
        shares, value = position["shares"] if position else 0, message.json()
        if message.topic == PRICES:
            if value["price"] < self.config["limit"]:
                shares += 1
            position = {"shares": shares, "last_price": value["price"]}
        elif value["command"] == "sell":
            position = (position or {}) | {"shares": 0}
        else:
            raise ValueError(f"unknown command {value['command']!r}")
        await self._state_manager.set_state("position", position)


app = FastAPI()
attach(app, Strategy)
