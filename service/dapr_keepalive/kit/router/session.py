"""A router's log and deliveries, from one load of its state until another host may have changed that."""

import math
import random
from collections.abc import Callable
from contextlib import suppress

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.core.model import BEHIND_SECONDS, MAX_ATTENTION_IDS, WorkerId
from dapr_keepalive.kit.actors.protocol import resume_worker
from dapr_keepalive.kit.actors.router_protocol import RoutedMessage, encode_routed_message
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.concurrency.tasks import ScheduledTask
from dapr_keepalive.kit.inbox.batch_writer import BatchWriter
from dapr_keepalive.kit.inbox.term_store import SupersededError
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from dapr_keepalive.kit.lifecycle.state import LifecycleState
from dapr_keepalive.kit.metrics import get_metrics
from dapr_keepalive.kit.router.admission import CallAdmission
from dapr_keepalive.kit.router.evictor import Evictor
from dapr_keepalive.kit.router.journal import Journal
from dapr_keepalive.kit.router.journal_store import JournalStore
from dapr_keepalive.kit.router.log import MessageLog
from dapr_keepalive.kit.router.sender import Sender
from dapr_keepalive.kit.router.table import Subscriber

CHECK_INTERVAL_SECONDS = 2.0
BACKLOG_SCAN_INTERVAL_SECONDS = 1.0


