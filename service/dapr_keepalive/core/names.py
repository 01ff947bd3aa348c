"""Decides which names Dapr can address, and which shard owns a worker."""

import re
from typing import NamedTuple
from zlib import crc32

MAX_NAME_LENGTH = 1024

# Dapr refuses all of these but `%`, which it decodes twice: `a%41` would reach the actor `aA`.
_FORBIDDEN_PATTERN = re.compile(r"[/\\#?%\x00-\x1f\x7f]|\A\.{0,2}\Z")


def find_name_problem(name: str) -> str | None:
    """Return why Dapr would reject or misroute a call to the type, id or method `name`, or None if it is valid."""
    if match := _FORBIDDEN_PATTERN.search(name):
        return f"Dapr cannot address a name with {match.group()!r} in it"
    return None


class Shard(NamedTuple):
    number: int = 0
    shard_count: int = 1

    def owns_worker(self, actor_type: str, actor_id: str) -> bool:
        """Use CRC-32, which unlike `hash` is the same on every machine and Python version."""
        return crc32(f"{actor_type}\0{actor_id}".encode()) % self.shard_count == self.number

    def __str__(self) -> str:
        return f"{self.number}/{self.shard_count}"
