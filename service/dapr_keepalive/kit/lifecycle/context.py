"""What the controllers on one host share."""

import asyncio
import secrets
import socket
from collections import defaultdict
from typing import NamedTuple
from weakref import WeakValueDictionary

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.client import ActorApiClient
from dapr_keepalive.kit.actors.index_client import IndexClient
from dapr_keepalive.kit.actors.state import ActorStates
from dapr_keepalive.kit.concurrency.limiter import ConcurrencyLimiter
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks
from dapr_keepalive.kit.inbox.digests import RecentDigests
from dapr_keepalive.kit.lifecycle.stalls import StallDetector
from dapr_keepalive.kit.lifecycle.turn_lock import TurnLock
from dapr_keepalive.kit.pubsub.brokers import BrokerCatalog
from dapr_keepalive.kit.pubsub.manager import SubscriptionManager
from dapr_keepalive.kit.routing.directory import RouterDirectory
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.streams import StreamClient


class WorkerLimits(NamedTuple):
    """The class attributes of `Worker` that have the same names."""

    max_attempts: int
    max_inbox_messages: int
    max_inbox_bytes: int
    max_failed_messages: int
    handler_timeout: float | None


class HostContext:
    def __init__(self, sidecar: Sidecar, streams: StreamClient, catalog: BrokerCatalog) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.sidecar = sidecar
        self.streams = streams
        self.is_connected = asyncio.Event()
        self.is_shutting_down = False
        self.tasks = BackgroundTasks()
        self.states = ActorStates(ActorApiClient(sidecar))
        self.index = IndexClient(self.states.client)
        self.routers = RouterDirectory(sidecar, self.index, self.name, self.tasks)
        self.subscriptions = SubscriptionManager(sidecar, streams, catalog, self.tasks)
        self.stall_detector = StallDetector(sidecar)
        self.recent_digests: defaultdict[str, RecentDigests] = defaultdict(RecentDigests)
        """Each actor type has its own, so that the copies of a fan-out do not evict their router's digests."""
        self.delivery_limiter = ConcurrencyLimiter(max_concurrency=1, max_hold_seconds=0.02)
        """Under load, messages accumulate while calls wait here, so that each call handles more of them."""
        self.verification_limiter = ConcurrencyLimiter(max_concurrency=32, max_hold_seconds=1)
        """A rebalance invalidates many controllers at once, and their calls must not delay deliveries."""
        self.dead_letter_slots = asyncio.Semaphore(64)
        """A turn waits for a slot before it copies a message to the dead topic in the background."""
        self.turn_locks: WeakValueDictionary[WorkerId, TurnLock] = WeakValueDictionary()
        """A handler can outlive its controller, and shares the actor object with the next controller's handlers."""
        self.suspect_lock = asyncio.Lock()
        """It is held while a message runs that is suspected of crashing its host."""
