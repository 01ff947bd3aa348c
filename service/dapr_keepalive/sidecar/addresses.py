"""Defines the addresses of a port, a sidecar and a topic."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self


class Address(NamedTuple):
    host: str
    port: int

    def to_client_address(self) -> Address:
        """Return the address at which a local client reaches a server that listens on this one."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    def __str__(self) -> str:
        host = self.host.strip("[]")
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


def parse_socket_path(endpoint: str) -> str | None:
    """Return the path in `unix:PATH` or `unix://PATH`, or None for any other endpoint."""
    return endpoint.removeprefix("unix:").removeprefix("//") if endpoint.startswith("unix:") else None


@dataclass(frozen=True)
class Endpoint:
    http: str
    grpc: str
    token: str | None = field(default=None, repr=False)

    @property
    def http_socket_path(self) -> str | None:
        """The path of the Unix socket that `http` names, if it names one."""
        return parse_socket_path(self.http)

    @classmethod
    def from_parts(cls, host: str, http: str | int, grpc: str | int, token: str | None) -> Self:
        """Build an endpoint. `http` and `grpc` are each a complete address, or a port on `host`."""
        return cls(
            http if isinstance(http, str) else f"http://{Address(host, http)}",
            grpc if isinstance(grpc, str) else str(Address(host, grpc)),
            token,
        )


class TopicAddress(NamedTuple):
    pubsub: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        pubsub, _, name = text.partition("/")
        if not pubsub or not name:
            raise ValueError("expected PUBSUB/TOPIC")
        return cls(pubsub, name)
