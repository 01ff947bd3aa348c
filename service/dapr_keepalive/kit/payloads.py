"""Converts between a message's data and Python values, which include dataclasses and Pydantic models."""

from functools import lru_cache
from typing import Any

import msgspec
from pydantic import TypeAdapter

JSON, BYTES = "application/json", "application/octet-stream"


def encode_payload(value: Any) -> tuple[bytes, str]:
    """Return the data and the content type with which to publish `value`."""
    if isinstance(value, bytes):
        return value, BYTES
    encodable = _encode_model(value) if _is_pydantic(type(value)) else value
    return msgspec.json.encode(encodable, enc_hook=_encode_model), JSON


def decode_payload(data: bytes, value_type: Any) -> Any:
    """Raises `ValueError` unless `data` is JSON that fits `value_type`."""
    if _is_pydantic(value_type):
        return _get_adapter(value_type).validate_json(data)
    return msgspec.json.decode(data, type=value_type, dec_hook=_decode_model)


def _is_pydantic(value_type: object) -> bool:
    return hasattr(value_type, "__pydantic_validator__")


def _encode_model(value: object) -> msgspec.Raw:
    value_type: Any = type(value)
    if not _is_pydantic(value_type):
        raise TypeError(f"a value of the type {value_type.__name__} cannot be published as JSON")
    return msgspec.Raw(_get_adapter(value_type).dump_json(value, by_alias=True))


def _decode_model(value_type: type, value: object) -> object:
    return _get_adapter(value_type).validate_json(msgspec.json.encode(value))


@lru_cache(maxsize=256)
def _get_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)
