"""The actors that list the workers of a type, so that the service needs no access to the store."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from dapr.actor import Actor, ActorId, ActorInterface, actormethod
from dapr.actor.runtime.context import ActorRuntimeContext
from msgspec import Struct

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.paged_map import MapFormat, PagedMap
from dapr_keepalive.kit.actors.state import ActorStates
from dapr_keepalive.kit.actors.tombstones import Tombstones
from dapr_keepalive.kit.concurrency.locks import KeyedLocks
from dapr_keepalive.sidecar import index
from dapr_keepalive.sidecar.index import IndexCursor, IndexEntries, IndexPage, ReaderQuery, StoppedPage, StoppedWorker

PAGES_PER_LISTING = 12


class _Entry(Struct, frozen=True, array_like=True, gc=False):
    started_at: int
    topic_hashes: tuple[int, ...] = ()
    stopped: tuple[bool, int, int] | None = None
    """For a stopped worker, whether it is paused, and its counts of waiting and failed messages."""


_FORMAT = MapFormat("keepalive-index", _Entry | int, versions=(4, 9))
"""In format 4, an entry is only the `started_at` of a running worker."""


class IndexInterface(ActorInterface):
    @actormethod(name=index.ENTER)  # type: ignore[untyped-decorator]
    async def mark_running(self, entries: IndexEntries) -> None:
        raise NotImplementedError

    @actormethod(name=index.LEAVE)  # type: ignore[untyped-decorator]
    async def mark_not_running(self, entries: IndexEntries) -> None:
        raise NotImplementedError

    @actormethod(name=index.IS_DELETED)  # type: ignore[untyped-decorator]
    async def is_deleted(self, entries: IndexEntries) -> bool:
        raise NotImplementedError

    @actormethod(name=index.IS_LISTED)  # type: ignore[untyped-decorator]
    async def is_listed(self, entries: IndexEntries) -> bool:
        raise NotImplementedError

    @actormethod(name=index.FIND_READER)  # type: ignore[untyped-decorator]
    async def find_reader(self, query: ReaderQuery) -> list[str]:
        raise NotImplementedError

    @actormethod(name=index.LIST)  # type: ignore[untyped-decorator]
    async def list_running(self, cursor: IndexCursor) -> IndexPage:
        raise NotImplementedError

    @actormethod(name=index.LIST_STOPPED)  # type: ignore[untyped-decorator]
    async def list_stopped(self, cursor: IndexCursor) -> StoppedPage:
        raise NotImplementedError


class IndexActor(Actor, IndexInterface):
    """An Enter always marks its workers as running, because the index must never omit a running worker."""

    def __init__(self, states: ActorStates, locks: KeyedLocks, context: ActorRuntimeContext, actor_id: ActorId) -> None:
        super().__init__(context, actor_id)
        identity = WorkerId(context.actor_type_info.type_name, actor_id.id)
        state = states.get_state(identity)
        self._entries = PagedMap[_Entry | int](state, _FORMAT)
        self._tombstones = Tombstones(state)
        self._lock = locks.get_lock(identity)
        """Dapr's turns are not enough, because a method keeps running after Dapr has cancelled its call."""

    async def mark_running(self, entries: IndexEntries) -> None:
        async with self._open_entries():
            for actor_id in entries.ids:
                started_at = max(entries.at, self._get_start_time(actor_id))
                self._entries.put(actor_id, _Entry(started_at, entries.topic_hashes.get(actor_id, ())))

    async def mark_not_running(self, entries: IndexEntries) -> None:
        stopped_by_id = {each.id: (each.paused, each.waiting, each.failed) for each in entries.stopped}
        async with self._open_entries():
            for actor_id in entries.ids:
                if (started_at := self._get_start_time(actor_id)) > entries.at:
                    continue
                if stopped := stopped_by_id.get(actor_id):
                    self._entries.put(actor_id, _Entry(started_at, stopped=stopped))
                else:
                    self._entries.remove(actor_id)
            if entries.deleted:
                await self._entries.save()
                await self._tombstones.add(entries.ids, entries.at)

    async def is_deleted(self, entries: IndexEntries) -> bool:
        """Return whether the one worker in `entries` has been deleted since its last Start."""
        [actor_id] = entries.ids
        async with self._open_entries():
            deleted_at = await self._tombstones.find_delete_time(actor_id, now=entries.at)
            return deleted_at is not None and deleted_at >= self._get_start_time(actor_id)

    async def is_listed(self, entries: IndexEntries) -> bool:
        """Return whether the one worker in `entries` is in the index, as running or as stopped."""
        [actor_id] = entries.ids
        async with self._open_entries():
            return self._entries.get(actor_id) is not None

    async def find_reader(self, query: ReaderQuery) -> list[str]:
        """Return the id of one running worker that subscribes to the topic without a router, or no id."""
        async with self._open_entries():
            readers = (actor_id for actor_id, entry in self._iter_entries() if query.topic_hash in entry.topic_hashes)
            return next(([actor_id] for actor_id in readers if actor_id not in query.excluded_ids), [])

    async def list_running(self, cursor: IndexCursor) -> IndexPage:
        entries, next_cursor = await self._list_entries(cursor)
        ids = [actor_id for actor_id, entry in entries if not entry.stopped]
        return IndexPage(ids, next_cursor)

    async def list_stopped(self, cursor: IndexCursor) -> StoppedPage:
        entries, next_cursor = await self._list_entries(cursor)
        workers = [StoppedWorker(actor_id, *entry.stopped) for actor_id, entry in entries if entry.stopped]
        return StoppedPage(workers, next_cursor)

    @asynccontextmanager
    async def _open_entries(self) -> AsyncIterator[None]:
        """Each call checks the stored revision, because the actor may have been elsewhere since the last one."""
        async with self._lock:
            await self._entries.load()
            yield
            await self._entries.save()

    async def _list_entries(self, cursor: IndexCursor) -> tuple[list[tuple[str, _Entry]], IndexCursor | None]:
        async with self._open_entries():
            end_page = cursor.page + PAGES_PER_LISTING
            next_cursor = IndexCursor(end_page) if end_page < self._entries.page_count else None
            return list(self._iter_entries(cursor.page, end_page)), next_cursor

    def _iter_entries(self, first_page: int = 0, end_page: int | None = None) -> Iterator[tuple[str, _Entry]]:
        return ((actor_id, _upgrade_entry(each)) for actor_id, each in self._entries.iter_items(first_page, end_page))

    def _get_start_time(self, actor_id: str) -> int:
        return _upgrade_entry(self._entries.get(actor_id) or 0).started_at


def _upgrade_entry(stored: _Entry | int) -> _Entry:
    return _Entry(stored) if isinstance(stored, int) else stored
