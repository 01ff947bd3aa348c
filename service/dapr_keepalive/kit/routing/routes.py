"""One worker's subscriptions at its routers."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

from dapr_keepalive.core.errors import UnsafeError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit.actors.record import StoredRoute
from dapr_keepalive.kit.actors.router_protocol import SubscriberRequest, SubscriberSpec, SubscriberStatus, SyncAction
from dapr_keepalive.kit.messages import Topic
from dapr_keepalive.kit.routing.client import RouterClient, RouterObserver
from dapr_keepalive.kit.routing.directory import RouterDirectory
from dapr_keepalive.kit.routing.plan import create_spec

CHANGE_TIMEOUT_SECONDS = 8.0
QUERY_TIMEOUT_SECONDS = 2.0


@dataclass(slots=True)
class _Route:
    token: str
    client: RouterClient
    spec: SubscriberSpec | None
    """It is None while the worker is stopped."""
    status: SubscriberStatus = field(default_factory=SubscriberStatus)
    answer: asyncio.Future[SubscriberStatus] | None = None
    is_overdue: bool = False

    @property
    def problem(self) -> str:
        timeout = f"the router of {self.client.topic.name!r} has not answered" if self.is_overdue else ""
        return self.status.refusal or self.client.problem or timeout


class WorkerRoutes:
    """A router keeps a subscription through any restart, so a self-heal confirms it without waiting for the answer."""

    def __init__(
        self, worker_id: WorkerId, directory: RouterDirectory, limits: tuple[int, int], on_change: Callable[[], None]
    ) -> None:
        """`limits` are the messages and the bytes that a router keeps while the worker is stopped."""
        self._worker_id = worker_id
        self._directory = directory
        self._limits = limits
        self._on_change = on_change
        self._routes: dict[str, _Route] = {}

    def __len__(self) -> int:
        return len(self._routes)

    def __contains__(self, token: str) -> bool:
        return token in self._routes

    @property
    def problem(self) -> str:
        return max((route.problem for route in self._routes.values()), default="")

    @property
    def router_healed_at(self) -> float:
        return max((route.client.healed_at for route in self._routes.values()), default=-math.inf)

    @property
    def statuses(self) -> list[SubscriberStatus]:
        """They are from the last answer of each router."""
        return [route.status for route in self._routes.values()]

    def set_routes(self, stored_routes: Iterable[StoredRoute], topics: Collection[Topic]) -> None:
        """`topics` is empty for a stopped worker, whose routers then keep its messages."""
        self.close()
        for stored in stored_routes:
            if not stored.is_removed:
                spec = create_spec(self._worker_id, stored, topics, self._limits) if topics else None
                route = self._routes[stored.token] = _Route(stored.token, self._get_client(stored), spec)
                if spec:
                    observer = RouterObserver(self._on_change, partial(self._submit_request, route))
                    route.client.add_observer(route.token, observer)
                    self._submit_request(route)

    async def refresh_statuses(self, timeout: float = QUERY_TIMEOUT_SECONDS) -> None:
        """A running worker subscribes again, which also restores a subscription that the store has lost."""
        routes = list(self._routes.values())
        answers = {self._submit_request(route): route for route in routes}
        if awaited := [answer for answer, route in answers.items() if not route.client.is_unreachable]:
            await asyncio.wait(awaited, timeout=timeout)
        for answer, route in answers.items():
            route.is_overdue = not answer.done()

    async def validate_routes(self, stored_routes: Iterable[StoredRoute], topics: Collection[Topic]) -> None:
        """Raise `UnsafeError` if a router would refuse the worker. One that does not answer can still refuse later."""

        async def validate_route(stored: StoredRoute) -> SubscriberStatus | None:
            spec = create_spec(self._worker_id, stored, topics, self._limits)
            request = SubscriberRequest(SyncAction.VALIDATE, stored.token, spec)
            return await self._get_client(stored).send_request(request, CHANGE_TIMEOUT_SECONDS)

        statuses = await asyncio.gather(*(validate_route(stored) for stored in stored_routes if not stored.is_removed))
        if refusal := next((status.refusal for status in statuses if status and status.refusal), None):
            raise UnsafeError(refusal)

    async def unsubscribe_removed(self, stored_routes: Collection[StoredRoute]) -> tuple[StoredRoute, ...]:
        """Return `stored_routes` without the removed ones whose routers have confirmed that."""

        async def is_still_needed(stored: StoredRoute) -> bool:
            if not stored.is_removed:
                return True
            (client := self._get_client(stored)).withdraw_request(stored.token, SyncAction.SUBSCRIBE)
            request = SubscriberRequest(SyncAction.UNSUBSCRIBE, stored.token)
            return await client.send_request(request, CHANGE_TIMEOUT_SECONDS) is None

        if not any(stored.is_removed for stored in stored_routes):
            return tuple(stored_routes)
        return tuple(compress(stored_routes, await asyncio.gather(*map(is_still_needed, stored_routes))))

    def close(self) -> None:
        while self._routes:
            token, route = self._routes.popitem()
            route.client.remove_observer(token)
            route.client.withdraw_request(token, SyncAction.SUBSCRIBE if route.spec else SyncAction.QUERY)

    def _get_client(self, stored: StoredRoute) -> RouterClient:
        return self._directory.get_client(Topic(stored.pubsub, stored.name))

    def _submit_request(self, route: _Route) -> asyncio.Future[SubscriberStatus]:
        action = SyncAction.SUBSCRIBE if route.spec else SyncAction.QUERY
        answer = route.client.submit_request(SubscriberRequest(action, route.token, route.spec))
        if answer is not route.answer:
            route.answer = answer
            answer.add_done_callback(partial(self._record_answer, route))
        return answer

    def _record_answer(self, route: _Route, answer: asyncio.Future[SubscriberStatus]) -> None:
        route.status, route.is_overdue = answer.result(), False
        self._on_change()
