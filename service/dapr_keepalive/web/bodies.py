"""Reads a request's body up to a limit."""

from http import HTTPStatus

from fastapi import HTTPException, Request


async def read_body(request: Request, max_bytes: int, refusal: str) -> bytes:
    """Raise a 413 with the detail `refusal` as soon as the body exceeds `max_bytes`."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, refusal)
    return bytes(body)
