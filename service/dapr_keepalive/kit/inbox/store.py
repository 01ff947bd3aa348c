"""The layout of a worker's inbox in its actor's state."""

import msgspec
from msgspec.structs import replace

from dapr_keepalive.kit.actors.operations import KeyValueState, decode_value
from dapr_keepalive.kit.inbox.keys import MessageKey
from dapr_keepalive.kit.inbox.records import AbsentRecord, InboxIndex, MessageRecord, WriteBatch
from dapr_keepalive.kit.inbox.term_store import TermStore

ROOT_KEY = "keepalive-inbox"
VERSION = 2


class InboxStore(TermStore[InboxIndex]):
    """Each message is one blob, which has a line of JSON and then the message's data."""

    def __init__(self, state: KeyValueState) -> None:
        super().__init__(state, ROOT_KEY, VERSION, InboxIndex())

    async def write_batch(self, batch: WriteBatch) -> None:
        """Raises `SupersededError` if the index must be loaded first."""
        puts = {key: _encode_record(record) for key, record in batch.puts.items()}
        await self.write_blobs(puts, batch.deletes, replace(batch.index, bare_topics=self.index.bare_topics))

    async def read_record(self, key: MessageKey) -> MessageRecord | AbsentRecord:
        if isinstance(content := await self.read_blob(key), AbsentRecord):
            return content
        header, _, data = content.partition(b"\n")
        record = decode_value(self.get_blob_key(key), header, MessageRecord)
        return replace(record, message=replace(record.message, data=data))


def _encode_record(record: MessageRecord) -> bytes:
    header = msgspec.json.encode(replace(record, message=replace(record.message, data=b"")))
    return header + b"\n" + record.message.data
