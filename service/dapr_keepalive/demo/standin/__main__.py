"""Runs the stand-in. The arguments are the components directory, and then the ports in the order of `main`."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from aiohttp import web

from dapr_keepalive import eventloop
from dapr_keepalive.demo.cluster import HOST_APP_ID, LOOPBACK, SERVICE_APP_ID
from dapr_keepalive.demo.standin.actors import ActorRouter
from dapr_keepalive.demo.standin.api import HttpApi
from dapr_keepalive.demo.standin.broker import Broker
from dapr_keepalive.demo.standin.state import StateStore


async def main(components: list[Any], app_port: int, host_port: int, client_port: int, grpc_port: int) -> None:
    print("This is the dapr-keepalive stand-in sidecar. It is not Dapr.", flush=True)
    token = os.environ.get("DAPR_API_TOKEN")
    broker = Broker(
        {component["metadata"]["name"] for component in components if component["spec"]["type"].startswith("pubsub.")}
    )
    server = await broker.start_server(f"{LOOPBACK}:{grpc_port}", token)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        actors, store = ActorRouter(session, f"http://{LOOPBACK}:{app_port}"), StateStore(Path("state.db"))
        for app_id, port in ((HOST_APP_ID, host_port), (SERVICE_APP_ID, client_port)):
            scoped_components = [component for component in components if app_id in component.get("scopes", [app_id])]
            api = HttpApi(
                app_id, app_port if app_id == HOST_APP_ID else None, token, scoped_components, actors, store, broker
            )
            runner = web.AppRunner(api.create_application(), access_log=None, handler_cancellation=True)
            await runner.setup()
            await web.TCPSite(runner, LOOPBACK, port).start()
        await asyncio.gather(actors.run(), server.wait_for_termination())


documents = [
    component for path in sorted(Path(sys.argv[1]).glob("*.yaml")) for component in yaml.safe_load_all(path.read_text())
]
eventloop.run(main([component for component in documents if component["kind"] == "Component"], *map(int, sys.argv[2:])))
