"""Lists, retries and discards a worker's failed messages."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from dapr_keepalive.core.errors import InboxError
from dapr_keepalive.kit.actors.protocol import KeySelection, PageRequest
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.keys import MessageKey
from dapr_keepalive.kit.inbox.queue import MessageQueue
from dapr_keepalive.kit.inbox.records import MessageRecord
from dapr_keepalive.kit.inbox.writer import InboxWriter

PAGE_SIZE = 100
PREVIEW_BYTES = 1000


class FailedMessages:
    """Each method returns the reply of the corresponding actor method."""

    def __init__(self, queue: MessageQueue, writer: InboxWriter, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._queue = queue
        self._writer = writer

    async def list_page(self, page: PageRequest) -> dict[str, Any]:
        if page.offset < 0:
            raise InboxError(f"the offset must be 0 or more, not {page.offset}")
        await self._writer.flush()
        descriptions = []
        for key in list(islice(self._queue.failed_keys, page.offset, page.offset + PAGE_SIZE)):
            if isinstance(record := await self._writer.store.read_record(key), MessageRecord):
                descriptions.append(_describe_record(key, record))
        return {"failed": len(self._queue.failed_keys), "messages": descriptions}

    async def retry_selection(self, selection: KeySelection) -> dict[str, Any]:
        """Append each to the queue while it has room. A message stays failed until it is stored or handled there."""
        queue, retried_count = self._queue, 0
        for key in await self._resolve_selection(selection):
            if queue.utilization >= 1:
                break
            if isinstance(record := await self._writer.store.read_record(key), MessageRecord):
                # An explicit retry overrides the expiration.
                attributes = {name: value for name, value in record.message.attributes.items() if name != "expiration"}
                message = replace(record.message, attributes=attributes)
                queue.add(message, len(message.data), partial(self._discard_key, key), get_time())
                retried_count += 1
        self._on_change()
        await self._writer.flush()
        return {"retried": retried_count, "failed": len(queue.failed_keys)}

    async def discard_selection(self, selection: KeySelection) -> dict[str, Any]:
        keys = await self._resolve_selection(selection)
        for key in keys:
            await self._writer.store.read_record(key)  # This finds the record's parts.
            self._discard_key(key)
        await self._writer.flush()
        return {"discarded": len(keys), "failed": len(self._queue.failed_keys)}

    def _discard_key(self, key: MessageKey) -> None:
        self._queue.discard_failed(key)
        self._on_change()

    async def _resolve_selection(self, selection: KeySelection) -> list[MessageKey]:
        await self._writer.flush()
        keys_by_name = {str(key): key for key in self._queue.failed_keys}
        if selection.keys is msgspec.UNSET:
            return list(keys_by_name.values())
        if unknown := [name for name in selection.keys if name not in keys_by_name]:
            raise InboxError(
                f"no failed message has the key {unknown[0]!r}, so nothing was changed. See KeepaliveFailed."
            )
        return [keys_by_name[name] for name in dict.fromkeys(selection.keys)]


def _describe_record(key: MessageKey, record: MessageRecord) -> dict[str, Any]:
    message = record.message
    return {
        "key": str(key),
        "id": message.id,
        "pubsub": message.topic.pubsub,
        "topic": message.topic.name,
        "content_type": message.content_type,
        "bytes": len(message.data),
        "preview": message.data[:PREVIEW_BYTES].decode(errors="replace"),
        "error": record.error,
        "attempts": record.attempts,
        "failed_at": datetime.fromtimestamp(record.at, UTC).isoformat(timespec="seconds"),
    }
