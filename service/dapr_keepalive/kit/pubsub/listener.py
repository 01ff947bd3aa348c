"""One worker's part in the host's subscriptions."""

import asyncio
import logging
import math
from collections.abc import Iterable

from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.pubsub.manager import SubscriptionManager
from dapr_keepalive.kit.pubsub.subscription import MessageReader, Subscription
from dapr_keepalive.supervisor import SHORT_BACKOFF_SECONDS, Backoff

log = logging.getLogger("dapr_keepalive.kit")

MIN_STREAM_LIFETIME_SECONDS = 5.0
"""A stream that ends sooner counts as a failed open."""

MAX_BACKOFF_SECONDS = 10.0
RESUME_UTILIZATION = 0.5

_SubscriptionKey = tuple[Topic, frozenset[tuple[str, str]]]
"""Two topics that differ only in their metadata are equal, but need separate subscriptions."""


class Listener:
    """`problem` is empty only while each of the worker's topics has an open subscription that feeds its queue."""

    def __init__(self, worker_id: WorkerId, reader: MessageReader, manager: SubscriptionManager) -> None:
        self.close_tasks: set[asyncio.Task[None]] = set()
        """They close the subscriptions that this worker was the last to leave. It receives messages until they end."""
        self._worker_id = worker_id
        self._reader = reader
        self._manager = manager
        self._keys: list[_SubscriptionKey] = []
        self._subscriptions: dict[_SubscriptionKey, Subscription] = {}
        self._is_paused = False
        self._backoff = Backoff(MAX_BACKOFF_SECONDS, SHORT_BACKOFF_SECONDS)
        self._open_error = ""
        self._opened_at = -math.inf

    @property
    def problem(self) -> str:
        if not self._list_missing_keys():
            return ""
        if self._is_paused:
            return "its inbox is full, so its subscriptions are paused until half of it is handled"
        return self._open_error or "a subscription has ended"

    @property
    def broker_problem(self) -> str:
        """It describes a fault that reopening a subscription would not repair."""
        for subscription in self._subscriptions.values():
            if problem := self._manager.get_outage(subscription.actor_type, subscription.topic.pubsub):
                return problem
        return next((each.problem for each in self._subscriptions.values() if each.problem), "")

    @property
    def reopen_due_at(self) -> float | None:
        return self._backoff.ready_at if self._list_missing_keys() and not self._should_pause() else None

    def count_stream_operations(self) -> int:
        return sum(subscription.operation_count for subscription in self._subscriptions.values())

    def set_topics(self, topics: Iterable[Topic]) -> None:
        """Leave every other subscription. This opens nothing."""
        self._keys = list(dict.fromkeys((topic, frozenset(topic.metadata.items())) for topic in topics))
        for key in self._subscriptions.keys() - set(self._keys):
            self._leave_subscription(key)

    async def open_subscriptions(self, *, ignore_backoff: bool) -> bool:
        """Return whether any subscription has opened."""
        self._is_paused = self._should_pause()
        missing_keys = self._list_missing_keys()
        if not missing_keys or self._is_paused or (get_time() < self._backoff.ready_at and not ignore_backoff):
            return False
        for key in missing_keys:
            if key not in self._subscriptions:
                self._subscriptions[key] = self._manager.add_reader(self._reader, self._worker_id.actor_type, key[0])
        errors = await asyncio.gather(*(self._subscriptions[key].open() for key in missing_keys))
        error, self._opened_at = max(errors), get_time()
        if error:
            self._backoff.record_failure(get_time())
            if error != self._open_error:
                log.warning("%r is not listening: %r", self._worker_id, error)
        self._open_error = error
        return not all(errors)

    async def wait_until_closed(self, timeout: float) -> None:
        if self.close_tasks:
            await asyncio.wait(self.close_tasks, timeout=timeout)

    def record_stream_end(self) -> None:
        if get_time() - self._opened_at > MIN_STREAM_LIFETIME_SECONDS:
            self._backoff.reset()
        elif get_time() >= self._backoff.ready_at:  # Several streams that end together count as one failure.
            self._backoff.record_failure(get_time())

    def pause_if_full(self) -> None:
        """Leaving messages unacknowledged instead would occupy the delivery slots that all workers share."""
        if self._reader.utilization >= 1:
            for key, subscription in list(self._subscriptions.items()):
                if not subscription.broker.supports_backpressure:
                    self._is_paused = True
                    self._leave_subscription(key)
                    log.warning(
                        "%r has a full inbox, so its subscription to %r is paused", self._worker_id, key[0].name
                    )

    def leave_subscriptions(self) -> None:
        for key in list(self._subscriptions):
            self._leave_subscription(key)

    def _list_missing_keys(self) -> list[_SubscriptionKey]:
        return [key for key in self._keys if key not in self._subscriptions or not self._subscriptions[key].is_open]

    def _should_pause(self) -> bool:
        return self._reader.utilization >= (RESUME_UTILIZATION if self._is_paused else 1)

    def _leave_subscription(self, key: _SubscriptionKey) -> None:
        if close_task := self._manager.remove_reader(self._reader, self._subscriptions.pop(key)):
            self.close_tasks.add(close_task)
            close_task.add_done_callback(self.close_tasks.discard)
