"""Selects the workers that a command for a type or for the whole fleet applies to."""

from collections.abc import Iterator
from typing import NamedTuple

from dapr_keepalive.core.model import State, WorkerId
from dapr_keepalive.core.status.values import TypeStatus
from dapr_keepalive.core.text import format_count
from dapr_keepalive.fleet.index_watch import IndexWatch
from dapr_keepalive.fleet.values import Action
from dapr_keepalive.keeper import Keeper


class Selection(NamedTuple):
    workers: list[WorkerId]
    warnings: list[str]
    """Each names workers that may be missing from `workers`."""


class WorkerSelector:
    """It selects only workers of this shard, and calls none of them."""

    def __init__(self, keeper: Keeper, index: IndexWatch) -> None:
        self._keeper = keeper
        self._index = index

    async def select_for_action(self, action: Action, type_name: str | None) -> Selection:
        """Read the index again, because a change must not miss a worker that has just been started or stopped."""
        if action in (Action.RETRY, Action.DISCARD):
            for name in await self._list_kit_types(type_name):
                await self._index.read_stopped(name)  # A failure becomes a warning.
            return await self.select_with_failed_messages(type_name)
        assert type_name
        await self._index.require_kit(type_name)
        if error := await self._index.read_stopped(type_name):
            raise error
        if action in (Action.STOP, Action.PAUSE):
            ids = await self._index.list_running_ids(type_name)
            if action is Action.STOP:  # A roster can list stopped workers too, and a Stop would clear their mark.
                ids -= self._keeper.stopped.get_entries(type_name).keys()
        else:
            entries = self._keeper.stopped.get_entries(type_name)
            ids = {actor_id for actor_id, entry in entries.items() if entry.paused or action is Action.START}
        return Selection([WorkerId(type_name, actor_id) for actor_id in ids], [])

    async def select_with_failed_messages(self, type_name: str | None) -> Selection:
        """Return them sorted. The counts come from Touch replies and from the index."""
        workers = [
            WorkerId(name, actor_id)
            for name in await self._list_kit_types(type_name)
            for actor_id in sorted(self._keeper.find_ids_with_failed_messages(name))
        ]
        status = self._keeper.get_status()
        warnings = [
            text for each in status.types if type_name in (None, each.actor_type) for text in _find_warnings(each)
        ]
        if status.roster.age_seconds is None:
            warnings.append("The roster has not been read, so no running worker is covered.")
        return Selection(workers, warnings)

    async def _list_kit_types(self, type_name: str | None) -> list[str]:
        await self._index.wait_for_first_reads()
        if not type_name:
            return sorted(self._keeper.stopped.list_type_names())
        await self._index.require_kit(type_name)
        return [type_name]


def _find_warnings(status: TypeStatus) -> Iterator[str]:
    name = status.actor_type
    if not status.kit:
        if status.messages_failed:
            messages = format_count(status.messages_failed, "failed message")
            yield f"{name} reports {messages}, which cannot be reached because no host serves it with the kit."
        return
    if unknown_count := status.states[State.PENDING] + status.states[State.FAILING]:
        workers = format_count(unknown_count, "worker")
        yield f"{name} has {workers} with no recent successful Touch, whose failed messages may be missed."
    if status.stopped.problem:
        yield f"The stopped workers of {name} could not be listed, so some may be missed: {status.stopped.problem}"
