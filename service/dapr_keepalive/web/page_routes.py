"""Defines the routes of the page for one worker and the page for failed messages."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse

from dapr_keepalive.core.errors import UnknownWorkerError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.fleet import FleetOperator
from dapr_keepalive.fleet.values import WorkerDetail, WorkerMessages
from dapr_keepalive.sidecar.kit_calls import ActorCallError
from dapr_keepalive.web.parameters import Name, Offset
from dapr_keepalive.web.responses import create_page_response

CALL_TIMEOUT_SECONDS = 3.0
"""A page says that a worker is busy sooner than the API does, because its refresh has a timeout of its own."""

WORKERS_PER_PAGE = 10
MESSAGES_PER_PAGE = 100


def create_page_router(fleet: FleetOperator) -> APIRouter:
    router = APIRouter(default_response_class=HTMLResponse)

    async def fetch_messages(worker: WorkerDetail, offset: int) -> tuple[WorkerMessages | None, str | None]:
        """Return the worker's failed messages from `offset`, or why they could not be read."""
        if not worker.kit or worker.call_error or not (worker.backlog and worker.backlog.failed):
            return None, None
        try:
            worker_id = WorkerId(worker.actor_type, worker.id)
            return await fleet.list_worker_messages(worker_id, offset=offset, timeout=CALL_TIMEOUT_SECONDS), None
        except (ActorCallError, UnknownWorkerError) as error:
            return None, str(error)

    @router.get("/worker", name="worker_page")
    async def get_worker_page(
        actor_type: Annotated[Name, Query(alias="type")],
        actor_id: Annotated[Name, Query(alias="id")],
        offset: Annotated[Offset, Query()] = 0,
        config: bool = False,
    ) -> Response:
        worker = await fleet.inspector.inspect_worker(
            WorkerId(actor_type, actor_id), include_config=config, timeout=CALL_TIMEOUT_SECONDS
        )
        offset = _limit_offset(offset, worker.backlog.failed if worker.backlog else 0, MESSAGES_PER_PAGE)
        failed, listing_error = await fetch_messages(worker, offset)
        return create_page_response(
            "worker.html",
            worker=worker,
            failed=failed,
            listing_error=listing_error,
            offset=offset,
            page_size=MESSAGES_PER_PAGE,
            show_config=config,
        )

    @router.get("/failed", name="failed_messages_page")
    async def get_failed_page(
        actor_type: Annotated[Name | None, Query(alias="type")] = None, offset: Annotated[Offset, Query()] = 0
    ) -> Response:
        listing = await fleet.list_failed_messages(actor_type, offset, WORKERS_PER_PAGE, CALL_TIMEOUT_SECONDS)
        if (last_offset := _limit_offset(offset, listing.total, WORKERS_PER_PAGE)) != offset:
            listing = await fleet.list_failed_messages(actor_type, last_offset, WORKERS_PER_PAGE, CALL_TIMEOUT_SECONDS)
        return create_page_response("failed.html", listing=listing, actor_type=actor_type, page_size=WORKERS_PER_PAGE)

    return router


def _limit_offset(offset: int, total: int, page_size: int) -> int:
    """Return the offset of the last page if the list has shrunk since the link with `offset` was made."""
    return offset if offset < total else max(0, total - 1) // page_size * page_size
