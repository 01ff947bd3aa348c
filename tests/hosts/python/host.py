"""Two actors written with Dapr's Python SDK alone. One holds a streaming subscription, and one uses the router app."""

import asyncio
import json
import os
import uuid
from pathlib import Path
from urllib.parse import quote

import aiohttp
import uvicorn
from dapr.actor import Actor, ActorInterface, actormethod
from dapr.aio.clients import DaprClient
from dapr.ext.fastapi import DaprActor
from fastapi import FastAPI

HOST = f"python-{uuid.uuid4().hex[:8]}"
ROUTER = f"http://127.0.0.1:{os.environ['DAPR_HTTP_PORT']}/v1.0/invoke/keepalive-router/method"

message_counts: dict[str, int] = {}
"""Maps each worker that holds a subscription to the number of messages that it has received."""


class WorkerInterface(ActorInterface):
    @actormethod(name="Start")
    async def start(self) -> dict: ...

    @actormethod(name="Stop")
    async def stop(self) -> dict: ...

    @actormethod(name="Touch")
    async def touch(self) -> dict: ...


class WorkerActor(Actor, WorkerInterface):
    running = healed = False
    reader: asyncio.Task | None = None

    async def _on_activate(self) -> None:
        found, record = await self._state_manager.try_get_state("keepalive")
        self.running = found and record["status"] == "running"
        await self.heal()

    async def _on_deactivate(self) -> None:
        await self.unsubscribe()

    async def start(self) -> dict:
        await self.save_status("running")
        await self.subscribe()
        return self.build_reply()

    async def stop(self) -> dict:
        await self.save_status("stopped")
        await self.unsubscribe()
        return self.build_reply()

    async def touch(self) -> dict:
        await self.heal()  # A stream can end while its actor is active, and then activation does not run.
        reply, self.healed = self.build_reply(), False
        return reply

    async def heal(self) -> None:
        if self.running and not self.listening:
            await self.subscribe()
            self.healed = True

    def build_reply(self) -> dict:
        return {"host": HOST, "healed": self.healed, "listening": self.listening, "running": self.running}

    @property
    def listening(self) -> bool:
        return self.reader is not None and not self.reader.done()

    async def save_status(self, status: str) -> None:
        await self._state_manager.set_state("keepalive", {"status": status})
        await self._state_manager.save_state()
        self.running = status == "running"

    async def subscribe(self) -> None:
        if not self.listening:
            # The client's constructor blocks until the sidecar answers, so it cannot run at import.
            app.state.dapr = getattr(app.state, "dapr", None) or DaprClient()
            subscription = await app.state.dapr.subscribe("pubsub", f"to-{self.id}")
            message_counts[self.id.id] = 0
            self.reader = asyncio.create_task(self.read_messages(subscription))

    async def unsubscribe(self) -> None:
        if self.reader:
            self.reader.cancel()
            await asyncio.wait([self.reader])

    async def read_messages(self, subscription) -> None:
        try:
            async for message in subscription:
                if message:
                    message_counts[self.id.id] += 1
                    await subscription.respond_success(message)
        finally:
            del message_counts[self.id.id]
            await subscription.close()


class DeviceInterface(ActorInterface):
    @actormethod(name="Subscribe")
    async def subscribe(self) -> None: ...

    @actormethod(name="OnCommand")
    async def on_command(self, event: dict) -> None: ...


class Device(Actor, DeviceInterface):
    async def subscribe(self) -> None:
        topic = {"pubsub": "pubsub", "name": "commands", "match": {"subject": self.id.id}}
        url = f"{ROUTER}/subscriptions/Device/{quote(self.id.id, safe='')}"
        async with aiohttp.request("PUT", url, json={"method": "OnCommand", "topics": [topic]}) as reply:
            reply.raise_for_status()

    async def on_command(self, event: dict) -> None:
        execute_command(self.id.id, event["data"])

    async def _on_activate(self) -> None:
        if "SUBSCRIBE_ON_ACTIVATION" in os.environ:
            await self.subscribe()


def execute_command(device_id: str, command: str) -> None:
    with Path(os.environ["HANDLED_LOG"]).open("a") as log:
        log.write(json.dumps([device_id, command, 0]) + "\n")
    if command == "poison":
        raise ValueError("this command is poison")


app = FastAPI()
actors = DaprActor(app)


@app.get("/subscriptions")
async def get_message_counts() -> dict[str, int]:
    return message_counts


if __name__ == "__main__":
    for actor_class in (WorkerActor, Device):
        asyncio.run(actors.register_actor(actor_class))
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["APP_PORT"]), log_level="warning")
