"""The work of a router's turns: it matches the messages in its queue, and answers its subscribers' requests."""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.actors.router_protocol import (
    RoutedMessage,
    SubscriberRequest,
    SubscriberStatus,
    SyncAction,
    SyncReply,
    SyncRequest,
)
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.digests import compute_digest
from dapr_keepalive.kit.inbox.keys import MessageKey
from dapr_keepalive.kit.inbox.queue import PERSIST_DELAY_SECONDS, QueueEntry
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.lifecycle.state import LifecycleState
from dapr_keepalive.kit.lifecycle.turn import MAX_SECONDS
from dapr_keepalive.kit.router.conflicts import ConflictDetector
from dapr_keepalive.kit.router.journal_store import JournalStore
from dapr_keepalive.kit.router.session import RouterSession
from dapr_keepalive.kit.router.table import SubscriberTable

log = logging.getLogger("dapr_keepalive.kit")

SERIAL_PERSIST_DELAY_SECONDS = 0.02
"""On a broker that delivers serially, every subscriber waits while the router waits for one."""

CLAIM_DELAY_SECONDS = 2.0
"""After a stall a sidecar may use its old placement table for this long, while another host has the router."""

RESTORE_SECONDS = 10.0
"""After it has lost its table, a router routes nothing for this long, while its running subscribers return."""

LATE_REQUEST_SECONDS = 120.0
"""For this long after a token has unsubscribed, a request to subscribe it is refused."""
MAX_UNSUBSCRIBED_TOKENS = 100_000


