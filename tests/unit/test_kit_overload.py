"""A host with more busy workers than it can call promptly, simulated in virtual time."""

import asyncio

from dapr_keepalive.kit import Topic, Worker
from tests.rig.cluster import generate_ids
from tests.rig.simulated_dapr import SimulatedCluster, with_simulated_cluster

WORKER_IDS = generate_ids(300)
CALL_SECONDS = 0.015


class Recorder(Worker):
    async def topics(self):
        return [Topic("pubsub", self.id.id)]

    async def on_message(self, message):
        await self._state_manager.set_state("last", message.json())


class SlowCallCluster(SimulatedCluster):
    async def call_actor(self, *arguments):
        await asyncio.sleep(CALL_SECONDS)
        return await super().call_actor(*arguments)


async def create_cluster():
    cluster = SlowCallCluster(Recorder, "state.postgresql")
    for worker_id in WORKER_IDS:
        await cluster.call_actor("Recorder", worker_id, "Start")
    await asyncio.sleep(15)
    return cluster


@with_simulated_cluster(create_cluster)
async def test_messages_that_wait_only_for_their_host_are_handled_without_being_stored(cluster):
    for worker_id in WORKER_IDS:
        cluster.broker.publish(worker_id, {"id": worker_id, "data": 1})
    await asyncio.sleep(2 * len(WORKER_IDS) * CALL_SECONDS)
    assert all(cluster.store.values["Recorder", worker_id, "last"] == b"1" for worker_id in WORKER_IDS)
    assert not cluster.broker.due_times
    assert not [key for _, _, key in cluster.store.values if "inbox-index" in key]
