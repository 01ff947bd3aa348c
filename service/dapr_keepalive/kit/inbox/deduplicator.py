"""Makes each CloudEvent change one worker's state once."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from dapr.actor.runtime.state_manager import ActorStateManager

from dapr_keepalive.kit.actors.operations import Operation
from dapr_keepalive.kit.actors.sdk_client import SaveObserver
from dapr_keepalive.kit.actors.state import ActorState
from dapr_keepalive.kit.concurrency.clock import get_time
from dapr_keepalive.kit.inbox.digests import DigestWindow, RecentDigests


class Deduplicator:
    """Every handled digest is remembered in memory. It is also stored if, and only if, its handler saved state.

    Calls to `handle_once` must not overlap.
    """

    def __init__(self, state: ActorState, recent: RecentDigests) -> None:
        self._state = state
        self._window = DigestWindow(state)
        self._fence_load_count = 0
        self._recent = recent
        self._key_prefix = secrets.token_bytes(8)
        """It separates this worker's keys from the others' in `recent`."""
        self._unconfirmed_digest: bytes | None = None
        """The digest in the last transaction that failed. The store may still apply that transaction."""

    def is_recent(self, digest: bytes | None) -> bool:
        return digest is not None and self._key_prefix + digest in self._recent

    def add_recent(self, digest: bytes) -> None:
        self._recent.add(self._key_prefix + digest)

    async def erase(self) -> None:
        await self._window.erase()
        self._key_prefix = secrets.token_bytes(8)

    async def handle_once(
        self,
        digest: bytes | None,
        run_handler: Callable[[], Awaitable[None]],
        state_manager: ActorStateManager[Any],
        saves: SaveObserver,
        get_inbox_operations: Callable[[], list[Operation]],
    ) -> bool:
        """Run the handler and save its state. Return False instead if the message with `digest` is a duplicate."""
        if digest is None:
            await run_handler()
            saves.get_extra_operations = get_inbox_operations
            await state_manager.save_state()
            return True
        if self.is_recent(digest):
            return False
        await self._state.load_fence()
        if self._fence_load_count != self._state.fence_load_count:  # The window must be no older than the fence.
            self._fence_load_count = self._state.fence_load_count
            self._window.invalidate()
        if await self._window.contains(digest):
            return False
        await run_handler()
        if digest == self._unconfirmed_digest and await self._was_applied_late(digest):
            await state_manager.clear_cache()
            return True
        saved_at = get_time()
        saves.get_extra_operations = lambda: [*self._window.prepare_digest(digest, saved_at), *get_inbox_operations()]
        try:
            await state_manager.save_state()
            if saves.has_saved and not saves.has_saved_extra_operations:
                # The handler saved by itself, or filled the transaction.
                await self._state.commit(saves.get_extra_operations())
        except BaseException:
            self._unconfirmed_digest = digest
            self._window.invalidate()
            raise
        if saves.has_saved:
            self._window.commit_digest(digest, saved_at)
        self.add_recent(digest)
        return True

    async def _was_applied_late(self, digest: bytes) -> bool:
        """If the failed transaction was applied while the handler ran again, the handler may have read its result."""
        self._window.invalidate()
        return await self._window.contains(digest)
