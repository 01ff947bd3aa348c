"""Simulates two hosts of the real kit, with one store, one broker, and a placement that tests control.

Every request takes virtual time, so a fault can begin between any two of them.
"""

import asyncio
import contextvars
import inspect
import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import count
from unittest import mock
from urllib.parse import unquote

from dapr.actor import ActorId
from dapr.serializers import DefaultJSONSerializer

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.concurrency import clock
from dapr_keepalive.kit.hosting.registration import list_registrations, list_router_registrations
from dapr_keepalive.kit.lifecycle.context import HostContext
from dapr_keepalive.kit.lifecycle.registry import ControllerRegistry
from dapr_keepalive.kit.pubsub.brokers import BrokerCatalog
from dapr_keepalive.kit.testing.memory import MemorySidecar, MemoryStream, MemoryStreamClient
from dapr_keepalive.sidecar.client import Reply
from dapr_keepalive.sidecar.streams import Event
from tests.rig.virtual_time import VirtualTimeLoop

LATENCY_SECONDS = 0.004
REDELIVERY_SECONDS = 2.5
DRAIN_SECONDS = 2


class DaprError(Exception):
    """Its arguments are Dapr's error code and message."""


class SimulatedStore:
    """`write_faults` and `empty_read_count` apply to the next requests."""

    def __init__(self):
        self.values, self.etags = {}, Counter()
        self.write_count = 0
        self.write_faults = []
        self.empty_read_count = 0
        self.stalled_until = 0
        self._unread_keys = set()

    def list_keys(self, actor):
        return [key[2] for key in self.values if key[:2] == actor]

    async def read(self, key):
        await sleep_until(self.stalled_until)
        is_first_read = key in self._unread_keys
        self._unread_keys.discard(key)
        if is_first_read and self.empty_read_count and _is_message_key(key[2]):
            self.empty_read_count -= 1
            return b""
        return self.values.get(key, b"")

    async def write(self, actor, operations):
        await sleep_until(self.stalled_until)
        fault = self.write_faults.pop(0) if self.write_faults else None
        changes = [each["request"] | {"is_delete": each["operation"] == "delete"} for each in operations]
        assert len(changes) <= 100
        self.write_count += 1
        for change in changes:
            key = (*actor, change["key"])
            if key in self.values and change.get("etag", str(self.etags[key])) != str(self.etags[key]):
                raise DaprError("ERR_ACTOR_STATE_TRANSACTION_SAVE", "possible etag mismatch")
        for change in changes:
            key = (*actor, change["key"])
            if change["is_delete"] and fault != "refused":
                self.values.pop(key, None)
                del self.etags[key]
            elif fault not in ("refused", "store full"):
                self.values[key] = json.dumps(change["value"]).encode()
                self.etags[key] += 1
                self._unread_keys.add(key)
        if fault:
            raise DaprError("ERR_ACTOR_STATE_TRANSACTION_SAVE", fault)


class SimulatedBroker:
    """It offers each message again until it is acknowledged, as Redis does."""

    def __init__(self, cluster):
        self.due_times = {}
        """When each unacknowledged body is next offered."""
        self.dead_letters = []
        self.refuses_publishes = False
        self._cluster = cluster
        self._topics_by_body = {}
        self._turns = count()

    def publish(self, topic, event):
        """`event` is a CloudEvent without `specversion`, or else the body itself."""
        body = event if isinstance(event, bytes) else json.dumps({"specversion": "1.0"} | event).encode()
        self.due_times[body], self._topics_by_body[body] = 0, topic

    async def deliver_messages(self):
        while True:
            await asyncio.sleep(0.05)
            for body, due_time in self.due_times.items():
                if due_time <= get_loop_time() and (streams := self._cluster.list_streams(self._topics_by_body[body])):
                    self.due_times[body] = get_loop_time() + REDELIVERY_SECONDS
                    streams[next(self._turns) % len(streams)].offer(body)


