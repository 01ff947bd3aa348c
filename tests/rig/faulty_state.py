"""One actor's state in memory, with the strictest limits of Dapr's stores, and with writes that fail on request."""

from dapr_keepalive.core.errors import SidecarError

MAX_VALUE_BYTES, MAX_OPERATIONS, MAX_TRANSACTION_BYTES = 400_000, 100, 2_000_000
"""These are DynamoDB's and Cosmos DB's."""

WRITE_FAULTS = ("refused", "reply lost")


class FaultyState:
    """`write_faults` apply to the next transactions. It has no fence."""

    def __init__(self):
        self.values = {}
        self.write_faults = []
        self.written_byte_count = 0

    async def get(self, key, *, is_expected=False):
        return self.values.get(key, b"")

    async def transact(self, operations):
        sizes = [len(value or b"") for _, value in operations]
        assert 0 < len(sizes) <= MAX_OPERATIONS and sum(sizes) <= MAX_TRANSACTION_BYTES
        assert max(sizes) <= MAX_VALUE_BYTES and len(dict(operations)) == len(operations)
        fault = self.write_faults.pop(0) if self.write_faults else None
        if fault != "refused":
            self.written_byte_count += sum(sizes)
            self.values = {key: value for key, value in (self.values | dict(operations)).items() if value is not None}
        if fault:
            raise SidecarError(fault)

    commit = transact

    def invalidate_fence(self):
        pass

    async def load_fence(self):
        pass
