"""Checks the service's dependencies in order."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from http import HTTPStatus

from dapr_keepalive.app.oneshot import read_roster, run_sweep
from dapr_keepalive.app.service import Service
from dapr_keepalive.core.advice import CANCELLATION_WARNING
from dapr_keepalive.core.errors import SidecarError, SidecarStatusError, SignalError
from dapr_keepalive.core.model import Outcome, Reason, WorkerId, create_failure
from dapr_keepalive.core.ports import Signal
from dapr_keepalive.core.text import format_counts
from dapr_keepalive.doctor.findings import Finding, Level, create_broken, create_note, create_ok
from dapr_keepalive.doctor.gap import estimate_worst_gap
from dapr_keepalive.doctor.idle import check_idle_timeout
from dapr_keepalive.doctor.probes import check_probes
from dapr_keepalive.doctor.workers import check_workers
from dapr_keepalive.rosters.dapr_state import DaprRoster
from dapr_keepalive.sidecar.metadata import Metadata, read_metadata
from dapr_keepalive.sidecar.versions import OLDEST_SUPPORTED, parse_version
from dapr_keepalive.signals.probes import ProbeSignal

_SIGNAL_ADVICE = {
    "placement": "Set KEEPALIVE_PLACEMENT_URL to the metrics port of placement or of the Scheduler, or unset it.",
    "notice": "Fix or unset KEEPALIVE_NOTICES. Check the component's name and scopes, and DAPR_GRPC_PORT.",
}


class DependencyChecker:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._roster_suggestions: list[str] = []

    async def iter_findings(self, warnings: list[str], app_id: str | None) -> AsyncGenerator[Finding]:
        """Yield the findings, and stop at a broken dependency that the later checks need."""
        service, settings = self._service, self._settings
        yield create_ok(
            "settings", f"a sweep every {settings.limits.interval:g} s, of shard {settings.keepalive_shard}"
        )
        for warning in warnings:
            yield create_note("settings", warning)
        async with aclosing(self._check_sidecar()) as findings:
            async for finding in findings:
                yield finding
                if finding.level is Level.BROKEN:
                    return

        listing = await read_roster(service)
        summary = listing.summary
        if summary.error:
            yield create_broken(
                "roster",
                summary.error,
                "Check that the store is up, and that KEEPALIVE_ROSTER points at the workers.",
                *self._roster_suggestions,
            )
            return
        if listing.warning:
            yield create_broken(
                "roster", listing.warning, *summary.doubts, "`dapr-keepalive workers` shows what is read."
            )
            return
        if summary.doubts:  # This precedes any Touch, which could activate a worker that runs locally.
            yield create_broken("roster", "the settings may not fit the records", *summary.doubts)
            return
        yield create_ok(
            "roster", f"{service.source.name}; workers: {summary.workers}; skipped: {format_counts(summary.skipped)}"
        )
        for problem in summary.problems:
            yield create_note("roster", problem)

        _, cancelled_count = await run_sweep(service, None)
        status = service.keeper.get_status()
        worker_findings = list(check_workers(service.keeper, status, settings))
        if cancelled_count:
            worker_findings.append(create_note("touch", CANCELLATION_WARNING))
        for finding in worker_findings:
            yield finding
        if any(finding.level is Level.BROKEN for finding in worker_findings):
            return
        for signal in service.signals:
            finding = await (self._check_probes() if isinstance(signal, ProbeSignal) else _check_signal(signal))
            yield finding
            if finding.level is Level.BROKEN:
                return
        finding = await check_idle_timeout(service.sidecar, app_id, list(listing.ids_by_type), status.interval_seconds)
        yield finding
        if finding.level is not Level.BROKEN:
            yield estimate_worst_gap(settings, has_full_replies=all(type_status.hosts for type_status in status.types))

    async def _check_probes(self) -> Finding:
        if not (probes := self._service.keeper.select_probes()):
            return create_broken("signal", "probe: no worker says that it runs, so none is probed", "Start a worker.")
        worker = probes[0].worker
        return check_probes(
            f"{worker.actor_type}/{worker.id}", await self._touch_worker(worker), await self._touch_worker(worker)
        )

    async def _check_sidecar(self) -> AsyncGenerator[Finding]:
        """Yield the findings about Dapr. The caller must stop iterating after a `BROKEN` one."""
        sidecar = self._service.sidecar
        try:
            metadata = await read_metadata(sidecar)
        except SidecarError as error:
            if not isinstance(error, SidecarStatusError) or error.status != HTTPStatus.UNAUTHORIZED:
                yield create_broken(
                    "sidecar", str(error), "Run this under `dapr run`, or set DAPR_HTTP_PORT to a sidecar's."
                )
            yield create_ok("sidecar", sidecar.endpoint.http)
            yield create_broken("token", str(error), "Set DAPR_API_TOKEN to the one that the sidecar was given.")
        version = f", Dapr {metadata.runtime_version}, app id {metadata.id}" if metadata else ""
        yield create_ok("sidecar", f"{sidecar.endpoint.http}{version}")
        yield create_ok("token", "not refused" if sidecar.endpoint.token else "none is needed")
        for finding in self._check_metadata(metadata):
            yield finding

    def _check_metadata(self, metadata: Metadata | None) -> Iterator[Finding]:
        if metadata is None:
            yield create_note("placement", "the sidecar hides its metadata, so only a Touch can tell")
            return
        if (version := parse_version(metadata.runtime_version)) and version < OLDEST_SUPPORTED:
            yield create_note("sidecar", f"Dapr {version} is not supported", f"Upgrade to {OLDEST_SUPPORTED} or later.")
        if not metadata.is_connected:
            advice = (
                "Start placement, and give the sidecar its address with --placement-host-address. "
                "To use the Scheduler instead, give it --placement-enabled, and the sidecar --scheduler-host-address."
            )
            yield create_broken("placement", "the sidecar is not connected to placement", advice)
        yield create_ok("placement", "connected")
        if isinstance(source := self._service.source, DaprRoster):
            stores = [component.name for component in metadata.components if component.type.startswith("state.")]
            key = source.name.removeprefix(f"dapr://{source.store}/")
            self._roster_suggestions = [
                f"To read the component {store!r} instead, set KEEPALIVE_ROSTER=dapr://{store}/{key}"
                for store in sorted(stores)
                if store != source.store
            ]
            if source.store not in stores:
                text = f"the sidecar has no state store {source.store!r}; it has {stores}"
                advice = "Check KEEPALIVE_ROSTER, --resources-path, and the component's scopes."
                yield create_broken("store", text, advice, *self._roster_suggestions)
            yield create_ok("store", source.store)

    async def _touch_worker(self, worker: WorkerId) -> Outcome:
        timeout = self._settings.limits.touch_timeout
        try:
            return await asyncio.wait_for(self._service.toucher.touch_worker(worker), timeout)
        except TimeoutError:
            return create_failure(Reason.TIMEOUT, f"no answer within {timeout:g} s")


async def _check_signal(signal: Signal) -> Finding:
    try:
        async with aclosing(signal.iter_hints()) as hints:
            await anext(hints)
    except SignalError as error:
        return create_broken("signal", f"{signal.name}: {error}", _SIGNAL_ADVICE[signal.name])
    return create_ok("signal", signal.name)
