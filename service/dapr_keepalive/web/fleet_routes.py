"""Defines the routes that show payloads or change workers."""

import codecs
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.core.text import encode_json
from dapr_keepalive.fleet import FleetOperator
from dapr_keepalive.fleet.bulk import BulkJob
from dapr_keepalive.fleet.values import Action, BulkReport, FailedListing, WorkerChange, WorkerDetail
from dapr_keepalive.web.bodies import read_body
from dapr_keepalive.web.parameters import ChangeSelection, ListingSelection
from dapr_keepalive.web.responses import HEADERS, create_json_response, describe_error_responses

MAX_BODY_BYTES = 1 << 20
JSON_LINES = "application/x-ndjson"

_BODY_REFUSAL = f"the request's body is over {MAX_BODY_BYTES >> 20} MiB, so nothing was changed"
_WORKER_PATH = "/admin/workers/{actor_type}/{actor_id:whole_id}"
_BULK_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {JSON_LINES: {"schema": {"type": "string"}}}}}
_CONFIG_BODY = {
    "description": "The worker's new configuration. Without it, the last one is kept.",
    "content": {"application/json": {"schema": {}}},
}


def create_fleet_router(fleet: FleetOperator) -> APIRouter:
    router = APIRouter(responses=describe_error_responses(404, 409, 502, 503, 504))
    without_body = [Depends(_reject_body)]

    @router.get(_WORKER_PATH, name="inspect_worker", response_model=WorkerDetail)
    async def inspect_worker(actor_type: str, actor_id: str, config: bool = False) -> Response:
        worker = WorkerId(actor_type, actor_id)
        return create_json_response(await fleet.inspector.inspect_worker(worker, include_config=config))

    @router.post(
        f"{_WORKER_PATH}/start",
        name="start_worker",
        response_model=WorkerChange,
        responses=describe_error_responses(400, 413),
        openapi_extra={"requestBody": _CONFIG_BODY},
    )
    async def start_worker(actor_type: str, actor_id: str, request: Request, create: bool = False) -> Response:
        worker, config = WorkerId(actor_type, actor_id), await _read_config(request)
        return create_json_response(await fleet.change_worker(worker, Action.START, config, can_create=create))

    @router.post(f"{_WORKER_PATH}/stop", name="stop_worker", response_model=WorkerChange)
    async def stop_worker(actor_type: str, actor_id: str) -> Response:
        return create_json_response(await fleet.change_worker(WorkerId(actor_type, actor_id), Action.STOP))

    @router.delete(_WORKER_PATH, name="delete_worker", response_model=WorkerChange)
    async def delete_worker(actor_type: str, actor_id: str) -> Response:
        return create_json_response(await fleet.change_worker(WorkerId(actor_type, actor_id), Action.DELETE))

    @router.post(
        "/admin/types/{actor_type}/{action}",
        name="change_type",
        response_model=BulkReport,
        responses=_BULK_RESPONSES | describe_error_responses(400),
        dependencies=without_body,
    )
    async def change_type(
        actor_type: str, action: Literal["pause", "resume", "stop", "start"], request: Request, progress: bool = False
    ) -> Response:
        if unknown_names := request.query_params.keys() - {"progress"}:
            raise HTTPException(400, f"this route changes a whole type, and has no parameter {min(unknown_names)!r}")
        return await _report_job(await fleet.start_bulk_job(Action(action), actor_type), request, progress)

    @router.get("/admin/failed", name="list_failed_messages", response_model=FailedListing)
    async def list_failed_messages(selection: Annotated[ListingSelection, Query()]) -> Response:
        offset = selection.offset
        if not selection.worker:
            return create_json_response(await fleet.list_failed_messages(selection.type, offset, selection.limit))
        messages = await fleet.list_worker_messages(selection.worker, keys=selection.key, offset=offset)
        return create_json_response(FailedListing(str(fleet.shard), int(bool(messages.failed)), offset, [messages]))

    async def change_messages(action: Action, selection: ChangeSelection, request: Request) -> Response:
        if selection.worker:
            return create_json_response(await fleet.change_worker_messages(selection.worker, action, selection.key))
        return await _report_job(await fleet.start_bulk_job(action, selection.type), request, selection.progress)

    message_route: dict[str, Any] = {
        "response_model": BulkReport,
        "responses": _BULK_RESPONSES | describe_error_responses(400),
        "dependencies": without_body,
    }

    @router.post("/admin/failed/retry", name="retry_failed_messages", **message_route)
    async def retry_failed_messages(selection: Annotated[ChangeSelection, Query()], request: Request) -> Response:
        return await change_messages(Action.RETRY, selection, request)

    @router.post("/admin/failed/discard", name="discard_failed_messages", **message_route)
    async def discard_failed_messages(selection: Annotated[ChangeSelection, Query()], request: Request) -> Response:
        if not (selection.type or selection.all):
            raise HTTPException(400, "a discard needs a selection: give type, or all=true for every type")
        return await change_messages(Action.DISCARD, selection, request)

    return router


async def _reject_body(request: Request) -> None:
    """A selection that is sent in the body must not be ignored, because the change would then apply to more."""
    if (await read_body(request, MAX_BODY_BYTES, _BODY_REFUSAL)).strip() not in (b"", b"{}"):
        raise HTTPException(400, "this route takes no body, so nothing was changed; send the selection as parameters")


async def _read_config(request: Request) -> bytes:
    """Return the body unchanged, so that no number in it is rounded."""
    if body := (await read_body(request, MAX_BODY_BYTES, _BODY_REFUSAL)).removeprefix(codecs.BOM_UTF8):
        try:
            msgspec.json.decode(body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"the configuration is not JSON, so nothing was changed: {error}") from None
    return body


async def _report_job(job: BulkJob, request: Request, show_progress: bool) -> Response:
    if not show_progress:
        return create_json_response(await job.wait_for_report())

    async def iter_lines() -> AsyncIterator[str]:
        async with aclosing(job.iter_progress()) as updates:
            async for update in updates:
                if await request.is_disconnected():
                    return
                yield encode_json(update) + "\n"

    return StreamingResponse(iter_lines(), headers=HEADERS | {"X-Accel-Buffering": "no"}, media_type=JSON_LINES)
