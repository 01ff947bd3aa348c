"""Hosts the actor type `Subscriber` with no SDK, and appends each call's body to HANDLED_LOG, as `[id, body, time]`.

An event's data can be an instruction: `poison` raises until POST /release, `hang` waits for that, and `error header`
raises with the status 200. `{"requests": [[method, body]]}` has the actor send those to its own subscription.
"""

import asyncio
import json
import os
import time
from pathlib import Path
from urllib.parse import quote

import aiohttp
from aiohttp import web

from dapr_keepalive import eventloop

ACTOR_TYPE = "Subscriber"
SUBSCRIPTIONS_URL = "http://127.0.0.1:{DAPR_HTTP_PORT}/v1.0/invoke/keepalive-router/method/subscriptions"

routes = web.RouteTableDef()
release_event = asyncio.Event()
handled_log = Path(os.environ["HANDLED_LOG"]).open("a", buffering=1)  # noqa: SIM115


def append_entry(name, value):
    handled_log.write(json.dumps([name, value, time.time()]) + "\n")


@routes.get("/dapr/config")
async def get_config(_):
    return web.json_response({"entities": [ACTOR_TYPE]})


@routes.post("/release")
async def release_calls(_):
    release_event.set()
    return web.Response()


@routes.put(f"/actors/{ACTOR_TYPE}/{{id}}/method/OnMessage")
async def handle_message(request):
    actor_id, body = request.match_info["id"], await request.json()
    append_entry(actor_id, body)
    for data in (event.get("data") for event in (body if isinstance(body, list) else [body])):
        if data == "poison" and not release_event.is_set():
            raise web.HTTPInternalServerError(text="this message is poison")
        if data == "error header":  # A .NET actor answers like this when it raises in a remoting call.
            return web.Response(text="System.ArgumentException", headers={"X-DaprErrorResponseHeader": "1"})
        if data == "hang":
            await release_event.wait()
        if isinstance(data, dict) and "requests" in data:
            await send_own_requests(actor_id, data["requests"])
    return web.Response()


async def send_own_requests(actor_id, requests):
    url = f"{SUBSCRIPTIONS_URL.format(**os.environ)}/{ACTOR_TYPE}/{quote(actor_id, safe='')}"
    async with aiohttp.ClientSession() as session:
        for method, body in requests:
            async with session.request(method, url, json=body) as response:
                append_entry(f"{actor_id} statuses", response.status)


async def main():
    app = web.Application(client_max_size=16 << 20)
    app.add_routes(routes)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", int(os.environ["APP_PORT"])).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    eventloop.run(main())
