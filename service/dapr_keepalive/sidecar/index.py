"""Defines the protocol of the kit's index, which the hosts write and the service reads."""

from zlib import crc32

from msgspec import Struct

INDEX_SHARD_COUNT = 16
"""The number of index actors for each worker type. It is part of the stored format."""

ENTER, LEAVE, IS_DELETED, IS_LISTED = "Enter", "Leave", "IsDeleted", "IsListed"
LIST, LIST_STOPPED, FIND_READER = "List", "ListStopped", "FindReader"


class StoppedWorker(Struct, frozen=True):
    id: str
    paused: bool = False
    waiting: int = 0
    failed: int = 0


class IndexEntries(Struct, frozen=True):
    ids: list[str]
    at: int
    """The time of the call, in milliseconds. Calls can arrive late, so a Leave changes no entry that is newer."""
    deleted: bool = False
    """For a Leave, whether the workers' records are about to be erased."""
    stopped: list[StoppedWorker] = []
    """For a Leave, those of the workers that stay in the index as stopped."""
    topic_hashes: dict[str, tuple[int, ...]] = {}
    """For an Enter, the topics to which each worker subscribes without a router."""


class ReaderQuery(Struct, frozen=True):
    topic_hash: int
    excluded_ids: list[str] = []


class IndexCursor(Struct, frozen=True):
    page: int = 0


class IndexPage(Struct):
    ids: list[str]
    next: IndexCursor | None


class StoppedPage(Struct):
    workers: list[StoppedWorker]
    next: IndexCursor | None


def get_index_type(actor_type: str) -> str:
    return f"{actor_type}KeepaliveIndex"


def compute_index_shard(actor_id: str) -> str:
    return str(crc32(actor_id.encode()) % INDEX_SHARD_COUNT)
