"""Reads a roster from the documents in Dapr's MongoDB collection."""

from collections.abc import Generator
from datetime import UTC, datetime
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import pymongo
from bson.codec_options import TypeDecoder, TypeRegistry
from pymongo.errors import PyMongoError

from dapr_keepalive.core.errors import RosterError, SettingError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.core.roster.records import Batch, parse_record
from dapr_keepalive.core.text import describe_error, truncate_text
from dapr_keepalive.rosters.keys import KeyPattern
from dapr_keepalive.rosters.threaded import BATCH_SIZE, ThreadedSource

DEFAULT_DATABASE, DEFAULT_COLLECTION = "daprStore", "daprCollection"


class _IntegerDecoder(TypeDecoder):
    """Dapr stores every JSON number as a double, and the status 1 must not become 1.0."""

    bson_type = float

    def transform_bson(self, value: float) -> float:
        return int(value) if value.is_integer() else value


class MongoRoster(ThreadedSource):
    def __init__(self, url: str, name: str, key_pattern: KeyPattern, collection: str | None) -> None:
        super().__init__()
        try:  # The library's validation would resolve host names, and quote the URL in its error.
            hosts = [urlsplit(f"//{host}") for host in urlsplit(url).netloc.rpartition("@")[2].split(",")]
            if not all(host.hostname and host.port != 0 for host in hosts):
                raise ValueError
        except ValueError as error:
            raise SettingError("KEEPALIVE_ROSTER: it is not like mongodb://USER:PASSWORD@HOST:PORT/DATABASE") from error
        self.name = name
        self.advice_when_empty = key_pattern.advice_when_empty
        self.origin = RosterOrigin.STORE_KEYS
        self._url = url
        self._key_pattern = key_pattern
        self._collection = collection or DEFAULT_COLLECTION

    def iter_batches(self) -> Generator[Batch]:
        unexpired_filter = {
            "_id": {"$regex": self._key_pattern.to_regex()},
            "_ttl": {"$not": {"$lte": datetime.now(UTC)}},
        }
        try:
            with self._create_client() as client:
                database = client.get_default_database(DEFAULT_DATABASE)
                if not database.list_collection_names(filter={"name": self._collection}):
                    raise RosterError(
                        f"{self.name} has no collection {self._collection!r} in the database {database.name!r}; "
                        "name the database in the URL, and the collection in KEEPALIVE_ROSTER_TABLE"
                    )
                cursor = database[self._collection].find(unexpired_filter, {"value": True}, batch_size=BATCH_SIZE)
                while documents := list(islice(cursor, BATCH_SIZE)):
                    yield self._key_pattern.create_batch(
                        (document["_id"], parse_record(value) if type(value := document.get("value")) is str else value)
                        for document in documents
                    )
        except PyMongoError as error:
            cause = describe_error(error).partition(", Timeout:")[0]
            raise RosterError(f"{self.name} could not be read: {truncate_text(cause)}") from error

    def _create_client(self) -> pymongo.MongoClient[dict[str, Any]]:
        return pymongo.MongoClient(
            self._url,
            serverSelectionTimeoutMS=5000,
            connectTimeoutMS=5000,
            socketTimeoutMS=REPLY_TIMEOUT_SECONDS * 1000,
            type_registry=TypeRegistry([_IntegerDecoder()]),
        )
