"""Asks Redis Sentinel which server is the primary. The URL's parameters have the names in Dapr's component."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis.connection import parse_url
from redis.sentinel import Sentinel

from dapr_keepalive.sidecar.addresses import Address

MASTER_NAME_PARAMETER = "sentinelMasterName"


class SentinelResolver:
    def __init__(self, url: str) -> None:
        """Raise `ValueError` if `url` is malformed."""
        self._url = urlsplit(url)
        self._query = dict(parse_qsl(self._url.query))
        self._master_name = self._query.pop(MASTER_NAME_PARAMETER, "")
        self._credentials = {
            name: self._query.pop(f"sentinel{name.title()}", None) for name in ("username", "password")
        }
        self._userinfo, separator, hosts = self._url.netloc.rpartition("@")
        self._userinfo += separator
        self._addresses = [
            (address["host"], address.get("port", 26379))
            for address in (parse_url(f"redis://{host}") for host in hosts.split(","))
        ]

    def resolve_primary_url(self, options: dict[str, Any]) -> str:
        """Return the URL of the current primary. Raise `redis.RedisError` if no Sentinel names one."""
        ssl_parameters = {name: value for name, value in self._query.items() if name.startswith("ssl_")}
        tls_options = {"ssl": True, **ssl_parameters} if self._url.scheme == "rediss" else {}
        sentinel = Sentinel(
            self._addresses, sentinel_kwargs=options | self._credentials | tls_options | {"socket_timeout": 3}
        )
        try:
            primary = Address(*sentinel.discover_master(self._master_name))
        finally:
            for client in sentinel.sentinels:
                client.close()
        return self._url._replace(netloc=f"{self._userinfo}{primary}", query=urlencode(self._query)).geturl()
