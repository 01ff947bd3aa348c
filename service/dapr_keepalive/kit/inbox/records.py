"""The values that a queue and its store exchange."""

from enum import Enum, auto

from msgspec import Struct

from dapr_keepalive.kit.inbox.keys import KeyRange, MessageKey
from dapr_keepalive.kit.messages import Message, Topic


class MessageRecord(Struct, frozen=True, omit_defaults=True):
    message: Message
    at: float
    """The time at which the message was received or, for a failed message, at which its last attempt ended."""
    error: str = ""
    attempts: int = 0


class AbsentRecord(Enum):
    HANDLED = auto()
    """It was marked as handled in the transaction that saved its handler's state."""
    MISSING = auto()
    """It was deleted, or its write failed and so it was never acknowledged, or the store has lost it."""


class InboxIndex(Struct, frozen=True):
    revision: int = 0
    waiting: tuple[KeyRange, ...] = ()
    failed: tuple[KeyRange, ...] = ()
    size: int = 0
    """The total bytes of the waiting messages."""
    since: float = 0
    """The time at which the oldest waiting message was received."""
    bare_topics: tuple[Topic, ...] = ()
    """The topics for which release 0.2.0 used separate returned topics."""


class WriteBatch(Struct, frozen=True):
    """Writing a batch is idempotent, and loses no message if only a part of it is applied."""

    puts: dict[MessageKey, MessageRecord]
    deletes: list[MessageKey]
    index: InboxIndex
