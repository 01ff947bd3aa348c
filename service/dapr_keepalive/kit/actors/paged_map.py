"""A map in an actor's state, stored in pages, so that a change costs the same however large the map is."""

import asyncio
import secrets
from collections.abc import Iterator
from itertools import batched, count
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from dapr_keepalive.kit.actors.client import MAX_PORTABLE_OPERATIONS
from dapr_keepalive.kit.actors.operations import check_format_version, create_upsert, read_value
from dapr_keepalive.kit.actors.state import ActorState

PAGE_CHARACTERS = 24_000
"""A page takes new keys up to this size. At twice this size, and with every character escaped, it is under 400 KB."""

_CONCURRENT_READS = 32
_ESCAPE_PREFIX = "/"
"""MongoDB reads a string that begins with `$` as a field path. No key may begin with this prefix."""


class MapFormat(NamedTuple):
    root_key: str
    value_type: Any
    versions: tuple[int, ...]
    """Every version that can be read. The last one is written."""


class _MapRoot(Struct):
    version: int
    pages: int = 0
    revision: str = ""


class PagedMap[V]:
    """A key never moves to an earlier page, so a listing of the pages in order omits no key that stays in the map.

    Call `load` first, and again after a failed `save` or whenever the actor may have been elsewhere. Calls must not
    overlap.
    """

    def __init__(self, state: ActorState, map_format: MapFormat) -> None:
        self._state = state
        self._format = map_format
        self._root: _MapRoot | None = None
        """It is None while the pages in memory may differ from the stored ones in any way that is not dirty."""
        self._pages: list[dict[str, V]] = []
        self._page_sizes: list[int] = []
        self._page_index_by_key: dict[str, int] = {}
        self._dirty_indexes: set[int] = set()

    def __len__(self) -> int:
        return len(self._page_index_by_key)

    @property
    def page_count(self) -> int:
        return len(self._pages)

    @property
    def is_dirty(self) -> bool:
        return bool(self._dirty_indexes)

    def get(self, key: str) -> V | None:
        return None if (index := self._page_index_by_key.get(key)) is None else self._pages[index][key]

    def iter_items(self, first_page: int = 0, end_page: int | None = None) -> Iterator[tuple[str, V]]:
        return (item for page in self._pages[first_page:end_page] for item in page.items())

    def put(self, key: str, value: V) -> None:
        if self.get(key) == value:
            return
        index, size = self._page_index_by_key.get(key), _count_characters(key, value)
        self.remove(key)
        if index is None or self._page_sizes[index] + size > 2 * PAGE_CHARACTERS:
            index = self._find_page_with_room(first_index=0 if index is None else index + 1)
        self._pages[index][key], self._page_index_by_key[key] = value, index
        self._page_sizes[index] += size
        self._dirty_indexes.add(index)

    def remove(self, key: str) -> None:
        if (index := self._page_index_by_key.pop(key, None)) is not None:
            self._page_sizes[index] -= _count_characters(key, self._pages[index].pop(key))
            self._dirty_indexes.add(index)

    async def load(self) -> bool:
        """Return whether the pages were read, because those in memory were out of date."""
        if await self._read_root() == self._root:
            return False
        self._root = None
        self._state.invalidate_fence()
        await self._state.load_fence()
        root, pages, index_by_key = await self._read_root(), list[dict[str, V]](), dict[str, int]()
        # After a failed save or a late write, a key may be on two pages. The next save removes the later copy.
        for index, page in enumerate(stored_pages := await self._read_pages(root.pages)):
            pages.append({key: page[key] for key in page if index_by_key.setdefault(key, index) == index})
        self._root, self._pages, self._page_index_by_key = root, pages, index_by_key
        self._dirty_indexes = {index for index, page in enumerate(pages) if len(page) < len(stored_pages[index])}
        self._page_sizes = [sum(_count_characters(*item) for item in page.items()) for page in pages]
        return True

    async def save(self) -> None:
        """Later pages are written first, so that a failure cannot lose a key that has moved."""
        root, self._root = self._root, None
        while self._dirty_indexes:
            self._dirty_indexes.remove(index := max(self._dirty_indexes))
            # A page is a list of pairs, because some stores restrict the keys of an object.
            pairs = [(_escape_key(key), value) for key, value in self._pages[index].items()]
            page_count = max(root.pages if root else 0, index + 1)
            root = _MapRoot(self._format.versions[-1], page_count, secrets.token_hex(8))
            await self._state.commit(
                [create_upsert(self._format.root_key, root), create_upsert(self._get_page_key(index), pairs)]
            )
        self._root = root

    async def erase(self) -> None:
        self._root = None
        keys = [*map(self._get_page_key, range(len(self._pages))), self._format.root_key]
        for batch in batched(reversed(keys), MAX_PORTABLE_OPERATIONS, strict=False):
            await self._state.transact([(key, None) for key in batch])

    def _find_page_with_room(self, first_index: int) -> int:
        indexes = range(len(self._pages) - 1, first_index - 1, -1)  # The last page usually has room.
        index = next((each for each in indexes if self._page_sizes[each] < PAGE_CHARACTERS), len(self._pages))
        if index == len(self._pages):
            self._pages.append({})
            self._page_sizes.append(0)
        return index

    async def _read_root(self) -> _MapRoot:
        key, versions = self._format.root_key, self._format.versions
        root = await read_value(self._state, key, _MapRoot) or _MapRoot(versions[-1])
        check_format_version(key, root.version, *versions)
        return root

    async def _read_pages(self, page_count: int) -> list[dict[str, V]]:
        pages: list[dict[str, V]] = []
        for indexes in batched(range(page_count), _CONCURRENT_READS, strict=False):
            batch = await asyncio.gather(*(self._read_page(index, is_expected=True) for index in indexes))
            pages += (page or {} for page in batch)
        for index in count(page_count):  # A late write can restore an older root, whose count is too low.
            if (page := await self._read_page(index, is_expected=False)) is None:
                break
            pages.append(page)
        return pages

    async def _read_page(self, index: int, *, is_expected: bool) -> dict[str, V] | None:
        page_type = list[tuple[str, self._format.value_type]]  # type: ignore[name-defined]
        pairs = await read_value(self._state, self._get_page_key(index), page_type, is_expected=is_expected)
        return None if pairs is None else {key.removeprefix(_ESCAPE_PREFIX): value for key, value in pairs}

    def _get_page_key(self, index: int) -> str:
        return f"{self._format.root_key}-{index}"


def _escape_key(key: str) -> str:
    return _ESCAPE_PREFIX + key if key.startswith("$") else key


def _count_characters(key: str, value: object) -> int:
    return len(key) + len(msgspec.json.encode(value)) + len('["",],')
