"""A host's calls to one router. They also keep the router alive, because any call runs its self-heal."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import NamedTuple

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.router_protocol import SubscriberRequest, SubscriberStatus, SyncAction, SyncReply
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import BackgroundTasks, ScheduledTask
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.supervisor import SHORT_BACKOFF_SECONDS, Backoff

log = logging.getLogger("dapr_keepalive.kit")

POLL_INTERVAL_SECONDS = 1.0
CALL_TIMEOUT_SECONDS = 5.0
"""A call to a frozen host never ends, although the router moves to another."""

REPORT_DELAY_SECONDS = 3.0
MAX_REQUESTS_PER_CALL = 128

SendRequests = Callable[[Topic, list[SubscriberRequest]], Awaitable[SyncReply]]


class RouterObserver(NamedTuple):
    handle_problem_change: Callable[[], None]
    subscribe_again: Callable[[], object]


class _PendingRequest(NamedTuple):
    request: SubscriberRequest
    status: asyncio.Future[SubscriberStatus]


class RouterClient:
    """It has at most one call open, which carries every waiting request. It polls while it has any observer."""

    def __init__(self, topic: Topic, send_requests: SendRequests, tasks: BackgroundTasks) -> None:
        self.topic = topic
        self.problem = ""
        """It says why the router cannot be called, or does not receive messages."""
        self._behind: list[WorkerId] = []
        self.healed_at = -math.inf
        self._send_requests = send_requests
        self._observers: dict[str, RouterObserver] = {}
        self._needs_subscriptions = False
        self._pending: dict[tuple[str, SyncAction], _PendingRequest] = {}
        self._backoff = Backoff(POLL_INTERVAL_SECONDS / 2, SHORT_BACKOFF_SECONDS)
        self._called_at = -math.inf
        self._failing_since: float | None = None
        self._reschedule = ScheduledTask(tasks, self._get_due_time, self._call_router).reschedule

    @property
    def is_unreachable(self) -> bool:
        return bool(self.problem) and self._failing_since is not None

    @property
    def behind(self) -> list[WorkerId]:
        """It is a sample of the subscribers that are behind. With no observer, no poll would keep that current."""
        return self._behind if self._observers else []

    def add_observer(self, token: str, observer: RouterObserver) -> None:
        self._observers[token] = observer
        self._reschedule()

    def remove_observer(self, token: str) -> None:
        self._observers.pop(token, None)

    def submit_request(self, request: SubscriberRequest) -> asyncio.Future[SubscriberStatus]:
        """Send `request` until the router answers. It replaces a waiting one with the same token and action."""
        key = request.token, request.action
        status = previous.status if (previous := self._pending.get(key)) else asyncio.Future[SubscriberStatus]()
        self._pending[key] = _PendingRequest(request, status)
        self._reschedule()
        return status

    def withdraw_request(self, token: str, action: SyncAction) -> None:
        self._pending.pop((token, action), None)

    async def send_request(self, request: SubscriberRequest, timeout: float) -> SubscriberStatus | None:
        """Return None if the router has not answered within `timeout` seconds."""
        try:
            await asyncio.wait([status := self.submit_request(request)], timeout=timeout)
        finally:
            self.withdraw_request(request.token, request.action)
        return status.result() if status.done() else None

    def _get_due_time(self) -> float | None:
        if self._pending:
            return self._backoff.ready_at
        if self._observers:
            return self._backoff.ready_at if self._backoff.failure_count else self._called_at + POLL_INTERVAL_SECONDS
        return None

    async def _call_router(self) -> None:
        batch, self._called_at = dict(islice(self._pending.items(), MAX_REQUESTS_PER_CALL)), get_time()
        try:
            async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
                reply = await self._send_requests(self.topic, [each.request for each in batch.values()])
        except (KeepaliveError, TimeoutError) as error:
            self._record_failure(str(error) or f"it has not answered for {CALL_TIMEOUT_SECONDS:g} s")
            return
        self._backoff.reset()
        self._failing_since, self._behind = None, reply.behind
        self.healed_at = -math.inf if reply.healed_seconds is None else get_time() - reply.healed_seconds
        self._set_problem(reply.problem and f"the router of {self.topic.name!r} is not listening: {reply.problem}")
        for (key, sent), status in zip(batch.items(), reply.statuses, strict=True):
            if (current := self._pending.get(key)) and current.request == sent.request:
                self._pending.pop(key).status.set_result(status)
        if reply.needs_subscriptions and not self._needs_subscriptions:
            for observer in list(self._observers.values()):
                observer.subscribe_again()
        self._needs_subscriptions = reply.needs_subscriptions

    def _record_failure(self, cause: str) -> None:
        self._backoff.record_failure(get_time())
        self._failing_since = self._failing_since or self._called_at
        if get_time() - self._failing_since >= REPORT_DELAY_SECONDS:
            self._set_problem(f"the router of {self.topic.name!r} cannot be called: {cause}")

    def _set_problem(self, problem: str) -> None:
        had_problem, self.problem = bool(self.problem), problem
        if had_problem != bool(problem):
            if problem:
                log.warning("%r", problem)
            for observer in list(self._observers.values()):
                observer.handle_problem_change()
