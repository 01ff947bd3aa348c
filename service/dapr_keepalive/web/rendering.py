"""Renders the templates. Every value is escaped, so users' text stays text."""

from typing import Any
from urllib.parse import urlencode

import jinja2

from dapr_keepalive import __version__
from dapr_keepalive.core import advice
from dapr_keepalive.core.model import Reason, State
from dapr_keepalive.core.names import find_name_problem
from dapr_keepalive.core.status.descriptions import describe_incident, describe_trigger
from dapr_keepalive.core.text import encode_json, escape_unprintable, format_count, format_duration, format_json
from dapr_keepalive.sidecar.client import escape_segment


def render_template(name: str, **context: Any) -> str:
    return _ENVIRONMENT.get_template(name).render(**context)


def _build_link(path: str, **parameters: object) -> str:
    """Return a relative link without the empty `parameters`. Every page is at the top level, so a prefix is kept."""
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path


def _build_path(prefix: str, *names: str) -> str | None:
    """Return None for a name that Dapr cannot address. A browser would resolve `..` to another route."""
    if any(map(find_name_problem, names)):
        return None
    return "/".join((prefix, *map(escape_segment, names)))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("dapr_keepalive.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    # Invisible and direction-changing characters are escaped.
    finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
)
_ENVIRONMENT.filters.update(
    format_duration=format_duration,
    format_count=format_count,
    format_number="{:,}".format,
    format_json=format_json,
    encode_json=encode_json,
    describe_incident=describe_incident,
    describe_trigger=describe_trigger,
)
_ENVIRONMENT.globals.update(
    states=list(State),
    reasons=list(Reason),
    advice=advice.ADVICE,
    behind_advice=advice.BEHIND_ADVICE,
    failed_messages_advice=advice.FAILED_MESSAGES_ADVICE,
    version=__version__,
    build_link=_build_link,
    build_path=_build_path,
)
