"""Declares and validates the arguments that several commands take."""

from typing import Annotated

import typer

from dapr_keepalive.core.names import MAX_NAME_LENGTH, find_name_problem
from dapr_keepalive.core.text import is_utf8

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UrlOption = Annotated[str | None, typer.Option(help="The service's address, if it is not KEEPALIVE_LISTEN.")]


def validate_name(name: str | None) -> str | None:
    """Accept any name that a roster can contain."""
    if name is None:
        return None
    if not name:
        raise typer.BadParameter("it is empty")
    if not is_utf8(name):
        raise typer.BadParameter("it is not UTF-8")
    if len(name) > MAX_NAME_LENGTH:
        raise typer.BadParameter(f"it is longer than {MAX_NAME_LENGTH} characters")
    return name


def validate_names(names: list[str] | None) -> list[str] | None:
    for name in names or ():
        validate_name(name)
    return names


def validate_addressable_name(name: str | None) -> str | None:
    """Accept only a name that Dapr can address."""
    if validate_name(name) and name and (problem := find_name_problem(name)):
        raise typer.BadParameter(problem)
    return name
