"""Closes idle connections, so that they cannot exhaust the file descriptors that Touches and health checks need."""

import asyncio
from collections import OrderedDict

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dapr_keepalive.keeper.log_limiter import LogLimiter

IDLE_TIMEOUT_SECONDS = 10.0
MAX_IDLE_CONNECTIONS = 128


class IdleLimitedProtocol(HttpToolsProtocol):
    """A connection is *idle* while no request is in progress. Both the idle time and the idle count are limited."""

    _idle_timers: OrderedDict[IdleLimitedProtocol, asyncio.TimerHandle] = OrderedDict()  # noqa: RUF012 - a process has one port
    _log = LogLimiter()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def on_headers_complete(self) -> None:
        self._cancel_idle_timer()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._start_idle_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_idle_timer()
        super().connection_lost(exc)

    def _start_idle_timer(self) -> None:
        self._cancel_idle_timer()
        self._idle_timers[self] = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._close_connection)
        if len(self._idle_timers) > MAX_IDLE_CONNECTIONS:
            self._log.write_line(
                "warning", "too many idle HTTP clients, so the oldest are dropped", limit=MAX_IDLE_CONNECTIONS
            )
            next(iter(self._idle_timers))._close_connection()

    def _cancel_idle_timer(self) -> None:
        if timer := self._idle_timers.pop(self, None):
            timer.cancel()

    def _close_connection(self) -> None:
        self._cancel_idle_timer()
        self.transport.close()
