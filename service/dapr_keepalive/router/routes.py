"""The HTTP routes through which an actor subscribes."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from dapr_keepalive.core.errors import ConfigError, SidecarError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.protocol import call_actor
from dapr_keepalive.router.subscription import MAX_BODY_BYTES, get_worker_id, parse_subscription
from dapr_keepalive.router.worker import SUBSCRIBE_METHOD
from dapr_keepalive.web.bodies import read_body

_PATH = "/subscriptions/{actor_type}/{actor_id:path}"
"""It matches an id with a slash too, so that such an id is refused with the reason."""

_STATUS_FIELDS = ("state", "listening", "problem", "waiting", "waiting_seconds", "failed", "dropped", "last_error")

routes = APIRouter()


@routes.put(_PATH)
async def put_subscription(request: Request) -> dict[str, Any]:
    body = await read_body(request, MAX_BODY_BYTES, f"the subscription is over {MAX_BODY_BYTES >> 10} KiB")
    try:
        subscription = parse_subscription(body)
    except ConfigError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
    reply = await _call_worker(request, SUBSCRIBE_METHOD, subscription)
    if refusal := reply.get("refusal"):
        raise HTTPException(HTTPStatus.CONFLICT, refusal)
    return _describe_subscription(reply)


@routes.get(_PATH)
async def get_subscription(request: Request) -> dict[str, Any]:
    reply = await _call_worker(request, "KeepaliveInspect", {"config": True})
    if not reply["config"]:
        raise _create_not_found_error(request)
    return _describe_subscription(reply)


@routes.delete(_PATH)
async def delete_subscription(request: Request) -> Response:
    if (await _call_worker(request, "KeepaliveInspect", {}))["state"] == "missing":
        raise _create_not_found_error(request)
    await _call_worker(request, "Delete", None)
    return Response(status_code=HTTPStatus.NO_CONTENT)


@routes.get("/healthz")
async def check_health() -> Response:
    return Response(status_code=HTTPStatus.OK)


async def _call_worker(request: Request, method: str, argument: object) -> dict[str, Any]:
    try:
        worker_id = get_worker_id(WorkerId(request.path_params["actor_type"], request.path_params["actor_id"]))
        return await call_actor(
            request.app.state.sidecar, worker_id, method, msgspec.json.encode(argument), dict[str, Any]
        )
    except ConfigError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from error
    except SidecarError as error:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, f"{error}. Send the request again.") from error


def _describe_subscription(reply: dict[str, Any]) -> dict[str, Any]:
    return {**reply["config"], **{name: reply[name] for name in _STATUS_FIELDS if name in reply}}


def _create_not_found_error(request: Request) -> HTTPException:
    return HTTPException(
        HTTPStatus.NOT_FOUND, "{actor_type}/{actor_id} has no subscription".format(**request.path_params)
    )