class RouterSession:
    """It delivers and writes only while the controller has the generation at which its journal was last verified."""

    def __init__(
        self,
        controller: WorkerController,
        store: JournalStore,
        subscribers: dict[str, Subscriber],
        persist_delay_seconds: float,
    ) -> None:
        """`store` must have claimed the journal before `subscribers` were loaded."""
        self.host = controller.host
        self.subscribers = subscribers
        self.check_claim = store.check_claim
        self.log = MessageLog()
        self.admission = CallAdmission(self._is_paused, controller.listener.count_stream_operations)
        self.unsubscribed_tokens: set[str] = set()
        self.changed_tokens: set[str] = set()
        """The router's next turn applies both sets to its table."""
        self._controller = controller
        self._generation: int | None = None
        self._is_closed = False
        self._store = store
        self._journal = Journal(self.log, subscribers, persist_delay_seconds, self._is_inactive)
        self._writer = BatchWriter(
            controller.worker_id, self._journal, self._store.write_batch, self.host.tasks, self._handle_fencing
        )
        self._senders: dict[str, Sender] = {}
        self._evictor = Evictor(self)
        self._behind_ids: list[WorkerId] = []
        self._scanned_at = -math.inf
        self._checked_at = get_time()
        self._check_task = ScheduledTask(self.host.tasks, self._get_check_time, self._check_claim_and_table)

    @property
    def is_closed(self) -> bool:
        return self._is_closed or self._controller.state is LifecycleState.CLOSED

    @property
    def can_deliver(self) -> bool:
        return not self._is_inactive() and not self._journal.is_overdue(get_time())

    @property
    def problem(self) -> str:
        return self._writer.problem

    async def load_journal(self, generation: int) -> None:
        self._journal.restore_segments(self._store.index, await self._store.read_segments())
        self._resume_deliveries(generation)

    async def verify_journal(self, generation: int) -> bool:
        """Return whether the log in memory is still valid. The controller has requeued its unstored messages."""
        async with self._writer.lock:
            if self._journal.unconfirmed_batch or not await self._has_claim():
                return False
        self.log.discard_unstored()
        self._resume_deliveries(generation)
        return True

    async def close(self) -> None:
        """Return once no write is in progress."""
        self._is_closed = True
        async with self._writer.lock:
            pass

    def append_message(self, routed: RoutedMessage, tokens: tuple[str, ...], release: Callable[[], None]) -> None:
        for token in self.log.append_message(encode_routed_message(routed), routed.received_at, tokens, release):
            self._start_sender(token)

    def finish_turn(self, message_count: int) -> None:
        self.admission.record_turn(message_count)
        self._writer.reschedule()
        self._evictor.reschedule()
        self._check_task.reschedule()

    def handle_subscribe(self, subscriber: Subscriber, host_name: str) -> None:
        has_moved, subscriber.host = subscriber.host != host_name, host_name
        subscriber.is_stopped = False
        subscriber.subscribe_count += 1
        if sender := self._senders.get(subscriber.token):
            sender.handle_subscribe(has_moved=has_moved)

    def handle_unsubscribed(self, token: str) -> None:
        self.unsubscribed_tokens.add(token)
        self.discard_backlog(token)

    def discard_backlog(self, token: str) -> None:
        self._senders.pop(token, None)
        self._finish_messages(token, self.log.next_sequence)

    def advance_cursor(self, token: str, sequence: int) -> None:
        if backlog := self.log.backlogs.get(token):
            backlog.delivered_count += self._finish_messages(token, sequence)

    def drop_messages(self, subscriber: Subscriber, sequence: int) -> None:
        message_count = self._finish_messages(subscriber.token, sequence)
        subscriber.dropped_count += message_count
        get_metrics(subscriber.spec.worker_id.actor_type).count_outcome("dropped", message_count)
        self.changed_tokens.add(subscriber.token)

    def remove_sender(self, token: str, sender: Sender) -> None:
        if self._senders.get(token) is sender:
            del self._senders[token]

    def sample_behind_subscribers(self) -> list[WorkerId]:
        """The sample is random, so that successive calls reveal every one."""
        if (now := get_time()) >= self._scanned_at + BACKLOG_SCAN_INTERVAL_SECONDS:
            self._behind_ids, self._scanned_at = self._list_behind_ids(now - BEHIND_SECONDS), now
        return random.sample(self._behind_ids, min(len(self._behind_ids), MAX_ATTENTION_IDS))

    def _list_behind_ids(self, cutoff: float) -> list[WorkerId]:
        tokens = (token for token, backlog in self.log.backlogs.items() if backlog.entries[0].received_at < cutoff)
        return [each.spec.worker_id for each in map(self.subscribers.__getitem__, tokens) if not each.is_stopped]

    def _finish_messages(self, token: str, sequence: int) -> int:
        message_count = self.log.advance_cursor(token, sequence)
        self._journal.record_progress(get_time())
        self._writer.reschedule()
        return message_count

    def _resume_deliveries(self, generation: int) -> None:
        self._generation = generation
        for token in list(self.log.backlogs):
            self._start_sender(token)
        self.finish_turn(0)

    async def _has_claim(self) -> bool:
        try:
            await self._store.check_claim()
        except SupersededError:
            return False
        return True

    def _get_check_time(self) -> float | None:
        return None if self._is_inactive() else self._checked_at + CHECK_INTERVAL_SECONDS

    async def _check_claim_and_table(self) -> None:
        """A quiet router gets no call and writes nothing, so it would not notice a lost claim or save its table."""
        with suppress(KeepaliveError):
            if not await self._has_claim():
                self._handle_fencing()
            elif self.unsubscribed_tokens or self.changed_tokens or not self.subscribers:
                await resume_worker(self.host.sidecar, self._controller.worker_id, self.host.name)
        self._checked_at = get_time()

    def _start_sender(self, token: str) -> None:
        if token not in self._senders:
            self._senders[token] = Sender(self.subscribers[token], self)
        self._senders[token].reschedule()

    def _is_inactive(self) -> bool:
        controller = self._controller
        is_running = controller.state is LifecycleState.RUNNING and not self.host.is_shutting_down
        return self.is_closed or not is_running or controller.generation != self._generation

    def _is_paused(self) -> bool:
        return not self.is_closed and not self.can_deliver

    def _handle_fencing(self) -> None:
        if not self._is_inactive():
            self._controller.invalidate_ownership()
