"""Runs the status page's search, and explains what it does not show."""

from dataclasses import dataclass, replace

from dapr_keepalive.core.roster.classify import SkipReason
from dapr_keepalive.core.status.values import Status, WorkerPage, WorkerQuery
from dapr_keepalive.keeper import Keeper


@dataclass(frozen=True)
class SearchResult:
    page: WorkerPage
    omits_parked: bool
    """Whether the workers of a parked type are omitted."""
    hidden_count: int = 0
    """How many workers match the text, but not the other filters."""
    skip_reason: SkipReason | None = None
    """It is set if no worker has the whole text as its id, because the roster's record of that id is skipped."""


async def search_workers(keeper: Keeper, status: Status, query: WorkerQuery) -> SearchResult:
    """Run `query`. Unlike the API, ignore case and surrounding spaces."""
    text = query.search.strip()
    has_filter = replace(query, search="", offset=0, limit=WorkerQuery.limit) != WorkerQuery()
    is_specific = text or query.actor_type or query.reason or query.host
    omits_parked = not is_specific and any(type_status.parked for type_status in status.types)
    query = replace(query, search=text, ignore_case=True, hide_parked=omits_parked)
    page = keeper.list_workers(query)
    if page.total and not page.workers:  # The list has shrunk since the link to this page was made.
        page = keeper.list_workers(replace(query, offset=(page.total - 1) // query.limit * query.limit))
    if not text:
        return SearchResult(page, omits_parked)
    unfiltered = page
    if has_filter or page.offset:
        unfiltered = keeper.list_workers(WorkerQuery(search=text, ignore_case=True, limit=1))
    has_whole_match = bool(unfiltered.workers) and unfiltered.workers[0].id.casefold() == text.casefold()
    skip_reason = None if has_whole_match else await keeper.find_skip_reason(text)
    return SearchResult(page, omits_parked, unfiltered.total - page.total, skip_reason)
