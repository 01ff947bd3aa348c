"""Simulates hosts that lose workers, and runs a keeper with probes against them."""

import asyncio
from contextlib import asynccontextmanager
from zlib import crc32

from dapr_keepalive.core.model import Outcome, State
from dapr_keepalive.signals.probes import ProbeSignal
from dapr_keepalive.signals.watch import supervise_signal
from tests.rig.cluster import generate_ids
from tests.rig.fakes import (
    APP_DOWN,
    UNSERVED,
    create_running_records,
    get_loop_time,
    hang_forever,
    run_in_background,
    run_keeper,
)


class FakeHosts:
    """Assigns workers to hosts by hash. A host that restarts loses its workers, as in Dapr."""

    def __init__(self, host_count, has_full_replies):
        self.names = [f"host{number}" for number in range(host_count)]
        self.has_full_replies = has_full_replies
        self.listening = set()
        self.app_down, self.frozen = set(), set()
        self.unroutable_until = 0

    def get_host_index(self, actor_id):
        return crc32(actor_id.encode()) % len(self.names)

    def restart_host(self, host_index):
        self.names[host_index] += "'"
        self.listening = {name for name in self.listening if self.get_host_index(name) != host_index}

    async def handle_touch(self, worker):
        for _ in range(5):
            if get_loop_time() < self.unroutable_until:
                await asyncio.sleep(1)
        await asyncio.sleep(0.005)
        host_index = self.get_host_index(worker.id)
        if get_loop_time() < self.unroutable_until:
            return UNSERVED
        if host_index in self.app_down:
            return APP_DOWN
        if self.names[host_index] in self.frozen:
            await hang_forever()
        healed = worker.id not in self.listening
        self.listening.add(worker.id)
        return Outcome(State.LISTENING, host=self.names[host_index], healed=healed) if self.has_full_replies else None


@asynccontextmanager
async def run_probed_keeper(worker_count, hosts, *, has_full_replies, **limits):
    async with run_keeper(create_running_records(*generate_ids(worker_count)), **limits) as (keeper, _, actors):
        hosts = FakeHosts(hosts, has_full_replies)
        actors.handle_touch = hosts.handle_touch
        await keeper.run_sweep("startup")
        async with run_in_background(supervise_signal(ProbeSignal(keeper, 1), keeper.add_hint).run()):
            await asyncio.sleep(3.3)
            yield keeper, actors, hosts
