"""Watches placement to detect any host that joins or leaves, with no change to the hosts."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from yarl import URL

from dapr_keepalive.core.errors import SignalError
from dapr_keepalive.core.model import Cause, Hint
from dapr_keepalive.core.text import describe_error
from dapr_keepalive.sidecar.client import MAX_REPLY_BYTES, NETWORK_ERRORS, read_limited_body
from dapr_keepalive.signals.placement_views import Change, NotLeaderError, SchedulerView, View, parse_view

POLL_SECONDS = 0.25
TIMEOUT_SECONDS = 2.0


class _Member(NamedTuple):
    url: URL
    address: str


class PlacementWatch:
    """Follows the leader that the namespace's sidecars are connected to, and searches only when it has none.

    The last view is kept through a failure, so that changes during the failure are detected afterwards.
    """

    name = "placement"

    def __init__(self, urls: Sequence[str], namespace: str) -> None:
        self._urls = [URL(f"{url}/placement/state") for url in urls]  # A metrics port answers any path.
        self._namespace = namespace
        self._leader: _Member | None = None
        self._last_view: View | None = None
        self._last_view_at = 0.0
        self._unfinished_changes: list[Change] = []

    async def iter_hints(self) -> AsyncGenerator[Hint | None]:
        clock = asyncio.get_running_loop().time
        # The sidecar's session carries a token that the control plane must not receive.
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)) as session:
            while True:
                leader, view = await self._read_leader(session)
                hints = list(self._derive_hints(leader, view))
                self._leader, self._last_view, self._last_view_at = leader, view, clock()
                for hint in (*hints, None):
                    yield hint
                await asyncio.sleep(POLL_SECONDS)

    def _derive_hints(self, leader: _Member, view: View) -> Iterator[Hint]:
        if (previous_view := self._last_view) is None:
            return
        is_same_process = leader == self._leader and view.process_start == previous_view.process_start
        if is_same_process and type(view) is type(previous_view):
            changes = list(view.find_changes(previous_view))  # type: ignore[arg-type]
        else:  # A sidecar that loses its connection to the leader deactivates every actor.
            changes = [Change(None, Cause.LEADER_CHANGED)]
        for actor_type, cause in changes:
            # A departure from an unknown type is too little evidence to cancel a Touch.
            is_departure = cause is Cause.HOST_LOST and actor_type is not None
            yield Hint(self.name, actor_type, is_departure=is_departure, cause=cause, healthy_at=self._last_view_at)
        if isinstance(view, SchedulerView) and isinstance(previous_view, SchedulerView):
            yield from self._repeat_finished_changes(changes, previous_view, view)

    def _repeat_finished_changes(
        self, changes: list[Change], previous_view: SchedulerView, view: SchedulerView
    ) -> Iterator[Hint]:
        """The Scheduler counts an update when its round starts, so a sweep can overtake it. Hint again at its end."""
        completed_count = view.completed_rounds - previous_view.completed_rounds
        if completed_count:
            yield from (Hint(self.name, change.actor_type) for change in self._unfinished_changes)
            self._unfinished_changes = []
        if view.started_rounds - previous_view.started_rounds > completed_count:
            self._unfinished_changes = list(dict.fromkeys([*self._unfinished_changes, *changes]))

    async def _read_leader(self, session: aiohttp.ClientSession) -> tuple[_Member, View]:
        if self._leader:
            with suppress(SignalError):
                return self._leader, await self._read_view(session, self._leader)
        results = await asyncio.gather(*map(_resolve_members, self._urls), return_exceptions=True)
        members = [member for result in results if isinstance(result, list) for member in result]
        views = await asyncio.gather(*(self._read_view(session, member) for member in members), return_exceptions=True)
        for member, view in zip(members, views, strict=True):
            if not isinstance(view, BaseException):
                return member, view
        raise SignalError(
            "; ".join(describe_error(error) for error in (*views, *results) if isinstance(error, Exception))
        )

    async def _read_view(self, session: aiohttp.ClientSession, member: _Member) -> View:
        """Raise `SignalError` unless `member` is the leader and serves the namespace."""
        url = member.url.with_host(member.address)
        try:
            async with session.get(
                url,
                headers={"Host": member.url.raw_authority},
                server_hostname=member.url.host if url.scheme == "https" else None,
                allow_redirects=False,
            ) as response:
                body = await read_limited_body(response, MAX_REPLY_BYTES)
        except NETWORK_ERRORS as error:
            raise SignalError(f"{url.origin()} gave no answer: {describe_error(error)}") from error
        if response.status != HTTPStatus.OK:
            raise SignalError(f"{url.origin()} answered {response.status}; use its metrics port, by default 9090")
        try:
            view = parse_view(body, self._namespace)
        except NotLeaderError as error:
            raise SignalError(f"{url.origin()} {error}") from error
        except (ValueError, RecursionError) as error:
            raise SignalError(f"{url.origin()} does not answer like placement or the Scheduler: {error}") from error
        if self._namespace not in view.namespaces:
            raise SignalError(
                f"{url.origin()} has no sidecar of the namespace {self._namespace!r}, but has "
                f"{sorted(view.namespaces) or 'none at all'}; set NAMESPACE, or name the server that the sidecars use"
            )
        return view


async def _resolve_members(url: URL) -> list[_Member]:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            entries = await asyncio.get_running_loop().getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise SignalError(f"no address for {url.host}: {describe_error(error)}") from error
    return list(dict.fromkeys(_Member(url, str(entry[4][0])) for entry in entries))
