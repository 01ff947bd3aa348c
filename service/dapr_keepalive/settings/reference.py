"""Formats each setting with its default and its description, for `serve --help` and for the manual's table."""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import SecretStr

from dapr_keepalive.settings.model import Settings


class SettingEntry(NamedTuple):
    name: str
    default: str
    description: str
    """The description is in Markdown."""


def iter_entries() -> Iterator[SettingEntry]:
    for name, field in Settings.model_fields.items():
        yield SettingEntry(name.upper(), _format_default(field.default), " ".join((field.description or "").split()))


def format_help() -> Iterator[str]:
    for name, default, description in iter_entries():
        yield f"{name}={default}" if default else name
        plain_text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", description).replace("`", "")
        yield from textwrap.wrap(plain_text, 78, initial_indent="    ", subsequent_indent="    ")


def format_table() -> str:
    rows = (
        f"| `{name}` | {default and f'`{default}` '}| {description} |\n"
        for name, default, description in iter_entries()
    )
    return "| Variable | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _format_default(value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if type(value) is tuple:
        return ",".join(value)
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    print(format_table(), end="")
