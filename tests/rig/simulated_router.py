"""A simulated cluster with a router's subscribers, whose handlers a test controls and observes."""

import asyncio
import json
from collections import defaultdict
from itertools import count

from dapr_keepalive.kit import Topic, Worker
from dapr_keepalive.kit.actors.router_protocol import SYNC_METHOD, get_router_id
from tests.rig.simulated_dapr import SimulatedCluster, get_loop_time, with_simulated_cluster

ROUTER = "KeepaliveRouter-app", get_router_id(Topic("pubsub", "events"))
FANOUT = {"events": {"fanout": True}}


def match_subject(subject):
    return {"events": {"match": {"subject": subject}}}


def get_actor(name):
    return "Recorder", name


class RouterCluster(SimulatedCluster):
    def __init__(self, store_type):
        self.handled = defaultdict(list)
        """For each subscriber, the numbers of the messages on which its handler has returned."""
        self.attempt_times = defaultdict(list)
        self.handler_seconds = {}
        self.call_seconds = {}
        """Each call to one of these actors is delayed before it arrives."""
        self.failing_names = set()
        self.default_topics = {}
        """A worker with no configuration has these, so a change to them is a deploy."""
        self._numbers = count()
        super().__init__(self._create_worker_class(), store_type)

    def publish(self, message_count=1, topic="events", byte_count=0, **attributes):
        """Return the numbers of the messages."""
        numbers = [next(self._numbers) for _ in range(message_count)]
        for number in numbers:
            self.broker.publish(topic, {"id": str(number), "data": [number, "x" * byte_count]} | attributes)
        return numbers

    async def call_actor(self, actor_type, actor_id, method, body=b""):
        await asyncio.sleep(self.call_seconds.get((actor_type, actor_id), 0))
        return await super().call_actor(actor_type, actor_id, method, body)

    async def call(self, name, method, value=None):
        body = b"" if value is None else json.dumps(value).encode()
        return json.loads(await self.call_actor(*get_actor(name), method, body))

    async def start(self, *names, topics=FANOUT):
        for name in names:
            reply = await self.call(name, "Start", topics)
            assert reply["listening"], reply

    async def touch_router(self):
        return json.loads(await self.call_actor(*ROUTER, "Touch"))

    def record_sync_calls(self):
        """Return a list that receives the body of each later call to a router that has any request."""
        bodies, call_actor = [], self.call_actor

        async def record_call(actor_type, actor_id, method, body=b""):
            if method == SYNC_METHOD and json.loads(body)["requests"]:
                bodies.append(body)
            return await call_actor(actor_type, actor_id, method, body)

        self.call_actor = record_call
        return bodies

    def count_router_bytes(self):
        return sum(len(value) for key, value in self.store.values.items() if key[:2] == ROUTER)

    def list_dead_numbers(self, name):
        return sorted(int(event["id"]) for event in self.broker.dead_letters if event["keepaliveworker"] == name)

    def _create_worker_class(self):
        cluster = self

        class Recorder(Worker):
            """It saves no state."""

            max_inbox_messages = 100

            async def topics(self):
                topics = self.config or cluster.default_topics
                return [Topic("pubsub", name, **options) for name, options in topics.items()]

            async def on_message(self, message):
                name = self.id.id
                cluster.attempt_times[name].append(get_loop_time())
                await asyncio.sleep(cluster.handler_seconds.get(name, 0))
                if name in cluster.failing_names:
                    raise RuntimeError("as asked")
                cluster.handled[name].append(message.json()[0])

        return Recorder


def with_router_cluster(store_type="state.postgresql"):
    async def create_cluster():
        return RouterCluster(store_type)

    return with_simulated_cluster(create_cluster)
