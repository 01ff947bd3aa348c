"""Reads every page of the kit's index for one actor type."""

import asyncio
from collections.abc import AsyncIterator

import msgspec

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.core.ports import REPLY_TIMEOUT_SECONDS
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.index import INDEX_SHARD_COUNT, IndexCursor, IndexPage, StoppedPage, get_index_type
from dapr_keepalive.sidecar.kit_calls import ActorCallError, call_kit_method


async def iter_index_pages[Page: (IndexPage, StoppedPage)](
    sidecar: Sidecar, actor_type: str, method: str, page_type: type[Page]
) -> AsyncIterator[Page]:
    """Call `method` on all the index actors concurrently. Raise `ActorCallError` if any call fails."""

    async def fetch_page(shard: int, cursor: IndexCursor) -> Page | ActorCallError:
        actor, body = WorkerId(get_index_type(actor_type), str(shard)), msgspec.json.encode(cursor)
        try:
            return await call_kit_method(sidecar, actor, method, body, page_type, timeout=REPLY_TIMEOUT_SECONDS)
        except ActorCallError as error:  # The original would keep the reply in memory through its traceback.
            return ActorCallError(actor, error.reason, error.detail)

    cursors = dict.fromkeys(range(INDEX_SHARD_COUNT), IndexCursor())
    while cursors:
        # Every call runs to its end, because cancelling one can break Dapr's turn lock.
        pages = await asyncio.gather(*(fetch_page(shard, cursor) for shard, cursor in cursors.items()))
        for shard, page in zip(list(cursors), pages, strict=True):
            if isinstance(page, ActorCallError):
                raise page
            yield page
            if page.next:
                cursors[shard] = page.next
            else:
                del cursors[shard]
