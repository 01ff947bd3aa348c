"""Runs an HTTP server that sends prepared bytes."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from dapr_keepalive.sidecar.addresses import Endpoint
from dapr_keepalive.sidecar.client import Sidecar

TOKEN = "token-4c1d"


def build_response(status, body=b"", headers=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"HTTP/1.1 {status} X\r\nConnection: close\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


@asynccontextmanager
async def serve_responses(*responses):
    """Yield a `Sidecar` whose server sends `responses` in order, and then repeats the last."""
    remaining = list(responses)

    async def handle_connection(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(remaining.pop(0) if len(remaining) > 1 else remaining[0])
            writer.write_eof()
            await reader.read()
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with Sidecar(Endpoint(url, "", TOKEN)) as sidecar:
            yield sidecar
