"""Lists, retries and discards failed messages: one worker's through the sidecar, and others through the service."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import aiohttp
import msgspec

from dapr_keepalive.cli.progress import announce_wait
from dapr_keepalive.cli.remote import ServiceClient
from dapr_keepalive.core.advice import ADVICE
from dapr_keepalive.core.errors import ServiceUnreachableError, SidecarError
from dapr_keepalive.core.model import Reason, WorkerId
from dapr_keepalive.fleet.values import MAX_LISTED_WORKERS, Action, FailedListing, FailedMessage, WorkerMessages
from dapr_keepalive.fleet.worker_client import WorkerClient, iter_message_pages
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.kit_calls import ActorCallError


async def list_fleet_messages(service: ServiceClient, actor_type: str | None) -> FailedListing:
    """Return every page of the service's listing as one."""
    pages, offset = list[FailedListing](), 0
    while not pages or offset < pages[-1].total:
        pages.append(await _fetch_listing(service, type=actor_type, offset=offset, limit=MAX_LISTED_WORKERS))
        offset += MAX_LISTED_WORKERS
    workers = [worker for page in pages for worker in page.workers]
    failures = [failure for page in pages for failure in page.failures]
    return FailedListing(pages[0].shard, pages[0].total, 0, workers, failures, pages[0].warnings)


class WorkerMessagesCommand:
    """It calls the sidecar. It calls the service instead if `url` is given, or if only the service is running."""

    def __init__(self, settings: Settings, url: str | None, worker: WorkerId, keys: Sequence[str]) -> None:
        self._settings = settings
        self._service = ServiceClient(settings, url)
        self._prefers_service = url is not None
        self._worker = worker
        self._keys = keys
        self._selection = {"type": worker.actor_type, "id": worker.id, "key": keys}

    async def list_messages(self) -> list[FailedMessage]:
        async def list_by_sidecar(client: WorkerClient) -> list[FailedMessage]:
            return (await client.find_messages(self._worker, self._keys)).messages

        async def fetch_page(offset: int) -> WorkerMessages:
            [page] = (await _fetch_listing(self._service, **self._selection, offset=offset)).workers
            return page

        async def list_by_service() -> list[FailedMessage]:
            if self._keys:  # The service finds these on any page.
                return (await fetch_page(0)).messages
            return [message async for page in iter_message_pages(fetch_page) for message in page.messages]

        return await self._call_worker(list_by_sidecar, list_by_service)

    async def change_messages(self, action: Action) -> tuple[int, int]:
        """Return how many messages were retried or discarded, and how many are left."""

        async def change_by_sidecar(client: WorkerClient) -> tuple[int, int]:
            reply = await client.change_messages(self._worker, action, self._keys)
            return reply.message_count, reply.failed

        async def change_by_service() -> tuple[int, int]:
            path = f"/admin/failed/{action}"
            report = await self._service.send_request("POST", path, "action", parameters=self._selection)
            return report["messages"], report["messages_left"]

        return await self._call_worker(change_by_sidecar, change_by_service)

    async def _call_worker[T](
        self, by_sidecar: Callable[[WorkerClient], Awaitable[T]], by_service: Callable[[], Awaitable[T]]
    ) -> T:
        with announce_wait(self._worker):
            if self._prefers_service:
                return await by_service()
            try:
                async with Sidecar(self._settings.endpoint) as sidecar:
                    return await by_sidecar(WorkerClient(sidecar, self._settings.limits))
            except ActorCallError as error:
                if isinstance(error.__cause__, aiohttp.ClientConnectorError):
                    with suppress(ServiceUnreachableError):
                        return await by_service()
                if error.reason in (Reason.ACTOR_ERROR, Reason.TIMEOUT):
                    raise
                raise SidecarError(f"{error}. {ADVICE[error.reason]}") from error


async def _fetch_listing(service: ServiceClient, **parameters: object) -> FailedListing:
    reply = await service.send_request("GET", "/admin/failed", "workers", parameters=parameters)
    return msgspec.convert(reply, FailedListing)
