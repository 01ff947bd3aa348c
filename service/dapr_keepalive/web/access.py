"""Authorizes requests to the admin routes and the page."""

import base64
import ipaddress
import re
import secrets
from dataclasses import dataclass, field

from fastapi import HTTPException, Request

# Dapr adds these to a call from another sidecar. A call through the app's own sidecar has none of them, and comes from
# loopback, so only the app port identifies it.
_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "dapr-caller-app-id")
_HOST_PATTERN = re.compile(r"(?:\[(.+)\]|([^:]+))(?::[0-9]+)?")


@dataclass(frozen=True)
class UnknownAppPort:
    """The sidecar is running, but does not report the port on which it calls its app."""

    reason: str


AppPort = int | UnknownAppPort | None


@dataclass(frozen=True)
class AccessPolicy:
    token: str | None = field(repr=False)
    host: str
    port: int
    app_port: int | None = None
    """It comes from the environment, which `dapr run` sets before the sidecar can be queried."""
    sidecar_has_token: bool = False

    @property
    def allows_operations(self) -> bool:
        """Without an admin token, the service would let any local process use the sidecar's token."""
        return bool(self.token) or not self.sidecar_has_token

    def authorize_operation(self, request: Request) -> None:
        """Apply the additional rules of the routes that show payloads or change workers."""
        if not self.allows_operations:
            raise HTTPException(
                403, "the sidecar has a token, so payloads and changes need one too; set KEEPALIVE_ADMIN_TOKEN"
            )
        # Even a GET calls workers. Another site may link to a page, but may not embed or fetch it.
        is_foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_link = request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
        if is_foreign and not is_link:
            raise HTTPException(403, "a request from another site's page is refused")

    def authorize_request(self, request: Request, sidecar_app_port: AppPort) -> None:
        """Raise `HTTPException` unless `request` is allowed."""
        headers = request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        if request.method != "GET" and origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise HTTPException(403, f"a {request.method} from another site's page is refused")
        if self.token:
            if not secrets.compare_digest(_extract_token(headers.get("authorization", "")), self.token.encode()):
                challenge = {"WWW-Authenticate": 'Basic realm="dapr-keepalive"'}
                raise HTTPException(401, "send KEEPALIVE_ADMIN_TOKEN as a Bearer token or a Basic password", challenge)
        elif reason := self._find_exposure(request, sidecar_app_port):
            raise HTTPException(403, f"{reason}, so admin routes need a token; set KEEPALIVE_ADMIN_TOKEN")

    def _find_exposure(self, request: Request, sidecar_app_port: AppPort) -> str | None:
        if not _is_loopback(self.host):
            return "KEEPALIVE_LISTEN is not a loopback address"
        if self.port in (self.app_port, sidecar_app_port):
            return "this is Dapr's app port, which other apps can reach"
        if isinstance(sidecar_app_port, UnknownAppPort) and not self.app_port:
            return f"the sidecar does not say whether this is Dapr's app port ({sidecar_app_port.reason})"
        if any(name in request.headers for name in _FORWARDING_HEADERS):
            return "this request was forwarded"
        host_match = _HOST_PATTERN.fullmatch(request.headers.get("host", ""))
        if not host_match or not _is_loopback(host_match[1] or host_match[2]):
            return "this request's Host is not loopback"
        return None


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _extract_token(authorization: str) -> bytes:
    scheme, _, value = authorization.partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""
    return value.strip().encode() if scheme.lower() == "bearer" else b""
