"""Runs one worker per tenant, which sums the tenant's spending and publishes an alert when it exceeds the budget."""

from fastapi import FastAPI

from dapr_keepalive.kit import Message, Topic, Worker, attach

ALERTS = Topic("pubsub", "alerts")


class Spending(Worker):
    """Start it with a configuration such as `{"budget": 100}`."""

    async def topics(self) -> list[Topic]:
        if not isinstance((self.config or {}).get("budget"), int | float):
            raise ValueError("the configuration needs a budget")
        return [Topic("pubsub", f"charges-{self.id}")]

    async def on_message(self, message: Message) -> None:
        _, previous_total = await self._state_manager.try_get_state("total")
        total = (previous_total or 0) + message.json()["amount"]
        if (previous_total or 0) <= self.config["budget"] < total:
            await self.publish(ALERTS, {"tenant": self.id.id, "total": total})
        await self._state_manager.set_state("total", total)


class Notifier(Worker):
    async def topics(self) -> list[Topic]:
        return [ALERTS]

    async def on_message(self, message: Message) -> None:
        alert = message.json()
        print(f"ALERT: {alert['tenant']!r} has spent {alert['total']}", flush=True)


app = FastAPI()
attach(app, Spending, Notifier)