class SimulatedStream(MemoryStream):
    def __init__(self, host):
        super().__init__()
        self._host = host

    def offer(self, body):
        self._events.put_nowait(Event(id=body.decode(), data=body))

    def acknowledge(self, event_id):
        if self.is_open and not self._host.is_frozen:
            self._host.cluster.broker.due_times.pop(event_id.encode(), None)


class SimulatedStreamClient(MemoryStreamClient):
    def __init__(self, host):
        super().__init__()
        self._host = host

    async def wait_until_connected(self):
        await self._host.is_up.wait()

    async def wait_until_disconnected(self):
        await self._host.connection.is_lost.wait()

    async def open_stream(self, pubsub, topic, **_):
        await self.wait_until_connected()
        await asyncio.sleep(LATENCY_SECONDS)
        self._opened.append((topic, stream := SimulatedStream(self._host)))
        return stream


class SimulatedSidecar(MemorySidecar):
    """One process of the app sends its requests here."""

    def __init__(self, host):
        super().__init__()
        self._host = host

    async def send_request(self, method, path, body=None, **_):
        host, connection = self._host, self._host.connection
        await asyncio.sleep(LATENCY_SECONDS)
        if not host.is_up.is_set() or host.sidecar is not self:
            raise SidecarError("the sidecar is down")
        try:
            return Reply(200, await connection.run(self._serve(method, *map(unquote, path.split("/")), body=body)))
        except DaprError as error:
            if connection.is_lost.is_set():
                raise SidecarError("the sidecar has closed the connection") from None
            return Reply(500, json.dumps({"errorCode": error.args[0], "message": error.args[1]}).encode())

    async def _serve(self, *request, body):
        host, cluster = self._host, self._host.cluster
        match request:
            case "GET", "healthz", _:
                await sleep_until(host.frozen_until)
            case "GET", "metadata":
                store = {"name": "store", "type": cluster.store_type, "capabilities": ["ACTOR"]}
                components = [store, {"name": "pubsub", "type": "pubsub.simulated"}]
                return json.dumps({"id": "app", "components": components}).encode()
            case _, "publish", _, topic if topic.startswith("keepalive-dead"):
                if cluster.broker.refuses_publishes:
                    raise DaprError("ERR_PUBSUB_PUBLISH_MESSAGE", "the broker is down")
                cluster.broker.dead_letters.append(json.loads(body))
            case _, "actors", actor_type, actor_id, "method", name:
                await sleep_until(host.frozen_until)
                return await cluster.call_actor(actor_type, actor_id, name, body or b"")
            case "GET", "actors", actor_type, actor_id, "state", key:
                await sleep_until(host.frozen_until)
                return await cluster.store.read((actor_type, actor_id, key))
            case _, "actors", actor_type, actor_id, "state":
                while not cluster.allows_late_writes and (
                    host.is_frozen or get_loop_time() < cluster.store.stalled_until
                ):
                    await sleep_until(max(host.frozen_until, cluster.store.stalled_until))
                actor = actor_type, actor_id
                if actor not in host.active_actors or (
                    host is not cluster.get_host(actor) and not cluster.allows_late_writes
                ):
                    raise DaprError("ERR_ACTOR_INSTANCE_MISSING", "the actor is not active here")
                activation = host.get_activation(actor)
                if host.freeze_at_next_write_seconds:
                    host.frozen_until = get_loop_time() + host.freeze_at_next_write_seconds
                    host.freeze_at_next_write_seconds = 0
                await sleep_until(host.frozen_until)
                try:
                    await cluster.store.write(actor, json.loads(body))
                finally:
                    has_moved = host is not cluster.get_host(actor) or activation.is_lost.is_set()
                    cluster.has_late_writes |= has_moved or self is not host.sidecar
        return b""