class RouterEngine:
    """It lasts as long as the router's controller. Its other methods require a block of `open_state`."""

    def __init__(self, controller: WorkerController, worker_types: Collection[str]) -> None:
        """`worker_types` are the types that this host has, apart from the routers."""
        self.table = SubscriberTable(controller.actor_state)
        self.unmatched_count = 0
        self._controller = controller
        self._worker_types = worker_types
        self._conflicts = ConflictDetector(controller.host)
        self._session: RouterSession | None = None
        self._generation: int | None = None
        """The controller's generation at which the table and the session were last verified."""
        self._lock = asyncio.Lock()
        self._restore_ends_at = -math.inf
        self._unsubscribe_times: OrderedDict[str, float] = OrderedDict()

    @property
    def is_restoring(self) -> bool:
        return get_time() < self._restore_ends_at

    @property
    def is_unused(self) -> bool:
        return not self.table.subscribers and not self.is_restoring

    @asynccontextmanager
    async def open_state(self) -> AsyncIterator[None]:
        """Dapr's turns are not enough, because a method keeps running after Dapr has cancelled its call."""
        async with self._lock:
            try:
                await self.load_state()
                yield
            except BaseException:
                self._generation = None
                self._controller.invalidate_ownership()
                raise

    async def load_state(self) -> None:
        """Read whatever another host may have changed, and save the changes that the session has made to the table."""
        controller, generation = self._controller, self._controller.generation
        if generation != self._generation:
            is_table_new = await self.table.load()
            if self._session and (is_table_new or not await self._session.verify_journal(generation)):
                await self._close_session()
            if is_table_new and controller.is_recorded_running and not self.table.is_stored:
                log.error(
                    "the store has lost the subscribers of %r, so they must subscribe again", controller.worker_id
                )
                self._restore_ends_at = get_time() + RESTORE_SECONDS
            self._generation = generation
        if not self._session and controller.state is LifecycleState.RUNNING and not self.is_restoring:
            self._session = await self._open_session(generation)
        await self._save_table()

    async def route_messages(self) -> None:
        controller, session = self._controller, self._session
        message_count, deadline = 0, get_time() + MAX_SECONDS
        while (entry := controller.queue.head) and get_time() < deadline:
            if not session or session.log.is_full or not session.can_deliver:
                controller.queue_retries.attempts.postpone_attempt(entry.key, get_time())
                break
            if entry.message:
                self._route_entry(session, entry)
                message_count += 1
            else:
                await controller.writer.read_ahead()
        if session:
            session.finish_turn(message_count)
        controller.reschedule_tasks()

    async def apply_requests(self, sync: SyncRequest) -> list[str]:
        """Return the refusal of each request, which is empty if it was applied."""
        refusals = [await self._apply_request(sync, request) for request in sync.requests]
        await self._save_table()
        return [each and f"the router of {sync.topic.name!r} refuses this worker: {each}" for each in refusals]

    def create_reply(self, sync: SyncRequest, refusals: list[str], start_error: str) -> SyncReply:
        """Raises `SidecarError` if the actor may have moved, because another host might not have the subscriptions."""
        statuses = [
            self._get_status(each.token, refusal) for each, refusal in zip(sync.requests, refusals, strict=True)
        ]
        if self.is_restoring:
            return SyncReply(statuses, "the store has lost its subscribers", [], needs_subscriptions=True)
        if start_error or self.is_unused:
            return SyncReply(statuses, start_error, [])
        if not self._session or self._session.is_closed:
            raise SidecarError("the router may have moved during this call")
        self._conflicts.check_if_due(sync.topic, self._list_actor_types())
        problem = self._controller.problem or self._session.problem or self._conflicts.problem
        healed_at = self._controller.unreported.healed_at
        healed_seconds = None if healed_at is None else get_time() - healed_at
        return SyncReply(statuses, problem, self._session.sample_behind_subscribers(), healed_seconds=healed_seconds)

    async def erase_state(self) -> None:
        await self._close_session()
        self._generation = None
        await JournalStore(self._controller.actor_state).erase_segments()
        await self.table.load()
        await self.table.erase()

    async def _open_session(self, generation: int) -> RouterSession:
        """The table is loaded after the claim, so it has every change that a previous host has confirmed."""
        controller = self._controller
        if controller.host.stall_detector.has_stalled_since(get_time() - CLAIM_DELAY_SECONDS):
            raise SidecarError("this host has just stalled, so the router may have moved")
        broker = await controller.host.subscriptions.catalog.find_broker(next(iter(controller.topics)).pubsub)
        delay_seconds = SERIAL_PERSIST_DELAY_SECONDS if broker and broker.delivers_serially else PERSIST_DELAY_SECONDS
        await (store := JournalStore(controller.actor_state)).claim_journal()
        await self.table.load()
        session = RouterSession(controller, store, self.table.subscribers, delay_seconds)
        await session.load_journal(generation)
        return session

    def _route_entry(self, session: RouterSession, entry: QueueEntry) -> None:
        assert entry.message is not None
        digest = entry.digest or compute_digest(entry.message)
        release = partial(self._release_entry, entry.key, digest)
        if tokens := self.table.matcher.find_subscribers(entry.message):
            self._controller.metrics.count_outcome("routed")
            self._controller.queue.take_head()
            session.append_message(RoutedMessage(entry.message, digest, entry.received_at), tokens, release)
        else:
            self.unmatched_count += 1
            self._controller.metrics.count_outcome("unmatched")
            release()

    def _release_entry(self, key: MessageKey, digest: bytes | None) -> None:
        controller = self._controller
        controller.queue.mark_handled(key)
        if digest:
            controller.deduplicator.add_recent(digest)
        controller.reschedule_tasks()

    async def _apply_request(self, sync: SyncRequest, request: SubscriberRequest) -> str:
        token, spec = request.token, request.spec
        if request.action is SyncAction.UNSUBSCRIBE:
            self._remove_subscriber(token)
            self._record_unsubscribe(token)
        elif spec and get_time() < self._unsubscribe_times.get(token, -math.inf) + LATE_REQUEST_SECONDS:
            return "it has just unsubscribed"
        elif spec and (refusal := self.table.find_refusal(token, spec)):
            return refusal
        elif spec and request.action is SyncAction.SUBSCRIBE:
            subscriber = self.table.put_subscriber(token, spec)
            if self._session:
                self._session.handle_subscribe(subscriber, sync.host)
        elif spec and not self.table.subscribers:
            actor_types = self._list_actor_types() | {spec.worker_id.actor_type}
            return await self._conflicts.find_conflict(sync.topic, actor_types, excluded=spec.worker_id)
        return ""

    def _remove_subscriber(self, token: str) -> None:
        if self._session:
            self._session.discard_backlog(token)
        self.table.remove_subscriber(token)

    def _record_unsubscribe(self, token: str) -> None:
        times, now = self._unsubscribe_times, get_time()
        times.setdefault(token, now)
        while len(times) > MAX_UNSUBSCRIBED_TOKENS or next(iter(times.values()), now) < now - LATE_REQUEST_SECONDS:
            times.popitem(last=False)

    async def _save_table(self) -> None:
        """A write that lands after another host has loaded the table must not be confirmed to a subscriber."""
        if session := self._session:
            while session.unsubscribed_tokens:
                self._remove_subscriber(session.unsubscribed_tokens.pop())
            while session.changed_tokens:
                if subscriber := self.table.subscribers.get(session.changed_tokens.pop()):
                    self.table.mark_changed(subscriber)
        if self.table.is_dirty:
            await self.table.save()
            if session:
                await session.check_claim()

    def _get_status(self, token: str, refusal: str) -> SubscriberStatus:
        """A message that waits for the router itself may be any subscriber's."""
        waiting_seconds = self._controller.queue.get_waiting_seconds(now := get_time())
        if backlog := self._session.log.backlogs.get(token) if self._session else None:
            waiting_seconds = max(waiting_seconds, now - backlog.entries[0].received_at)
        dropped_count = subscriber.dropped_count if (subscriber := self.table.subscribers.get(token)) else 0
        waiting_count = len(backlog.entries) if backlog else 0
        return SubscriberStatus(
            refusal, waiting_count, waiting_seconds, dropped_count, self.table.is_only_subscriber(token)
        )

    def _list_actor_types(self) -> set[str]:
        return {*self._worker_types, *self.table.counts_by_type}

    async def _close_session(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()
            self._controller.queue.return_taken()
