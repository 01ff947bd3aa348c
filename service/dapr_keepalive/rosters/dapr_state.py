"""Reads a roster from any Dapr state store, where one key lists records, or ids that each have their own key."""

from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from dapr_keepalive.core.errors import RosterError, SettingError, SidecarError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.core.roster.records import (
    Batch,
    ParseFailure,
    ReadFailure,
    convert_to_name,
    parse_record,
    unwrap_json_string,
)
from dapr_keepalive.core.text import truncate_text
from dapr_keepalive.rosters.keys import KeyPattern
from dapr_keepalive.sidecar.client import Sidecar, escape_segment

BATCH_SIZE = 500
"""This keeps a bulk request under Dapr's 4 MiB limit, even if every id has the maximum length and is escaped."""

_UNREADABLE_KEY = ParseFailure("Dapr cannot read a key with '||' in it")


class _BulkItem(msgspec.Struct, gc=False):
    key: str
    data: msgspec.Raw = msgspec.Raw(b"null")
    error: str = ""


class DaprRoster:
    advice_when_empty = ""
    origin = RosterOrigin.APP_LIST

    def __init__(self, sidecar: Sidecar, store: str, key: str, key_pattern: KeyPattern) -> None:
        if not store or not key:
            raise SettingError("KEEPALIVE_ROSTER: a Dapr roster looks like dapr://STORE/KEY")
        if key_pattern.has_type or "||" in key_pattern.text + key:
            raise SettingError(
                "KEEPALIVE_RECORD_KEY: Dapr's state API cannot read keys with {type} or '||'; "
                "for those, set KEEPALIVE_ROSTER to the store's own URL, or with the kit to kit://TYPE"
            )
        self.name = f"dapr://{store}/{key}"
        self.store = store
        self._sidecar = sidecar
        self._key = key
        self._key_pattern = key_pattern

    async def read_batches(self) -> AsyncGenerator[Batch]:
        try:
            entries = await self._read_list()
            for start in range(0, len(entries), BATCH_SIZE):
                records, ids = _split_entries(entries[start : start + BATCH_SIZE], start + 1)
                if records:
                    yield records
                if ids:
                    yield await self._read_records(ids)
        except SidecarError as error:
            raise RosterError(f"{self.name} could not be read: {error}") from error

    async def _read_list(self) -> list[msgspec.Raw]:
        path = f"state/{escape_segment(self.store)}/{escape_segment(self._key)}"
        body = await self._sidecar.call_api("GET", path, timeout=REPLY_TIMEOUT_SECONDS)
        if not body:
            raise RosterError(
                f"the key {self._key!r} was not found in the state store {self.store!r}. If another app saved it, "
                "it is under that app's keyPrefix: give this service a second component whose keyPrefix is that "
                "app's id. Do not change the app's own component, which would hide its data from it."
            )
        try:
            entries = msgspec.json.decode(body, type=list[msgspec.Raw] | str)
            return msgspec.json.decode(entries, type=list[msgspec.Raw]) if isinstance(entries, str) else entries
        except (ValueError, RecursionError) as error:
            raise RosterError(f"{self.name} must hold a JSON list of ids or records: {error}") from error

    async def _read_records(self, ids: list[str]) -> Batch:
        keys = [self._key_pattern.format_key(actor_id) for actor_id in ids]
        # One key that contains || would fail the whole request.
        records_by_key = await self._fetch_bulk([key for key in keys if "||" not in key])
        return Batch([records_by_key.get(key, _UNREADABLE_KEY) for key in keys], keys, ids)

    async def _fetch_bulk(self, keys: list[str]) -> dict[str, Any]:
        if not keys:
            return {}
        request = msgspec.json.encode({"keys": keys, "parallelism": 16})
        body = await self._sidecar.call_api(
            "POST", f"state/{escape_segment(self.store)}/bulk", request, timeout=REPLY_TIMEOUT_SECONDS
        )
        try:
            items = {item.key: item for item in msgspec.json.decode(body, type=list[_BulkItem])}
        except ValueError, RecursionError:
            # One value that is not JSON empties the whole reply. Halving the batch finds it.
            if half := len(keys) // 2:
                return await self._fetch_bulk(keys[:half]) | await self._fetch_bulk(keys[half:])
            return {keys[0]: await self._fetch_single(keys[0])}
        return {key: self._parse_item(items.get(key), key) for key in keys}

    async def _fetch_single(self, key: str) -> Any:
        """Read `key` with a plain GET, whose raw bytes distinguish a malformed value from a malformed reply."""
        reply = await self._sidecar.send_request(
            "GET", f"state/{escape_segment(self.store)}/{escape_segment(key)}", timeout=REPLY_TIMEOUT_SECONDS
        )
        if reply.status not in (200, 204):
            return ReadFailure(f"{key!r}: {self._sidecar.parse_error(reply)}")
        return parse_record(reply.body) if reply.body else None

    def _parse_item(self, item: _BulkItem | None, key: str) -> Any:
        if item and not item.error:
            return parse_record(item.data)
        problem = self._sidecar.redactor.redact_text(item.error) if item else "the reply left it out"
        return ReadFailure(truncate_text(f"{key!r}: {problem}"))


def _split_entries(entries: list[msgspec.Raw], first_number: int) -> tuple[Batch, list[str]]:
    """Return the entries that are complete records, and separately those that are ids."""
    records, numbers, ids = [], [], []
    for number, entry in enumerate(entries, start=first_number):
        if actor_id := convert_to_name(data := unwrap_json_string(parse_record(entry))):
            ids.append(actor_id)
        else:
            records.append(data)
            numbers.append(number)
    return Batch(records, numbers), ids
