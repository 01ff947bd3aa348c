"""Assembles the web app, and defines the routes that request Touches or read `Status`.

Each route's `name` determines its operation id in the OpenAPI document.
"""

from typing import Any, Protocol

from aiohttp import ClientConnectorError
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.convertors import PathConvertor, register_url_convertor

from dapr_keepalive import __version__
from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.model import Contact, Report, WorkerId
from dapr_keepalive.core.status.values import Status, WorkerPage, WorkerQuery
from dapr_keepalive.fleet import FleetOperator
from dapr_keepalive.keeper import Keeper
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.metadata import read_metadata
from dapr_keepalive.web.access import AccessPolicy, AppPort, UnknownAppPort
from dapr_keepalive.web.fleet_routes import create_fleet_router
from dapr_keepalive.web.metrics import StatusCollector
from dapr_keepalive.web.page_routes import create_page_router
from dapr_keepalive.web.parameters import WorkerQueryParameters
from dapr_keepalive.web.replies import Accepted, Liveness, Readiness, StatusReply, WorkerReport
from dapr_keepalive.web.responses import (
    add_error_handlers,
    create_json_response,
    create_page_response,
    describe_error_responses,
)
from dapr_keepalive.web.search import search_workers
from dapr_keepalive.web.verdict import compute_verdict, find_unready_reason


class _WholeIdConvertor(PathConvertor):
    """Starlette's own `path` drops a final line break, and so would name another worker."""

    regex = "(?s:.*)"


register_url_convertor("whole_id", _WholeIdConvertor())


class _RevalidatedFiles(StaticFiles):
    """After an upgrade, a browser must not run a cached script against the new pages."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


class ServiceView(Protocol):
    keeper: Keeper
    fleet: FleetOperator
    sidecar: Sidecar

    @property
    def contact(self) -> Contact: ...

    def get_status(self) -> Status: ...


def create_app(service: ServiceView, access: AccessPolicy) -> FastAPI:
    async def authorize_request(request: Request) -> None:
        access.authorize_request(request, None if access.token else await _get_app_port(service))

    async def authorize_operation(request: Request) -> None:
        access.authorize_operation(request)

    app = FastAPI(title="dapr-keepalive", version=__version__, openapi_url=None, redirect_slashes=False)
    app.include_router(_create_public_router(service))
    admin_checks, refusals = [Depends(authorize_request)], describe_error_responses(401, 403)
    app.include_router(_create_admin_router(service, access), dependencies=admin_checks, responses=refusals)
    for router in (create_fleet_router(service.fleet), create_page_router(service.fleet)):
        app.include_router(router, dependencies=[*admin_checks, Depends(authorize_operation)], responses=refusals)
    app.mount("/static", _RevalidatedFiles(packages=[("dapr_keepalive.web", "static")]))
    add_error_handlers(app)
    return app


async def _get_app_port(service: ServiceView) -> AppPort:
    """Query the sidecar unless it is in contact: a new sidecar can invoke its app before the next contact check."""
    contact = service.contact
    if contact.ok and contact.dapr_version:
        return contact.app_port
    try:
        metadata = await read_metadata(service.sidecar)
    except SidecarError as error:
        if isinstance(error.__cause__, ClientConnectorError):
            return contact.app_port  # No sidecar is running, so none has sent this request.
        return contact.app_port if contact.dapr_version else UnknownAppPort(str(error))
    return (
        metadata.app_connection_properties.port if metadata else UnknownAppPort("an API allow-list hides its metadata")
    )


def _create_public_router(service: ServiceView) -> APIRouter:
    """These routes need no authorization, so no reply may name a worker."""
    router = APIRouter()

    @router.get("/healthz", name="healthz", response_model=Liveness)
    async def get_liveness() -> Response:
        return create_json_response(Liveness(alive=True))

    @router.get("/readyz", name="readyz", response_model=Readiness, responses={503: {"model": Readiness}})
    async def get_readiness() -> Response:
        reason = find_unready_reason(service.contact, service.keeper.get_roster_status())
        return create_json_response(Readiness(not reason, reason), 503 if reason else 200)

    @router.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        text = generate_latest(StatusCollector(service.get_status())) + generate_latest(service.keeper.histograms)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


def _create_admin_router(service: ServiceView, access: AccessPolicy) -> APIRouter:
    router, keeper = APIRouter(), service.keeper

    @router.post(
        "/admin/poke",
        name="poke",
        response_model=Report,
        responses={202: {"model": Accepted}, **describe_error_responses(429, 503)},
    )
    async def poke_all(wait: bool = True) -> Response:
        if wait:
            return create_json_response(await keeper.run_sweep("poke"))
        keeper.start_sweep("poke")
        return create_json_response(Accepted(accepted=True, shard=keeper.shard), 202)

    @router.post(
        "/admin/poke/{actor_type}/{actor_id:whole_id}",
        name="poke_one",
        response_model=WorkerReport,
        responses=describe_error_responses(404),
    )
    async def poke_worker(actor_type: str, actor_id: str) -> Response:
        result = await keeper.touch_worker(worker := WorkerId(actor_type, actor_id))
        return create_json_response(
            WorkerReport(**vars(keeper.create_report(worker, result)), state=result.outcome.state)
        )

    @router.get("/admin/status", name="admin_status", response_model=StatusReply)
    async def get_status() -> Response:
        status = service.get_status()
        ready = not find_unready_reason(status.contact, status.roster)
        return create_json_response(
            StatusReply(**vars(status), verdict=compute_verdict(status), ready=ready, version=__version__)
        )

    @router.get("/admin/workers", name="workers", response_model=WorkerPage)
    async def list_workers(query: WorkerQueryParameters) -> Response:
        return create_json_response(keeper.list_workers(query))

    @router.get("/openapi.json", include_in_schema=False)
    async def get_openapi(request: Request) -> Response:
        return create_json_response(request.app.openapi())

    @router.get("/", name="status_page", response_class=HTMLResponse)
    async def get_status_page(query: WorkerQueryParameters) -> Response:
        await service.fleet.index.wait_for_first_reads()  # They decide which links and commands a type gets.
        status = service.get_status()
        return create_page_response(
            "status.html",
            status=status,
            verdict=compute_verdict(status),
            query=query,
            parameters=_list_page_parameters(query),
            result=await search_workers(keeper, status, query),
            can_operate=access.allows_operations,
        )

    return router


def _list_page_parameters(query: WorkerQuery) -> dict[str, object]:
    """Return the parameters that a link to another page of the same list must keep."""
    return {
        "id": query.search,
        "state": query.state,
        "type": query.actor_type,
        "reason": query.reason,
        "host": query.host,
        "failed_messages": query.failed_messages and "true",
        "paused": query.paused and "true",
        "limit": query.limit != WorkerQuery.limit and query.limit,
    }
