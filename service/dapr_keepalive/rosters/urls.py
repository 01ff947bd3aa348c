"""Reads a JSON or JSON Lines roster from a URL, or from another app through Dapr."""

import asyncio
import io
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, nullcontext
from pathlib import PurePosixPath

import aiohttp
from yarl import URL

from dapr_keepalive.core.errors import RosterError, SettingError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.core.roster.records import Batch
from dapr_keepalive.core.text import Redactor, describe_error, truncate_text
from dapr_keepalive.rosters.files import MAX_MIB_BY_SUFFIX, parse_batches
from dapr_keepalive.rosters.threaded import ThreadedSource
from dapr_keepalive.sidecar.client import NETWORK_ERRORS, Reply, Sidecar, escape_segment, read_limited_body

MAX_BYTES = MAX_MIB_BY_SUFFIX[".json"] << 20
_JSON_LINES_FORMATS = ("jsonl", "ndjson", "jsonlines")


class UrlRoster:
    """Yields no record until the whole reply has arrived."""

    advice_when_empty = ""
    origin = RosterOrigin.DECLARED

    def __init__(self, url: str, name: str, token: str | None, redactor: Redactor, sidecar: Sidecar) -> None:
        self.name = name
        self._redactor = redactor
        self._headers = {"Accept": "application/json, application/x-ndjson"}
        self._headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self._sidecar = sidecar if url.startswith("invoke:") else None
        try:
            self._url = URL(url)
            app_id, _, method = url.partition("://")[2].partition("/")
            if not self._url.host or self._url.port == 0 or (self._sidecar and not method):
                raise ValueError
        except ValueError as error:
            raise SettingError("KEEPALIVE_ROSTER: it is not like https://HOST/PATH or invoke://APP/PATH") from error
        if token and (self._url.user or self._url.password):
            raise SettingError("KEEPALIVE_ROSTER_TOKEN: the roster's URL has a login already; give only one of them")
        if self._sidecar:
            self._url = URL(
                f"{sidecar.base_url}invoke/{escape_segment(app_id)}/method{self._url.raw_path_qs}", encoded=True
            )

    async def read_batches(self) -> AsyncGenerator[Batch]:
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
                body, suffix = await self._download_body()
        except TimeoutError as error:
            raise self._create_error(f"its reply had not ended after {REPLY_TIMEOUT_SECONDS:g} s") from error
        except aiohttp.ClientPayloadError as error:
            raise self._create_error("its reply was cut short") from error
        except aiohttp.TooManyRedirects as error:
            raise self._create_error("it redirects without end") from error
        except NETWORK_ERRORS as error:
            raise self._create_error(describe_error(error)) from error
        async with aclosing(_BodySource(self.name, body, suffix).read_batches()) as batches:
            async for batch in batches:
                yield batch

    async def _download_body(self) -> tuple[bytes, str]:
        # The sidecar's session carries its token, so it follows no redirect and is used for no other server. On a
        # redirect to another origin, aiohttp omits the roster's token.
        async with (
            nullcontext(self._sidecar.session) if self._sidecar else aiohttp.ClientSession() as session,
            session.get(self._url, headers=self._headers, allow_redirects=not self._sidecar) as response,
        ):
            body = await read_limited_body(response, MAX_BYTES)
        if response.status != 200:
            if self._sidecar and body.startswith(b'{"errorCode"'):
                raise self._create_error(f"it answered {self._sidecar.parse_error(Reply(response.status, body))}")
            advice = "; check KEEPALIVE_ROSTER_TOKEN" if response.status in (401, 403) else ""
            raise self._create_error(f"it answered {response.status}{advice}")
        if len(body) > MAX_BYTES:
            raise self._create_error(f"its reply is over the limit of {MAX_BYTES >> 20} MiB")
        if response.content_type == "text/html":
            raise self._create_error("it answered with a web page")
        if not (
            response.content_type.endswith(_JSON_LINES_FORMATS)
            or PurePosixPath(response.url.path).suffix[1:] in _JSON_LINES_FORMATS
        ):
            return body, ".json"
        if response.content_length is None and "Transfer-Encoding" not in response.headers:
            raise self._create_error(
                "its reply has no Content-Length and is not chunked, so a cut could not be noticed"
            )
        return body, ".jsonl"

    def _create_error(self, cause: str) -> RosterError:
        return RosterError(f"{self.name} could not be read: {truncate_text(self._redactor.redact_text(cause))}")


class _BodySource(ThreadedSource):
    def __init__(self, name: str, body: bytes, suffix: str) -> None:
        super().__init__()
        self.name, self._body, self._suffix = name, body, suffix

    def iter_batches(self) -> Generator[Batch]:
        return parse_batches(self.name, io.BytesIO(self._body), self._suffix)
