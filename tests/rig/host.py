"""Runs the test host: a kit worker, an actor that uses only the SDK, and counters of their activity.

IDLE_SECONDS, NOTICES and WATCHDOG_SECONDS configure it. With DEAF_WHEN_DEACTIVATED, a worker behaves like a
hand-written one, which only the service can reactivate. HANDLED_LOG names a file that gets a line for each handled
message.
"""

import asyncio
import hashlib
import json
import os
import time
from collections import Counter, defaultdict
from datetime import timedelta

import uvicorn
from dapr.actor import Actor, ActorInterface, ActorRuntime, Remindable, actormethod
from dapr.actor.runtime.config import ActorRuntimeConfig
from fastapi import FastAPI, Request, Response

from dapr_keepalive.kit import Topic, Worker, attach
from dapr_keepalive.kit.actors import index_client
from dapr_keepalive.kit.actors.client import ActorApiClient
from dapr_keepalive.kit.lifecycle.activation import Activation
from dapr_keepalive.kit.lifecycle.state import LifecycleState

touches, activations, deactivations = Counter(), Counter(), Counter()
active, hold_counts, max_hold_counts = set(), Counter(), Counter()
handled, attempts = defaultdict(list), Counter()
subscribed_at, handled_at, seen = {}, {}, defaultdict(list)
activated_at, deactivated_at, touched_at, configs = {}, {}, {}, {}
fault_settings = {}
"""POST /fault-settings updates it. Each setting maps an actor id to a value."""
release_event = asyncio.Event()
handled_log = open(os.environ.get("HANDLED_LOG", os.devnull), "a", buffering=1)  # noqa: PTH123, SIM115


def get_fault_setting(name, actor):
    return fault_settings.get(name, {}).get(actor.id.id)


if repair_interval := os.environ.get("INDEX_REVIEW_SECONDS"):
    index_client.REPAIR_INTERVAL_SECONDS = float(repair_interval)
original_send_request = ActorApiClient.send_request
original_reconcile = Activation._reconcile_controller
registries = set()


async def send_or_exit(self, method, data, *path):
    """With the fault setting `die_after_writes`, exit the process after that many writes of actor state."""
    if method != "PUT" or (remaining_writes := fault_settings.get("die_after_writes")) is None:
        return await original_send_request(self, method, data, *path)
    reply = remaining_writes and await original_send_request(self, method, data, *path)
    if remaining_writes <= 1:
        os._exit(1)
    fault_settings["die_after_writes"] -= 1
    return reply


async def reconcile_and_record_time(self, sync_record, *, is_start=False):
    await original_reconcile(self, sync_record, is_start=is_start)
    registries.add(self._registry)
    if not is_start:
        subscribed_at[self.worker_id.id] = time.time()


ActorApiClient.send_request = send_or_exit
Activation._reconcile_controller = reconcile_and_record_time


def describe_message(message):
    fields = {name: getattr(message, name) for name in ("id", "topic", "content_type", "attributes", "metadata")}
    return fields | {"hex": message.data[:1000].hex(), "sha256": hashlib.sha256(message.data).hexdigest()}


class ControlInterface(ActorInterface):
    @actormethod(name="Ping")
    async def ping(self) -> None:
        """Behave like a Touch with an empty reply."""

    @actormethod(name="Hold")
    async def hold(self) -> None:
        """Hold the actor's turn until POST /release."""


class ObservedActor(ControlInterface):
    async def _on_activate(self):
        activations[self.id.id] += 1
        active.add(self.id.id)
        activated_at[self.id.id] = time.time()
        await asyncio.sleep(fault_settings.get("activation_seconds", {}).pop(self.id.id, 0))

    async def _on_deactivate(self):
        deactivations[self.id.id] += 1
        active.discard(self.id.id)
        deactivated_at[self.id.id] = time.time()

    async def ping(self):
        if get_fault_setting("raise_on_touch", self):
            raise RuntimeError("this actor is broken")
        await asyncio.sleep(get_fault_setting("touch_seconds", self) or 0)
        touches[self.id.id] += 1
        touched_at[self.id.id] = time.time()

    async def hold(self):
        hold_counts[self.id.id] += 1
        max_hold_counts[self.id.id] = max(max_hold_counts[self.id.id], hold_counts[self.id.id])
        await release_event.wait()
        hold_counts[self.id.id] -= 1


class PlainInterface(ActorInterface):
    @actormethod(name="Touch")
    async def touch(self) -> None: ...

    @actormethod(name="Report")
    async def report(self) -> dict:
        """Behave like a Touch with a full reply."""

    @actormethod(name="Save")
    async def save(self, record: dict) -> None: ...


class PlainActor(ObservedActor, Actor, PlainInterface):
    """This actor does not use the kit. It counts as subscribed while it is active."""

    reported = False

    async def touch(self):
        await self.ping()

    async def report(self):
        if get_fault_setting("raise_on_touch", self):
            raise RuntimeError("this actor is broken")
        await asyncio.sleep(get_fault_setting("touch_seconds", self) or 0)
        healed, self.reported = not self.reported, True
        return {"host": f"plain-{os.getpid()}", "healed": healed, "listening": True}

    async def save(self, record):
        await self._state_manager.set_state("keepalive", record)


class ConfigInterface(ActorInterface):
    @actormethod(name="Config")
    async def get_config(self) -> object: ...


