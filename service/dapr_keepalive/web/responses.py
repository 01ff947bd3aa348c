"""Builds responses, and converts each error into JSON for the API or into HTML for a page."""

from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse

from dapr_keepalive.core import errors
from dapr_keepalive.core.model import Reason
from dapr_keepalive.core.text import encode_json
from dapr_keepalive.sidecar.kit_calls import ActorCallError
from dapr_keepalive.web.rendering import render_template
from dapr_keepalive.web.replies import Refusal

HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_PAGE_HEADERS = HEADERS | {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'"
}
_PAGE_PATHS = ("/", "/worker", "/failed")
_REFRESH_HEADER = "x-page-refresh"

_STATUS_BY_ERROR: dict[type[Exception], int] = {
    errors.UnknownWorkerError: 404,
    errors.UnknownTypeError: 404,
    errors.UnknownKeyError: 404,
    errors.UnsupportedError: 409,
    errors.BusyError: 409,
    errors.TooManySweepsError: 429,
    errors.RosterError: 503,
}
_STATUS_BY_REASON = {Reason.TIMEOUT: 504, Reason.NO_HOST: 503, Reason.SIDECAR: 503}
_HEADLINES = {
    401: "Sign in to see this page",
    403: "This page is not open to you",
    404: "Not found",
    422: "This address has a bad parameter",
}


def create_json_response(value: Any, status: int = 200) -> Response:
    return Response(encode_json(value) + "\n", status, HEADERS, media_type="application/json")


def create_page_response(template_name: str, status_code: int = 200, /, **context: Any) -> Response:
    return HTMLResponse(render_template(template_name, **context), status_code, _PAGE_HEADERS)


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Refusal} for status in statuses}


def add_error_handlers(app: FastAPI) -> None:
    for error_type in (*_STATUS_BY_ERROR, ActorCallError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    is_page_request = request.url.path in _PAGE_PATHS
    if isinstance(error, RequestValidationError):
        if not is_page_request:
            return await request_validation_exception_handler(request, error)
        return _create_error_page(422, [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()])
    if isinstance(error, HTTPException):
        status, detail = error.status_code, error.detail
        sentence = detail[0].upper() + detail[1:]
    else:
        status = (
            _STATUS_BY_REASON.get(error.reason, 502)
            if isinstance(error, ActorCallError)
            else _STATUS_BY_ERROR[type(error)]
        )
        detail = sentence = str(error)
    response = (
        _create_error_page(status, [sentence]) if is_page_request else create_json_response(Refusal(detail), status)
    )
    # A challenge would make the browser hold the refresh behind its own dialog, so that the page could not say why.
    if isinstance(error, HTTPException) and _REFRESH_HEADER not in request.headers:
        response.headers.update(error.headers or {})
    return response


def _create_error_page(status: int, lines: list[str]) -> Response:
    headline = _HEADLINES.get(status, "This page cannot be shown")
    sentences = [line if line.endswith(".") else f"{line}." for line in lines]
    return create_page_response("error.html", status, headline=headline, lines=sentences)
