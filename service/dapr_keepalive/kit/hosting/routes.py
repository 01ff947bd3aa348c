"""Adds Dapr's routes to the user's app, and reports anything in the app that intercepts Dapr's calls."""

import logging
from collections.abc import Callable, Collection
from http import HTTPStatus

from dapr.ext.fastapi import DaprActor
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dapr_keepalive.kit.actors.arrivals import Arrival, current_arrival
from dapr_keepalive.kit.actors.router_protocol import ROUTER_TYPE_PREFIX
from dapr_keepalive.kit.hosting.registrar import ActorRegistrar

log = logging.getLogger("dapr_keepalive.kit")

_CONFIG_PATH = "/dapr/config"
_ROUTER_PATH_PREFIX = f"/actors/{ROUTER_TYPE_PREFIX}"
_DAPR_PATH_PREFIXES = ("/actors/", _CONFIG_PATH)


def add_routes(app: FastAPI, actor_types: Collection[str], get_registrar: Callable[[], ActorRegistrar | None]) -> None:
    """Insert them before any catch-all route or mount, and after only the app's own routes for Dapr's paths."""
    routes, router = app.router.routes, APIRouter()
    DaprActor(app).init_routes(router)
    router.routes[:] = [route for route in router.routes if _is_dapr_route(route)]
    app_route_count = len(routes)
    app.include_router(router, include_in_schema=False)
    app_routes, kit_routes = routes[:app_route_count], routes[app_route_count:]
    routes[:] = [
        *filter(_is_dapr_route, app_routes),
        *kit_routes,
        *(route for route in app_routes if not _is_dapr_route(route)),
    ]

    # `add_middleware` would put this one inside any middleware that is added later.
    build_stack = app.build_middleware_stack
    app.build_middleware_stack = lambda: _DiagnosticMiddleware(build_stack(), actor_types, get_registrar)  # type: ignore[method-assign]


def add_metrics_route(app: FastAPI, path: str) -> None:
    """Insert it before any catch-all route or mount."""

    async def render_metrics(_: Request) -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    app.router.routes.insert(0, Route(path, render_metrics, include_in_schema=False))


def _is_dapr_route(route: object) -> bool:
    return getattr(route, "path", "").startswith(_DAPR_PATH_PREFIXES)


class _DiagnosticMiddleware:
    """It never bypasses the app's middleware, which may be what protects these routes."""

    def __init__(
        self, app: ASGIApp, actor_types: Collection[str], get_registrar: Callable[[], ActorRegistrar | None]
    ) -> None:
        self._app = app
        self._actor_types = actor_types
        self._prefixes = tuple(f"/actors/{actor_type}/" for actor_type in actor_types)
        self._get_registrar = get_registrar
        self._logged_messages: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_actor_call = scope["method"] == "PUT" and path.startswith(self._prefixes)
        if registrar := self._get_registrar():
            if path == _CONFIG_PATH or path.startswith(_ROUTER_PATH_PREFIX):
                await registrar.register_routers()
        else:
            description = self._log_once(
                "the kit has not started, since the app's lifespan has not run it. Pass `attach` the outermost app, "
                "not a mounted one, call it after setting a lifespan, and leave the server's lifespan on."
            )
            if is_actor_call or path == _CONFIG_PATH:
                return await _create_error_response(description)(scope, receive, send)
        if is_actor_call or path == _CONFIG_PATH:
            return await self._inspect_response(scope, receive, send, is_actor_call)
        return await self._app(scope, receive, send)

    async def _inspect_response(self, scope: Scope, receive: Receive, send: Send, is_actor_call: bool) -> None:
        response: list[Message] = []
        arrival = Arrival()

        async def buffer_or_send(message: Message) -> None:
            await send(message) if arrival.has_reached_worker else response.append(message)

        with current_arrival.set(arrival):
            await self._app(scope, receive, buffer_or_send)
        description = self._diagnose_response(response, is_actor_call) if response else ""
        if description and is_actor_call and response[0]["status"] == HTTPStatus.OK:
            # Otherwise a Touch that never reached the worker would count as a success.
            return await _create_error_response(description)(scope, receive, send)
        for message in response:
            await send(message)
        return None

    def _diagnose_response(self, response: list[Message], is_actor_call: bool) -> str:
        status, body = response[0]["status"], b"".join(message.get("body", b"") for message in response)
        if is_actor_call and b'"errorCode"' not in body and status != HTTPStatus.INTERNAL_SERVER_ERROR:
            return self._log_once(
                f"a call to a worker got {status} from a middleware, dependency or route of the app, and did not reach "
                "the worker. Let Dapr's calls to /actors/ through."
            )
        is_compressed = status == HTTPStatus.OK and b"content-encoding" in dict(response[0].get("headers", ()))
        if not (is_actor_call or is_compressed or all(f'"{name}"'.encode() in body for name in self._actor_types)):
            return self._log_once(
                f"a call to {_CONFIG_PATH} got {status} from a middleware, dependency or route of the app, without "
                "the workers' types. Let Dapr's call through, or it will not place them here."
            )
        return ""

    def _log_once(self, description: str) -> str:
        if description not in self._logged_messages:
            self._logged_messages.add(description)
            log.error("%s", description)
        return description


def _create_error_response(description: str) -> JSONResponse:
    return JSONResponse({"message": description}, HTTPStatus.INTERNAL_SERVER_ERROR)
