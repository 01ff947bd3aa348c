"""A host's calls to the index. The index may list a stopped worker as running, but never the reverse."""

import asyncio
import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from itertools import batched
from typing import Any

import msgspec

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.client import ActorApiClient
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.sidecar import index
from dapr_keepalive.sidecar.index import IndexEntries, ReaderQuery, StoppedWorker, compute_index_shard, get_index_type
from dapr_keepalive.supervisor import Supervisor

log = logging.getLogger("dapr_keepalive.kit")

REPAIR_INTERVAL_SECONDS = 60.0
MAX_INDEXED_TOPICS = 1000
_MAX_IDS_PER_CALL = 100
_ALL_SHARDS = tuple(map(str, range(index.INDEX_SHARD_COUNT)))


def compute_topic_hash(topic: Topic) -> int:
    """The hash has 48 bits, because Dapr rounds a larger number when it stores a value."""
    return int.from_bytes(hashlib.blake2b(msgspec.json.encode([*topic]), digest_size=6).digest())


class IndexClient:
    """Its methods raise `SidecarError`, unless they say otherwise."""

    def __init__(self, client: ActorApiClient) -> None:
        self._client = client

    async def mark_running(self, worker_id: WorkerId, topics: Iterable[Topic]) -> None:
        """Call this before the record says running."""
        await self._call_for_worker(index.ENTER, worker_id, topic_hashes={worker_id.id: _hash_direct_topics(topics)})

    async def mark_stopped(self, worker_id: WorkerId, stopped: StoppedWorker | None) -> None:
        """Call this after the record says stopped. A failure is only logged, because the next Touch tries again.

        If `stopped` is None, the worker is removed from the index.
        """
        try:
            await self._call_for_worker(index.LEAVE, worker_id, stopped=[stopped] if stopped else [])
        except SidecarError as error:
            log.warning("%r is stopped, but the index cannot be updated: %r", worker_id, str(error))

    async def add_tombstone(self, worker_id: WorkerId) -> None:
        """Call this before the record is erased."""
        await self._call_for_worker(index.LEAVE, worker_id, deleted=True)

    async def is_deleted(self, worker_id: WorkerId) -> bool:
        return msgspec.json.decode(await self._call_for_worker(index.IS_DELETED, worker_id), type=bool)

    async def is_listed(self, worker_id: WorkerId) -> bool:
        return msgspec.json.decode(await self._call_for_worker(index.IS_LISTED, worker_id), type=bool)

    async def find_reader(
        self, actor_type: str, topic: Topic, excluded_ids: Iterable[str] = (), shards: Iterable[str] = _ALL_SHARDS
    ) -> WorkerId | None:
        """Return a running worker of `actor_type` that subscribes to `topic` without a router."""
        query = ReaderQuery(compute_topic_hash(topic), list(excluded_ids))
        for shard in shards:
            reply = await self._call_index(index.FIND_READER, actor_type, shard, query)
            if ids := msgspec.json.decode(reply, type=list[str]):
                return WorkerId(actor_type, ids[0])
        return None

    async def repair_periodically(self, get_running_workers: Callable[[], Mapping[WorkerId, Iterable[Topic]]]) -> None:
        """Add this host's running workers at intervals, which restores entries that the store has lost."""

        async def repair_index() -> AsyncGenerator[None]:
            while True:
                await asyncio.sleep(REPAIR_INTERVAL_SECONDS)
                entries_by_shard = defaultdict(list)
                for worker_id, topics in get_running_workers().items():
                    entries_by_shard[worker_id.actor_type, compute_index_shard(worker_id.id)].append(
                        (worker_id.id, topics)
                    )
                for (actor_type, shard), entries in entries_by_shard.items():
                    for batch in batched(entries, _MAX_IDS_PER_CALL, strict=False):
                        hashes = {actor_id: _hash_direct_topics(topics) for actor_id, topics in batch}
                        request = IndexEntries(list(hashes), at=0, topic_hashes=hashes)
                        await self._call_index(index.ENTER, actor_type, shard, request)
                yield

        def log_problem(problem: str | None) -> None:
            if problem:
                log.warning("cannot check that this host's workers are in the index: %r", problem)

        await Supervisor("index", repair_index, log_problem).run()

    async def _call_for_worker(self, method: str, worker_id: WorkerId, **fields: Any) -> bytes:
        entries = IndexEntries([worker_id.id], time.time_ns() // 1_000_000, **fields)
        return await self._call_index(method, worker_id.actor_type, compute_index_shard(worker_id.id), entries)

    async def _call_index(self, method: str, actor_type: str, shard: str, request: object) -> bytes:
        path = get_index_type(actor_type), shard, "method", method
        return await self._client.send_request("POST", msgspec.json.encode(request), *path)


def _hash_direct_topics(topics: Iterable[Topic]) -> tuple[int, ...]:
    return tuple(sorted({compute_topic_hash(topic) for topic in topics if not topic.fanout})[:MAX_INDEXED_TOPICS])