class Connection:
    """Work that has begun on it continues after it is lost, but its caller gets an error."""

    def __init__(self):
        self.is_lost = asyncio.Event()
        self.tasks = set()

    async def run(self, coroutine):
        task = asyncio.create_task(coroutine, context=contextvars.Context())
        self.tasks.add(task)
        task.add_done_callback(lambda _: (self.tasks.discard(task), task.cancelled() or task.exception()))
        loss = asyncio.create_task(self.is_lost.wait())
        try:
            await asyncio.wait([task, loss], return_when=asyncio.FIRST_COMPLETED)
        finally:
            loss.cancel()
        if not task.done() or task.cancelled():
            raise DaprError("ERR_ACTOR_INVOKE_METHOD", "the connection was lost")
        return task.result()


class SimulatedHost:
    def __init__(self, cluster):
        self.cluster = cluster
        self.is_up = asyncio.Event()
        self.is_up.set()
        self.frozen_until = self.freeze_at_next_write_seconds = 0
        self.connection = Connection()
        """It carries the app's requests to the sidecar."""
        self.active_actors = set()
        self._calls_by_actor = defaultdict(Connection)
        self._abandoned_calls = []
        self._turn_locks = defaultdict(asyncio.Lock)
        self._start_app()

    @property
    def is_frozen(self):
        return get_loop_time() < self.frozen_until

    @property
    def is_available(self):
        return self.is_up.is_set() and not self.is_frozen

    def list_streams(self, topic):
        return [stream for name, stream in self._streams.list_open_streams() if name == topic and self.is_available]

    def get_activation(self, actor):
        """Return the connection that carries the calls to `actor` until it is next deactivated."""
        return self._calls_by_actor[actor]

    async def call_actor(self, actor_type, actor_id, method, body):
        calls = self.get_activation((actor_type, actor_id))
        async with self._turn_locks[actor_type, actor_id]:
            if calls.is_lost.is_set():
                raise DaprError("ERR_ACTOR_INVOKE_METHOD", "the actor has been deactivated")
            self.active_actors.add((actor_type, actor_id))
            try:
                if actor_type not in self.sidecar.managers:
                    await calls.run(self._register_routers(self.sidecar, self._registry, actor_type))
                return await calls.run(self.sidecar.managers[actor_type].dispatch(ActorId(actor_id), method, body))
            except Exception as error:
                raise DaprError("ERR_ACTOR_INVOKE_METHOD", repr(error)) from error

    async def deactivate_moved_actors(self):
        await self.deactivate_actors({each for each in self.active_actors if self.cluster.get_host(each) is not self})

    async def deactivate_actors(self, actors):
        if tasks := [task for actor in actors for task in self._calls_by_actor[actor].tasks]:
            await asyncio.wait(tasks, timeout=DRAIN_SECONDS)
        for actor_type, actor_id in self._forget_actors(actors):
            with suppress(ValueError, KeyError):
                await self.sidecar.managers[actor_type].deactivate_actor(ActorId(actor_id))

    def kill_sidecar(self):
        """The app keeps its actor objects, and its methods keep running."""
        self.is_up.clear()
        self.frozen_until = 0
        self.connection.is_lost.set()
        for task in self.connection.tasks:
            task.cancel()
        self.connection = Connection()
        self._streams.cancel_streams()
        self._forget_actors(self.active_actors)

    async def kill_app(self):
        """The sidecar still completes the requests that it has received."""
        registry, self.sidecar = self._registry, None
        self._streams.cancel_streams()
        self._forget_actors(self.active_actors)
        for calls in self._abandoned_calls:
            for task in calls.tasks:
                task.cancel()
        self._start_app()
        registry.host.is_shutting_down = True
        for controller in registry.controllers.values():
            controller.writer.close()
        await registry.host.tasks.cancel_all()

    async def _register_routers(self, sidecar, registry, actor_type):
        await registry.host.routers.get_router_type()
        if actor_type not in sidecar.managers:
            registrations = await list_router_registrations([self.cluster.worker_class], registry)
            sidecar.register_actors(registrations, registry.host.states, DefaultJSONSerializer())

    def _forget_actors(self, actors):
        for actor in (forgotten := sorted(actors & self.active_actors)):
            self._abandoned_calls.append(calls := self._calls_by_actor.pop(actor))
            calls.is_lost.set()
            self.active_actors.remove(actor)
            del self._turn_locks[actor]
        return forgotten

    def _start_app(self):
        self.sidecar, self._streams = SimulatedSidecar(self), SimulatedStreamClient(self)
        context = HostContext(self.sidecar, self._streams, BrokerCatalog(self.sidecar))
        self._registry = ControllerRegistry(context, lambda: None)
        registrations = list_registrations(self.cluster.worker_class, self._registry, None)
        self.sidecar.register_actors(registrations, context.states, DefaultJSONSerializer())


