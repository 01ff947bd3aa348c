"""The operations of a state transaction, and the interface of the state that they apply to."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from dapr_keepalive.core.errors import StoredDataError

Operation = tuple[str, bytes | None]
"""A key and its new value in JSON. A value of None deletes the key."""


class KeyValueState(Protocol):
    """One actor's state. A transaction that fails may have been applied, in whole or in part."""

    async def get(self, key: str, *, is_expected: bool = False) -> bytes: ...

    async def transact(self, operations: Sequence[Operation]) -> None: ...


def create_upsert(key: str, value: Any) -> Operation:
    return key, msgspec.json.encode(value)


def decode_value[T](key: str, value: bytes, value_type: type[T]) -> T:
    try:
        return msgspec.json.decode(value, type=value_type)
    except ValueError as error:
        raise StoredDataError(f"the actor's state under {key!r} is not in the kit's format: {error}") from error


async def read_value[T](state: KeyValueState, key: str, value_type: type[T], *, is_expected: bool = False) -> T | None:
    """Return None if `key` does not exist."""
    value = await state.get(key, is_expected=is_expected)
    return decode_value(key, value, value_type) if value else None


def check_format_version(key: str, stored_version: int, *supported_versions: int) -> None:
    if stored_version not in supported_versions:
        raise StoredDataError(f"{key!r} has format {stored_version}, which this kit cannot read: upgrade the kit")
