"""Runs a user's app that uses only the kit's public names, so that it also runs on a released kit.

HANDLED_LOG names a file that gets `[worker, value, time]` for each handled message, and survives a kill. The prefix of
a worker's id selects its handler's behaviour. With FORWARD, the app does not use the kit: it has one subscription to
that topic, whose handler calls the actor that each message names.
"""

import asyncio
import json
import os
import time
from contextlib import asynccontextmanager

import uvicorn
from dapr.actor import Actor, ActorInterface, ActorRuntime, actormethod
from dapr.ext.fastapi import DaprActor
from fastapi import FastAPI

from dapr_keepalive.kit import Topic, Worker, attach

handled_log = open(os.environ.get("HANDLED_LOG", os.devnull), "a", buffering=1)  # noqa: PTH123, SIM115


async def simulate_fault(actor, value):
    match value:
        case "crash":
            handled_log.write(json.dumps([actor.id.id, "crashing", time.time()]) + "\n")
            os._exit(1)
        case "hang":
            await asyncio.Event().wait()
        case "raise":
            raise RuntimeError("this message is broken")
        case "save U+0000":
            await actor._state_manager.set_state("text", "a\x00b")
        case "save an empty key":
            await actor._state_manager.set_state("", 1)
        case "publish 4.3 MB":
            await actor.publish(Topic("pubsub", "large"), "x" * 4_300_000)
        case _:
            await asyncio.sleep(0.05)


async def handle_value(actor, value):
    match actor.id.id.partition("-")[0]:
        case "hung":
            await asyncio.Event().wait()
        case "failing":
            raise RuntimeError("this handler is broken")
        case "slow":
            await asyncio.sleep(0.2)
        case "blocking":
            time.sleep(3)
        case "fragile":
            await simulate_fault(actor, value)
        case "counting" | "selfsaving" as behavior:
            _, count = await actor._state_manager.try_get_state("count")
            await actor._state_manager.set_state("count", (count or 0) + 1)
            if behavior == "selfsaving":
                await actor._state_manager.save_state()
        case "saving" | "slowsaving" as behavior:
            await asyncio.sleep(0.02 if behavior == "slowsaving" else 0)
            _, seen_values = await actor._state_manager.try_get_state("seen")
            await actor._state_manager.set_state("seen", [*(seen_values or ()), value])
            return
    handled_log.write(json.dumps([actor.id.id, value, time.time()]) + "\n")


class WorkerActor(Worker):
    if "HANDLER_TIMEOUT" in os.environ:
        handler_timeout = float(os.environ["HANDLER_TIMEOUT"])

    async def topics(self):
        """`config` is a component and a topic, or the options of each topic by name. Release 0.1.0 has none."""
        config = getattr(self, "config", None) or ("pubsub", f"to-{self.id}")
        if isinstance(config, dict):
            return [Topic("pubsub", name, **options) for name, options in config.items()]
        return [Topic(*config)]

    async def on_message(self, message):
        await handle_value(self, message.json())


class OtherActor(WorkerActor):
    pass


class HandlerInterface(ActorInterface):
    @actormethod(name="Handle")
    async def handle(self, value: object) -> None: ...


class ForwardedActor(Actor, HandlerInterface):
    async def handle(self, value):
        await handle_value(self, value)


@asynccontextmanager
async def run_forwarder(_):
    from tests.rig.forwarder import forward_messages
    from tests.rig.host import LazyActorClient

    await ActorRuntime.register_actor(ForwardedActor, actor_client=LazyActorClient())
    task = asyncio.create_task(forward_messages(os.environ["FORWARD"]))
    task.add_done_callback(asyncio.Task.result)  # Otherwise a failure would not be logged.
    yield
    task.cancel()


if "FORWARD" in os.environ:
    DaprActor(app := FastAPI(lifespan=run_forwarder))
else:
    options = {"metrics_path": os.environ["METRICS_PATH"]} if "METRICS_PATH" in os.environ else {}
    attach(app := FastAPI(), WorkerActor, *([OtherActor] if "TWO_TYPES" in os.environ else []), **options)

if "METRICS_SWITCH" in os.environ:
    from tests.rig.metrics_switch import set_metrics_enabled

    app.post("/metrics-switch/{is_enabled}")(lambda is_enabled: set_metrics_enabled(is_enabled == "True"))

if __name__ == "__main__":
    if idle := os.environ.get("IDLE_SECONDS"):
        from datetime import timedelta

        from dapr.actor.runtime.config import ActorRuntimeConfig

        ActorRuntime.set_actor_config(ActorRuntimeConfig(actor_idle_timeout=timedelta(seconds=float(idle))))
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["APP_PORT"]), log_level="warning")
