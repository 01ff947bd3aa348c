"""Selects and orders the workers that match a query, without creating an object for those on other pages."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

from dapr_keepalive.core.model import State
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.core.schedule.table import intersect_masks
from dapr_keepalive.core.status.stopped import StoppedEntry, StoppedWorkers
from dapr_keepalive.core.status.values import WorkerPage, WorkerQuery, WorkerStatus
from dapr_keepalive.core.status.views import (
    build_stopped_status,
    build_worker_status,
    list_stored_states,
    list_type_names,
)

_EXACT_ID, _ID_IN_OTHER_CASE, _FAILING, _BEHIND, _FAILED_MESSAGES, _OTHER = range(6)
"""These are the ranks of the matches. Within a rank, they are in the order of `State`."""
_RANK_BY_STATE = {State.FAILING: _FAILING, State.BEHIND: _BEHIND}


class _Group(NamedTuple):
    rank: int
    state: State
    size: int
    keys: Iterable[Any]
    build_status: Callable[[Any], WorkerStatus]


def query_workers(scheduler: Scheduler, stopped: StoppedWorkers, query: WorkerQuery, now: float) -> WorkerPage:
    """Return one page of matches. A match of the whole id is first, and the rest are in order of urgency."""
    groups = list[_Group]()
    includes_stopped = query.state in (None, State.STOPPED) and not (query.reason or query.host)
    for type_name in list_type_names(scheduler, stopped):
        if query.actor_type not in (None, type_name):
            continue
        actor_type = scheduler.types.get(type_name)
        entries = stopped.select_current_entries(type_name, actor_type) if includes_stopped else {}
        if actor_type and not query.paused:
            groups += _group_table_rows(actor_type, entries, query, now)
        groups += _group_stopped_entries(type_name, entries, query)
    total, workers = 0, list[WorkerStatus]()
    for group in sorted(groups, key=lambda group: (group.rank, list(State).index(group.state))):
        start = max(0, query.offset - total)
        if start < group.size and (remaining_count := query.limit - len(workers)):
            workers += map(group.build_status, islice(group.keys, start, start + remaining_count))
        total += group.size
    return WorkerPage(total, query.offset, workers)


def _group_table_rows(
    actor_type: ActorType, stopped_entries: Mapping[str, StoppedEntry], query: WorkerQuery, now: float
) -> Iterator[_Group]:
    """Omit the workers in `stopped_entries`, which say more about them than the table does."""
    table = actor_type.table
    search_mask = table.create_search_mask(query.search, ignore_case=query.ignore_case) if query.search else None
    ids_with_failed = actor_type.backlogs.find_ids_with_failed()
    rows_by_rank = {_FAILED_MESSAGES: sorted(table.find_rows_by_id(ids_with_failed))}
    if search_mask:
        whole_rows = table.find_rows_with_id_length(search_mask, len(query.search))
        exact_rows = table.find_rows_by_id({query.search})
        rows_by_rank = {_EXACT_ID: exact_rows, _ID_IN_OTHER_CASE: whole_rows} | rows_by_rank
    for state in [query.state] if query.state else State:
        if 1 not in (mask := _create_filter_mask(actor_type, state, query, ids_with_failed)):
            continue
        mask = intersect_masks(mask, search_mask) if search_mask else mask
        for row in table.find_rows_by_id(stopped_entries.keys()) if state is State.STOPPED else ():
            mask[row] = 0
        build_status, state_rank = partial(build_worker_status, actor_type, now=now), _RANK_BY_STATE.get(state, _OTHER)
        for rank, ranked_rows in rows_by_rank.items():
            rows = [row for row in ranked_rows if mask[row]] if rank < state_rank else []
            for row in rows:
                mask[row] = 0
            yield _Group(rank, state, len(rows), rows, build_status)
        yield _Group(state_rank, state, mask.count(1), compress(range(len(mask)), mask), build_status)


def _create_filter_mask(
    actor_type: ActorType, state: State, query: WorkerQuery, ids_with_failed: set[str]
) -> bytearray:
    health, only_ids = actor_type.health, None
    if health.parked_outcome and (query.hide_parked or query.reason not in (None, health.parked_outcome.reason)):
        return actor_type.table.create_mask()
    if query.reason and not health.parked_outcome:
        failing = health.failing if state is State.FAILING else {}
        only_ids = {actor_id for actor_id, entry in failing.items() if entry.outcome.reason is query.reason}
    if query.failed_messages:
        only_ids = ids_with_failed if only_ids is None else only_ids & ids_with_failed
    return actor_type.table.create_mask(*list_stored_states(actor_type, state), host=query.host, only_ids=only_ids)


def _group_stopped_entries(type_name: str, entries: Mapping[str, StoppedEntry], query: WorkerQuery) -> Iterator[_Group]:
    search = query.search.casefold() if query.ignore_case else query.search
    ids_by_rank: dict[int, list[str]] = {_EXACT_ID: [], _ID_IN_OTHER_CASE: [], _FAILED_MESSAGES: []}
    ids_with_waiting, other_ids = list[str](), list[str]()
    for actor_id, entry in entries.items():
        if (query.failed_messages and not entry.failed) or (query.paused and not entry.paused):
            continue
        if search and search not in (actor_id.casefold() if query.ignore_case else actor_id):
            continue
        if len(actor_id) == len(query.search):
            ids_by_rank[_EXACT_ID if actor_id == query.search else _ID_IN_OTHER_CASE].append(actor_id)
        elif entry.failed:
            ids_by_rank[_FAILED_MESSAGES].append(actor_id)
        else:
            (ids_with_waiting if entry.waiting else other_ids).append(actor_id)
    for rank, ids in (ids_by_rank | {_OTHER: ids_with_waiting + other_ids}).items():
        yield _Group(
            rank, State.STOPPED, len(ids), ids, lambda name: build_stopped_status(type_name, name, entries[name])
        )
