"""Reads a roster from the Redis keys that match the pattern. Each holds one of Dapr's hashes, or plain JSON."""

from collections.abc import Generator
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from dapr_keepalive.core.errors import RosterError, SettingError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.core.roster.records import Batch, ParseFailure, ReadFailure, parse_record
from dapr_keepalive.core.text import describe_error
from dapr_keepalive.rosters.keys import KeyPattern
from dapr_keepalive.rosters.sentinel import MASTER_NAME_PARAMETER, SentinelResolver
from dapr_keepalive.rosters.threaded import BATCH_SIZE, ThreadedSource

_CLIENT_OPTIONS: dict[str, Any] = {
    "socket_connect_timeout": 5,
    "socket_timeout": REPLY_TIMEOUT_SECONDS,
    # The keeper retries the whole load. A scan that resumes on a restarted server could silently miss keys.
    "retry": Retry(NoBackoff(), 0),
}


class RedisRoster(ThreadedSource):
    def __init__(self, url: str, name: str, key_pattern: KeyPattern) -> None:
        super().__init__()
        try:
            self._sentinels = SentinelResolver(url) if f"{MASTER_NAME_PARAMETER}=" in url else None
            if not self._sentinels:
                parse_url(url)
        except (ValueError, KeyError) as error:
            # The message omits the URL and the cause, because any part of a malformed URL may be the password.
            raise SettingError("KEEPALIVE_ROSTER: it is not like redis://:PASSWORD@HOST:PORT/DB") from error
        self.name = name
        self.advice_when_empty = key_pattern.advice_when_empty
        self.origin = RosterOrigin.STORE_KEYS
        self._url = url
        self._key_pattern = key_pattern

    def iter_batches(self) -> Generator[Batch]:
        try:
            with self._create_client() as client:
                for keys in self._scan_keys(client):
                    yield self._key_pattern.create_batch(
                        map(_parse_entry, keys, _fetch_values(client, keys), strict=True)
                    )
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            # Sentinel's error goes on to list each connection's settings.
            raise RosterError(f"{self.name} could not be read: {describe_error(error).partition(' : <')[0]}") from error

    def _create_client(self) -> Any:
        """Detect the server's mode first, because one cluster node answers a scan with only its own keys."""
        url = self._sentinels.resolve_primary_url(_CLIENT_OPTIONS) if self._sentinels else self._url
        with redis.Redis.from_url(url, protocol=3, **_CLIENT_OPTIONS) as node:
            mode = node.execute_command("HELLO")[b"mode"]
        if mode == b"sentinel":
            raise RosterError(f"{self.name} is a Sentinel; add ?{MASTER_NAME_PARAMETER}=NAME to KEEPALIVE_ROSTER")
        return (redis.RedisCluster if mode == b"cluster" else redis.Redis).from_url(url, **_CLIENT_OPTIONS)

    def _scan_keys(self, client: Any) -> Generator[list[bytes]]:
        """Yield after every SCAN call, even an empty one, so that a long scan of other keys does not time out."""
        is_cluster = isinstance(client, redis.RedisCluster)
        for node in [client.get_redis_connection(node) for node in client.get_primaries()] if is_cluster else [client]:
            cursor = None
            while cursor != 0:
                cursor, keys = node.scan(cursor or 0, match=self._key_pattern.to_glob(), count=BATCH_SIZE)
                yield keys


def _fetch_values(client: Any, keys: list[bytes]) -> list[Any]:
    values = _run_pipeline(client, "HGET", keys, b"data")
    if non_hash_indexes := [index for index, value in enumerate(values) if _is_wrong_type_error(value)]:
        for index, value in zip(
            non_hash_indexes, _run_pipeline(client, "GET", [keys[i] for i in non_hash_indexes]), strict=True
        ):
            values[index] = value
    return values


def _parse_entry(raw_key: bytes, value: bytes | Exception | None) -> tuple[str, Any]:
    try:
        key = raw_key.decode()
    except UnicodeDecodeError:
        return raw_key.decode(errors="replace"), ParseFailure("its key is not UTF-8")
    if not isinstance(value, Exception):
        return key, None if value is None else parse_record(value)
    if _is_wrong_type_error(value):
        return key, ParseFailure("it is neither one of Dapr's hashes nor a string")
    return key, ReadFailure(f"{key!r}: {describe_error(value)}")


def _run_pipeline(client: Any, command: str, keys: list[bytes], *arguments: bytes) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for key in keys:
        pipeline.execute_command(command, key, *arguments)
    return list(pipeline.execute(raise_on_error=False))


def _is_wrong_type_error(value: object) -> bool:
    return isinstance(value, redis.ResponseError) and "WRONGTYPE" in str(value)
