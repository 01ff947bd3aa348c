"""Runs the commands `sweep` and `workers`, which make one pass and start no server."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dapr_keepalive.app.service import Service
from dapr_keepalive.core.model import Report, State, WorkerId
from dapr_keepalive.core.roster.load import LoadSummary, RosterLoad, SkippedRecord
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.keeper.loader import explain_empty_roster, run_load
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar

SIDECAR_WAIT_SECONDS = 5.0
_SIDECAR_SCHEMES = ("dapr://", "kit://", "invoke://")

ProgressCallback = Callable[[int, int], None]
"""It receives the number of finished workers, and the total."""


@dataclass(frozen=True)
class RosterListing:
    summary: LoadSummary
    warning: str | None
    ids_by_type: dict[str, list[str]]
    skipped_records: list[SkippedRecord] | None
    """It is None unless `include_skipped` was set."""

    def iter_workers(self) -> Iterator[WorkerId]:
        """Yield the workers in sorted order, so that two listings can be compared."""
        return (
            WorkerId(actor_type, name)
            for actor_type in sorted(self.ids_by_type)
            for name in sorted(self.ids_by_type[actor_type])
        )


async def wait_for_sidecar(service: Service) -> None:
    """Wait briefly, because `dapr run` starts a command and its sidecar together. A timeout is not an error."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + SIDECAR_WAIT_SECONDS
    watch = service.contact_watch
    while not (await watch.check_contact()).ok and not watch.is_metadata_hidden and clock() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def read_roster(service: Service, *, include_skipped: bool = False) -> RosterListing:
    scheduler = Scheduler(service.settings.limits)
    load = RosterLoad(scheduler, service.settings.rules, None if include_skipped else ())
    summary = await run_load(load, service.source)
    ids_by_type = {name: list(actor_type.table) for name, actor_type in scheduler.types.items()}
    return RosterListing(
        summary,
        explain_empty_roster(summary, service.source),
        ids_by_type,
        sorted(load.skipped_records) if include_skipped else None,
    )


async def list_workers(settings: Settings, *, include_skipped: bool) -> RosterListing:
    async with Sidecar(settings.endpoint) as sidecar:
        service = Service(settings, sidecar)
        if service.source.name.lower().startswith(_SIDECAR_SCHEMES):
            await wait_for_sidecar(service)
        return await read_roster(service, include_skipped=include_skipped)


async def run_single_sweep(settings: Settings, on_progress: ProgressCallback | None) -> tuple[Report, int]:
    """Return the report and the number of Touches that were cancelled. Raise `RosterError` if the load fails."""
    async with Sidecar(settings.endpoint) as sidecar:
        service = Service(settings, sidecar)
        await wait_for_sidecar(service)
        return await run_sweep(service, on_progress)


async def run_sweep(service: Service, on_progress: ProgressCallback | None) -> tuple[Report, int]:
    keeper = service.keeper
    keeper_task, sweep_task = asyncio.create_task(keeper.run()), asyncio.create_task(keeper.run_sweep("command"))
    try:
        while not (await asyncio.wait((sweep_task, keeper_task), timeout=0.5, return_when=asyncio.FIRST_COMPLETED))[0]:
            if on_progress:
                status = keeper.get_status()
                on_progress(
                    status.count_workers(*State) - status.count_workers(State.PENDING), status.count_workers(*State)
                )
        if keeper_task.done():
            keeper_task.result()
        return sweep_task.result(), keeper.get_status().overdue_touches
    finally:
        keeper_task.cancel()
        sweep_task.cancel()
        await asyncio.wait((keeper_task, sweep_task))
