"""Serves the router's app on loopback, where only its own sidecar can reach it."""

import logging
import secrets
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import structlog
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dapr_keepalive import __version__, eventloop
from dapr_keepalive.app.listener import open_listener
from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.kit import attach
from dapr_keepalive.kit.hosting.attach import get_sdk_endpoint
from dapr_keepalive.router.calls import ActorCaller
from dapr_keepalive.router.routes import routes
from dapr_keepalive.router.worker import KeepaliveRouter
from dapr_keepalive.sidecar.addresses import Address
from dapr_keepalive.sidecar.client import Sidecar

log = structlog.get_logger()

SHUTDOWN_TIMEOUT_SECONDS = 5
"""Open requests may run this long after a signal."""


class _TokenMiddleware:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = scope["type"] == "lifespan" or secrets.compare_digest(
            Headers(scope=scope).get("dapr-api-token", "").encode("latin-1"), self._token
        )
        refusal = {"detail": "this request lacks the APP_API_TOKEN: give the sidecar the same value"}
        await (self._app if is_allowed else JSONResponse(refusal, HTTPStatus.UNAUTHORIZED))(scope, receive, send)


def run_router(port: int, app_token: str | None) -> None:
    """Serve until SIGTERM or SIGINT. Raise `SettingError` if `port` cannot be used."""
    logging.getLogger("dapr_keepalive.kit").setLevel(logging.WARNING)
    with open_listener(address := Address("127.0.0.1", port), "APP_PORT") as listener:
        log.info("the router is starting", version=__version__, address=str(address))
        eventloop.run(_serve_app(listener, app_token))
    log.info("stopped")


async def _serve_app(listener: socket.socket, app_token: str | None) -> None:
    async with Sidecar(get_sdk_endpoint()) as sidecar:
        caller = ActorCaller(sidecar)

        @asynccontextmanager
        async def drain_calls(_: FastAPI) -> AsyncIterator[None]:
            yield
            await caller.close()

        app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=drain_calls)
        app.state.sidecar = sidecar
        app.include_router(routes)
        attach(app, KeepaliveRouter, factory=lambda _, *arguments: KeepaliveRouter(caller, *arguments))
        config = uvicorn.Config(
            _TokenMiddleware(app, app_token) if app_token else app,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        # After its shutdown, uvicorn raises the signal again for the previous handler. The default would end the
        # process with the status 143.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, server.handle_exit)
        try:
            await server.serve([listener])
        except SystemExit:
            raise KeepaliveError("the router could not start, and its log has the cause") from None
