"""Sends requests to a running service."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any
from urllib.parse import urlencode

import aiohttp
import msgspec
from yarl import URL

from dapr_keepalive.core.errors import ServiceError, ServiceUnreachableError, SettingError
from dapr_keepalive.core.text import describe_error, truncate_text
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.settings.parsing import parse_http_url
from dapr_keepalive.sidecar.client import NETWORK_ERRORS

TIMEOUT_SECONDS = 10.0

JsonObject = dict[str, Any]


class ServiceClient:
    def __init__(self, settings: Settings, url: str | None) -> None:
        try:
            listen_url = f"http://{settings.keepalive_listen.to_client_address()}"
            self._base_url = listen_url if url is None else parse_http_url(url)
        except ValueError as error:
            raise SettingError(f"--url: {error}") from error
        self._advice = "check --url" if url else "check KEEPALIVE_LISTEN, or pass --url"
        self._redactor = settings.redactor
        token = settings.keepalive_admin_token
        self._headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}

    async def send_request(
        self,
        method: str,
        path: str,
        expected_field: str,
        *,
        parameters: Mapping[str, object] | None = None,
        body: bytes | None = None,
        timeout: float | None = None,
        on_progress: Callable[[JsonObject], None] = lambda _: None,
    ) -> JsonObject:
        """Return the first line of the reply that has `expected_field`. `path` must be escaped.

        `on_progress` receives the lines before that one. Empty `parameters` are omitted.
        """
        query = urlencode({name: value for name, value in (parameters or {}).items() if value}, doseq=True)
        reply: JsonObject = {}
        try:
            async with aiohttp.request(
                method,
                URL(f"{self._base_url}{path}{'?' if query else ''}{query}", encoded=True),
                data=body,
                headers=self._headers | ({"Content-Type": "application/json"} if body else {}),
                timeout=aiohttp.ClientTimeout(total=timeout, connect=TIMEOUT_SECONDS),
                allow_redirects=False,
            ) as response:
                async for reply in _iter_json_lines(response):
                    if response.status == 200 and expected_field in reply:
                        return reply
                    if "done" in reply:
                        on_progress(reply)
        except NETWORK_ERRORS as error:
            cause = "it timed out" if isinstance(error, TimeoutError) else truncate_text(describe_error(error))
            error_type = ServiceUnreachableError if isinstance(error, aiohttp.ClientConnectorError) else ServiceError
            text = f"no answer from {self._base_url} ({cause}); {self._advice}"
            raise error_type(self._redactor.redact_text(text)) from error
        if response.status == 401:
            raise ServiceError(f"{self._base_url} rejected the admin token (401); check KEEPALIVE_ADMIN_TOKEN")
        if isinstance(detail := reply.get("detail"), str) and detail != "Not Found":
            raise ServiceError(self._redactor.redact_text(detail))
        raise ServiceError(f"{self._base_url} does not answer like dapr-keepalive ({response.status}); {self._advice}")


async def _iter_json_lines(response: aiohttp.ClientResponse) -> AsyncIterator[JsonObject]:
    """Yield each line's JSON object, or an empty one if it has none. aiohttp's iterator limits a line's length."""
    buffer = bytearray()
    async for chunk in response.content.iter_any():
        buffer += chunk
        if b"\n" in chunk:
            *lines, buffer = buffer.split(b"\n")
            for line in lines:
                yield _parse_json_object(line)
    if buffer:
        yield _parse_json_object(buffer)


def _parse_json_object(line: bytearray) -> JsonObject:
    try:
        return msgspec.json.decode(line, type=JsonObject)
    except ValueError, RecursionError:
        return {}
