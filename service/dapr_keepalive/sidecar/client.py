"""Provides the pooled HTTP client for a sidecar."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from dapr_keepalive.core.errors import SidecarError, SidecarStatusError
from dapr_keepalive.core.text import Redactor, describe_error, truncate_text
from dapr_keepalive.sidecar.addresses import Endpoint

MAX_REPLY_BYTES = 256 * 1024 * 1024
ERROR_HEADER = "X-Daprerrorresponseheader"
"""A .NET actor reports an exception with this header and the status 200."""

NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class Reply(NamedTuple):
    status: int
    body: bytes
    has_error_header: bool = False


def escape_segment(segment: str) -> str:
    """Percent-encode one path segment. Dapr decodes it as query text, so even `+` must be escaped."""
    return quote(segment, safe="")


def build_actor_path(actor_type: str, actor_id: str, *segments: str) -> str:
    return "/".join(("actors", *map(escape_segment, (actor_type, actor_id, *segments))))


async def read_limited_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Return the body of `response`. Reading stops once it is longer than `limit` bytes."""
    content = response.content
    if content.is_eof():
        return content.read_nowait()
    body = bytearray()
    while len(body) <= limit and (chunk := await content.readany()):
        body += chunk
    return bytes(body)


class Sidecar:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        socket_path = endpoint.http_socket_path
        self.base_url = "http://localhost/v1.0/" if socket_path else f"{endpoint.http.rstrip('/')}/v1.0/"
        self.redactor = Redactor([endpoint.token])
        self.session = aiohttp.ClientSession(
            # Callers limit their own concurrency. With a pool limit, overdue Touches could block all other requests.
            connector=aiohttp.UnixConnector(socket_path, limit=0) if socket_path else aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"dapr-api-token": endpoint.token} if endpoint.token else None,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def send_request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        timeout: float | None,
        content_type: str = "application/json",
        headers: Mapping[str, str] | None = None,
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> Reply:
        """Send a request to `path`, which must be escaped. Raise `SidecarError` unless a complete reply arrives."""
        url = URL(self.base_url + path, encoded=True)
        headers = headers if body is None else {**(headers or {}), "Content-Type": content_type}
        try:
            async with (
                asyncio.timeout(timeout),
                self.session.request(method, url, data=body, headers=headers, allow_redirects=False) as response,
            ):
                reply_body = await read_limited_body(response, max_reply_bytes)
                reply = Reply(response.status, reply_body, ERROR_HEADER in response.headers)
        except NETWORK_ERRORS as error:
            raise SidecarError(self.describe_network_error(error)) from error
        if len(reply.body) > max_reply_bytes:
            raise SidecarError(f"the sidecar's reply is over the limit of {max_reply_bytes >> 20} MiB")
        return reply

    async def call_api(self, method: str, path: str, body: bytes | None = None, **options: Any) -> bytes:
        """Return the reply's body as `send_request` gets it, but raise `SidecarStatusError` for an error status."""
        reply = await self.send_request(method, path, body, **options)
        if reply.status not in (200, 204):
            raise self.parse_error(reply)
        return reply.body

    def describe_network_error(self, error: BaseException) -> str:
        cause = "it timed out" if isinstance(error, TimeoutError) else describe_error(error)
        return truncate_text(self.redactor.redact_text(f"no answer from the sidecar at {self.endpoint.http}: {cause}"))

    def parse_error(self, reply: Reply) -> SidecarStatusError:
        """Return the error that `reply` describes, with secrets redacted."""
        try:
            body = msgspec.json.decode(reply.body, type=_ErrorBody)
        except ValueError, RecursionError:
            body = _ErrorBody("", reply.body.decode(errors="replace").strip())
        message = self.redactor.redact_text(body.message)
        if reply.status == HTTPStatus.UNAUTHORIZED:
            description = "the sidecar refused the API token (401); check DAPR_API_TOKEN"
        elif body.code:
            description = f"{reply.status} {self.redactor.redact_text(body.code)}: {message}"
        else:
            description = f"{reply.status} {message}".strip()
        return SidecarStatusError(truncate_text(description), status=reply.status, code=body.code, dapr_message=message)


class _ErrorBody(msgspec.Struct):
    code: str = msgspec.field(name="errorCode")
    message: str = ""
