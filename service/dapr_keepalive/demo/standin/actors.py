"""Routes actor calls to one host, with Dapr's turns, idle timeout and error messages."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp import web
from yarl import URL

from dapr_keepalive.sidecar.client import ERROR_HEADER
from dapr_keepalive.sidecar.hostconfig import HostConfig, parse_host_config


def create_error_response(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"errorCode": code, "message": message}, status=status)


def _create_invoke_error(message: str) -> web.Response:
    return create_error_response(500, "ERR_ACTOR_INVOKE_METHOD", f"error invoke actor method: {message}")


class ActorRouter:
    def __init__(self, session: aiohttp.ClientSession, app_url: str) -> None:
        self.config: HostConfig | None = None
        self._session = session
        self._app_url = app_url
        self._turn_queues: dict[tuple[str, str], deque[asyncio.Event]] = {}
        self._called_at: dict[tuple[str, str], float] = {}

    async def run(self) -> None:
        while True:
            with suppress(aiohttp.ClientError):
                config = self.config = self.config or parse_host_config(await self.read_config())
                for actor, called_at in list(self._called_at.items()):
                    is_idle = called_at == self._called_at[actor] and actor not in self._turn_queues
                    if is_idle and time.monotonic() - called_at > config.get_idle_timeout(actor[0]):
                        del self._called_at[actor]
                        await self._send_to_app("DELETE", actor)
            await asyncio.sleep(0.1)

    async def read_config(self) -> bytes:
        async with self._session.get(f"{self._app_url}/dapr/config") as response:
            return await response.read()

    async def call_actor(self, actor: tuple[str, str], method: str, body: bytes) -> web.Response:
        for retries_left in range(5, -1, -1):
            if self.config and actor[0] in (self.config.entities or ()):
                break
            if not retries_left:
                return _create_invoke_error(
                    f"failed to lookup actor: did not find address for actor '{'/'.join(actor)}'"
                )
            await asyncio.sleep(1)
        turns = self._turn_queues.setdefault(actor, deque())
        turns.append(turn := asyncio.Event())
        turns[0].set()
        try:
            await turn.wait()
            self._called_at[actor] = time.monotonic()
            return _convert_app_response(*await self._send_to_app("PUT", actor, f"/method/{quote(method)}", body))
        except aiohttp.ClientError as cause:
            return _create_invoke_error(f"dial tcp: {cause}")
        finally:
            turns.remove(turn)
            if turns:
                turns[0].set()
            else:
                del self._turn_queues[actor]

    async def _send_to_app(
        self, method: str, actor: tuple[str, str], path_suffix: str = "", body: bytes = b""
    ) -> tuple[int, Any, bytes]:
        # As in Dapr, a `%` in the id is passed on unescaped.
        url = URL(f"{self._app_url}/actors/{quote(actor[0])}/{quote(actor[1], safe='%')}{path_suffix}", encoded=True)
        async with self._session.request(method, url, data=body) as response:
            return response.status, response.headers, await response.read()


def _convert_app_response(status: int, headers: Any, body: bytes) -> web.Response:
    if status == 404:
        return _create_invoke_error("actor method not found")
    if status != 200:
        return _create_invoke_error(f"error from actor service: ({status}) {body.decode(errors='replace')}")
    return web.Response(body=body, headers={name: headers[name] for name in [ERROR_HEADER] if name in headers})
