"""Parses Dapr release versions."""

import re
from typing import NamedTuple


class DaprVersion(NamedTuple):
    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


OLDEST_SUPPORTED = DaprVersion(1, 17, 0)
DEFAULT_VERSION = DaprVersion(1, 19, 3)
"""This version is assumed if the sidecar reports no release version."""

FIRST_TO_END_RETRIES_ON_REDIS = DaprVersion(1, 18, 5)
"""Earlier versions ignore a delivery's deadline, so they retry on a closed stream for ever."""


def parse_version(text: str) -> DaprVersion | None:
    """Return None for a version that is not a release's, such as `edge`."""
    match = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", text)
    return DaprVersion(*map(int, match.groups())) if match else None
