"""Runs a legacy host that does not use the kit, has its own actor type, and names its Touch `TouchAsync`."""

import os
from contextlib import asynccontextmanager
from datetime import timedelta

import uvicorn
from dapr.actor import Actor, ActorInterface, ActorRuntime, actormethod
from dapr.actor.runtime.config import ActorRuntimeConfig
from dapr.ext.fastapi import DaprActor
from fastapi import FastAPI

from tests.rig.host import LazyActorClient

touched_ids = set()


class LegacyTouchInterface(ActorInterface):
    @actormethod(name="TouchAsync")
    async def touch(self) -> None: ...


class OrderWorker(Actor, LegacyTouchInterface):
    async def touch(self):
        touched_ids.add(self.id.id)


@asynccontextmanager
async def lifespan(_):
    ActorRuntime.set_actor_config(ActorRuntimeConfig(actor_idle_timeout=timedelta(minutes=20)))
    await ActorRuntime.register_actor(OrderWorker, actor_client=LazyActorClient())
    yield


app = FastAPI(lifespan=lifespan)
DaprActor(app)


@app.get("/activity")
async def list_touched_ids():
    return sorted(touched_ids)


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["APP_PORT"]), log_level="warning")