class SimulatedCluster:
    """An actor is on `owner` unless `move_actor` places it. Only a store with fencing receives late writes."""

    def __init__(self, worker_class, store_type):
        self.worker_class, self.store_type = worker_class, store_type
        self.allows_late_writes = store_type == "state.redis"
        self.store, self.broker = SimulatedStore(), SimulatedBroker(self)
        self.hosts = [SimulatedHost(self), SimulatedHost(self)]
        self.owner = self.hosts[0]
        self.has_late_writes = False
        self._hosts_by_actor = {}
        self._rebalance_lock = asyncio.Lock()

    @property
    def standby(self):
        return next(host for host in self.hosts if host is not self.owner)

    def get_host(self, actor):
        return self._hosts_by_actor.get(actor, self.owner)

    def list_streams(self, topic):
        return [stream for host in self.hosts for stream in host.list_streams(topic)]

    async def call_actor(self, actor_type, actor_id, method, body=b""):
        async with self._rebalance_lock:
            owner = self.get_host((actor_type, actor_id))
        if not owner.is_available:
            await asyncio.sleep(0.5)
            raise DaprError("ERR_ACTOR_INVOKE_METHOD", "the host does not answer")
        return await owner.call_actor(actor_type, actor_id, method, body)

    async def move_actors(self):
        """Place every actor on `standby`, which becomes `owner`. An owner that is down or frozen is not told."""
        async with self._rebalance_lock:
            if self.standby.is_available:
                await self.standby.deactivate_moved_actors()
                if self.owner.is_available:
                    await self.owner.deactivate_actors(set(self.owner.active_actors))
                self.owner, self._hosts_by_actor = self.standby, {}

    async def move_actor(self, actor):
        """Place one actor on the other host, if both hosts are available."""
        async with self._rebalance_lock:
            source = self.get_host(actor)
            [target] = (host for host in self.hosts if host is not source)
            if source.is_available and target.is_available:
                await target.deactivate_moved_actors()
                await source.deactivate_actors({actor})
                self.place_actor(actor, target)

    def place_actor(self, actor, host):
        """Its previous host is not told."""
        self._hosts_by_actor[actor] = host

    def evict_standby(self):
        """Place every actor on `owner`. The standby is not told."""
        self._hosts_by_actor = {}

    async def close(self):
        for host in self.hosts:
            await host.kill_app()


def with_simulated_cluster(create_cluster):
    """Run an async test in virtual time. Its first argument is the result of the coroutine `create_cluster`."""

    def decorate(test):
        async def run_test(**fixtures):
            with mock.patch.object(clock, "_read_monotonic_clock", asyncio.get_running_loop().time):
                cluster = await create_cluster()
                delivery = asyncio.create_task(cluster.broker.deliver_messages())
                try:
                    await test(cluster, **fixtures)
                finally:
                    delivery.cancel()
                    await cluster.close()

        def run_in_virtual_time(**fixtures):
            asyncio.run(run_test(**fixtures), loop_factory=VirtualTimeLoop)

        run_in_virtual_time.__signature__ = inspect.signature(partial(test, None))
        return run_in_virtual_time

    return decorate


def get_loop_time():
    return asyncio.get_running_loop().time()


async def sleep_until(loop_time):
    if (seconds := loop_time - get_loop_time()) > 0:
        await asyncio.sleep(seconds)


def _is_message_key(key):
    return bool(re.match(r"keepalive-(inbox|log)-(?!index|term)", key))
