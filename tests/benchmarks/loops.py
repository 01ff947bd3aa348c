"""Runs the Touch loops that a user might write instead of using the service. Each prints its CPU and wall seconds.

The arguments are the client type (`sdk` or `aiohttp`), the concurrency, the worker count and the actor type.
"""

import asyncio
import json
import os
import subprocess
import sys
import time

import uvloop

from tests.rig.cluster import ROOT, build_clean_env, generate_ids


def run_loop(cluster, client_type, concurrency, worker_count, actor_type="WorkerActor"):
    command = [sys.executable, "-m", __name__, client_type, str(concurrency), str(worker_count), actor_type]
    return json.loads(subprocess.check_output(command, env=build_clean_env(**cluster.build_service_env()), cwd=ROOT))


async def main(client_type, concurrency, worker_count, actor_type):
    import aiohttp
    from dapr.actor import ActorId, ActorProxy

    base_url = f"http://127.0.0.1:{os.environ['DAPR_HTTP_PORT']}/v1.0/actors/{actor_type}"
    ids = iter(generate_ids(worker_count))

    async def touch_with_sdk():
        for actor_id in ids:
            await ActorProxy.create(actor_type, ActorId(actor_id)).invoke_method("Touch")

    async def touch_with_aiohttp():
        for actor_id in ids:
            async with session.post(f"{base_url}/{actor_id}/method/Touch") as response:
                await response.read()
                assert response.status == 200

    async with aiohttp.ClientSession() as session:
        cpu_before, started_at = time.process_time(), time.perf_counter()
        await asyncio.gather(
            *((touch_with_sdk if client_type == "sdk" else touch_with_aiohttp)() for _ in range(concurrency))
        )
        print(json.dumps([time.process_time() - cpu_before, time.perf_counter() - started_at]))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
