"""Proxies a replica's calls to its sidecar. It injects reply faults, and measures the concurrency of Touches."""

import asyncio
import random
import threading
import time

import aiohttp
from aiohttp import web
from yarl import URL

from dapr_keepalive.core.schedule.latency import MIN_SLOW_SECONDS
from dapr_keepalive.demo.processes import allocate_port

REPLY_FAULTS = ("truncated", "garbage", "oversized", "slow")
SLOT_SECONDS = MIN_SLOW_SECONDS / 2
"""A Touch that is younger than this still holds a slot, even if the proxy saw it start late."""


class FaultProxy:
    def __init__(self, sidecar_port, seed):
        self.port = allocate_port()
        self.reply_fault = None
        self.max_in_flight = self.max_active = 0
        self.overlapping_paths = []
        self._sidecar_url = f"http://127.0.0.1:{sidecar_port}"
        self._rng = random.Random(seed)
        self._open_touches = {}
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._close_event.set()
        self._thread.join()

    async def _serve(self):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session:
            runner = web.ServerRunner(web.Server(self._handle_request, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self.port).start()
            await asyncio.to_thread(self._close_event.wait)
            await runner.cleanup()

    async def _handle_request(self, request):
        path = request.raw_path
        if not path.endswith(("/Touch", "/Report")):
            return await self._forward_request(request)
        if path in self._open_touches:
            await asyncio.sleep(0.5)  # The earlier Touch's disconnect may arrive just after this request.
            if path in self._open_touches:
                self.overlapping_paths.append(path)
        now = self._open_touches[path] = time.monotonic()
        ages = [now - started_at for started_at in self._open_touches.values()]
        self.max_in_flight = max(self.max_in_flight, sum(age < SLOT_SECONDS for age in ages))
        self.max_active = max(self.max_active, sum(age < 9 for age in ages))
        try:
            return await self._forward_request(request)
        finally:
            self._open_touches.pop(path, None)

    async def _forward_request(self, request):
        reply_fault = self.reply_fault if self._rng.random() < 0.7 else None
        if reply_fault == "slow":
            await asyncio.sleep(self._rng.uniform(0.5, 14))
        try:
            async with self._session.request(
                request.method, URL(self._sidecar_url + request.raw_path, encoded=True)
            ) as reply:
                status, body = reply.status, await reply.read()
        except aiohttp.ClientError:
            reply_fault = "truncated"
        if reply_fault == "oversized":
            return web.Response(body=b"[" + b'"x",' * 2_000_000)
        if reply_fault in ("truncated", "garbage"):
            truncated_response = b'HTTP/1.1 200 OK\r\nContent-Length: 60\r\n\r\n{"host":'
            request.transport.write(truncated_response if reply_fault == "truncated" else self._rng.randbytes(300))
            request.transport.close()
            return web.Response()
        return web.Response(status=status, body=body)