class WorkerActor(ObservedActor, Worker, Remindable, ConfigInterface):
    max_attempts = int(os.environ.get("MAX_ATTEMPTS", Worker.max_attempts))
    max_inbox_messages = int(os.environ.get("MAX_INBOX_MESSAGES", Worker.max_inbox_messages))
    max_inbox_bytes = int(os.environ.get("MAX_INBOX_BYTES", Worker.max_inbox_bytes))

    async def receive_reminder(self, *_):
        await self.ping()

    async def get_config(self):
        return self.config

    async def topics(self):
        if self.config == "refuse":
            raise ValueError("the worker refuses this configuration")
        configs[self.id.id] = self.config
        await asyncio.sleep(fault_settings.get("topics_seconds", {}).pop(self.id.id, 0))
        if isinstance(self.config, dict) and self.config and all(name.startswith("to-") for name in self.config):
            return [Topic("pubsub", name, **options) for name, options in self.config.items()]
        pubsub, metadata = get_fault_setting("pubsub", self) or "pubsub", get_fault_setting("metadata", self)
        return [Topic(pubsub, name, metadata) for name in get_fault_setting("topics", self) or [f"to-{self.id}"]]

    async def _on_deactivate_internal(self):
        if "DEAF_WHEN_DEACTIVATED" in os.environ:
            controller = self._keepalive.controller
            self._keepalive.handle_deactivation()
            controller.close()
        await super()._on_deactivate_internal()

    async def on_message(self, message):
        attempts[self.id.id] += 1
        if attempts[self.id.id] <= (get_fault_setting("fail_first", self) or 0):
            await self._state_manager.set_state("half-made", True)
            raise RuntimeError("this handler is broken")
        await asyncio.sleep(get_fault_setting("handler_seconds", self) or 0)
        if blocking_seconds := fault_settings.get("blocking_seconds", {}).pop(self.id.id, 0):
            time.sleep(blocking_seconds)
        if self.id.id.startswith("steady"):
            _, count = await self._state_manager.try_get_state("count")
            await self._state_manager.set_state("count", (count or 0) + 1)
        if topic := get_fault_setting("forward", self):
            await self.publish(Topic("pubsub", topic), message.json())
        if get_fault_setting("record", self):
            return seen[self.id.id].append(describe_message(message))
        value = message.json() if "json" in message.content_type else message.data.hex()
        handled[self.id.id] = [*handled[self.id.id][-99:], value]
        handled_at[self.id.id] = time.time()
        handled_log.write(json.dumps([self.id.id, value, time.time()]) + "\n")
        if value == "stop":
            await self.stop()
        return None

    async def touch(self):
        await self.ping()
        return await super().touch()


app = FastAPI()


@app.put("/actors/PlainActor/{actor_id}/method/Answer{status}")
async def answer_raw(status: int, request: Request):
    """Reply with a raw status, as hosts in other languages do and the Python SDK cannot."""
    headers = {"X-DaprErrorResponseHeader": "1"} if await request.body() == b'"as .NET raises"' else {}
    return Response(b"" if status == 204 else b"raw", status, headers)


attach(
    app, WorkerActor, notices=os.environ.get("NOTICES"), watchdog_seconds=float(os.environ.get("WATCHDOG_SECONDS", 0))
)


@app.get("/activity")
async def get_activity():
    return Response(
        json.dumps(
            {
                "touches": touches,
                "activations": activations,
                "deactivations": deactivations,
                "active": sorted(active),
                "holding": hold_counts,
                "most_at_once": max_hold_counts,
                "handled": handled,
                "attempts": attempts,
                "seen": seen,
                "configs": configs,
            }
        )
    )


@app.get("/listening")
async def get_listening_times():
    """Return when each listening worker last healed and last handled a message. It is cheap enough to poll."""
    controllers = [controller for registry in registries for controller in registry.controllers.values()]
    names = [item.worker_id.id for item in controllers if item.state is LifecycleState.RUNNING and not item.problem]
    return Response(json.dumps({name: [subscribed_at.get(name, 0), handled_at.get(name, 0)] for name in names}))


@app.get("/stamps")
async def get_activation_times(since: float):
    """Return when each actor was last activated and deactivated on this host, if that was after `since`."""
    recent_times = ({name: at for name, at in times.items() if at > since} for times in (activated_at, deactivated_at))
    return Response(json.dumps(list(recent_times)))


@app.get("/active")
async def list_active_ids():
    return Response(json.dumps(list(active)))


@app.get("/touch-times")
async def get_touch_times():
    return Response(json.dumps(touched_at))


@app.post("/fault-settings")
async def update_fault_settings(request: Request):
    fault_settings.update(await request.json())


@app.post("/release")
async def release_held_calls():
    release_event.set()
    release_event.clear()


async def main():
    if idle := os.environ.get("IDLE_SECONDS"):
        ActorRuntime.set_actor_config(ActorRuntimeConfig(actor_idle_timeout=timedelta(seconds=float(idle))))
    config = uvicorn.Config(app, host="127.0.0.1", port=int(os.environ["APP_PORT"]), log_level="warning")
    await ActorRuntime.register_actor(PlainActor, actor_client=LazyActorClient())
    await uvicorn.Server(config).serve()


class LazyActorClient:
    """Creates the SDK's client on each use, so that this host can start before its sidecar."""

    def __getattr__(self, name):
        from dapr.clients.http.dapr_actor_http_client import DaprActorHttpClient
        from dapr.serializers import DefaultJSONSerializer

        return getattr(DaprActorHttpClient(DefaultJSONSerializer()), name)


if __name__ == "__main__":
    import uvloop

    uvloop.run(main())
