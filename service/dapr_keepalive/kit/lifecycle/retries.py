"""The failures of the oldest message from one source, which is a worker's own queue or one of its routers."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from dapr_keepalive.kit.inbox.attempts import AttemptCounter
from dapr_keepalive.kit.lifecycle.outages import OutageDetector


@dataclass(slots=True)
class RetryState:
    attempts: AttemptCounter = field(default_factory=AttemptCounter)
    outages: OutageDetector = field(default_factory=OutageDetector)
    failed_key: Hashable = None
    """The last message to fail. A router offers it again until its failed copy is known to be stored."""
