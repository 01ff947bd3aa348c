"""Assembles all of the service except its HTTP port."""

import asyncio
from dataclasses import replace

import structlog

from dapr_keepalive.app.timer import run_timer
from dapr_keepalive.core.model import Cause, Contact, Hint
from dapr_keepalive.core.ports import Signal
from dapr_keepalive.core.status.values import Status
from dapr_keepalive.fleet import FleetOperator
from dapr_keepalive.keeper import Keeper
from dapr_keepalive.keeper.log_limiter import LogLimiter
from dapr_keepalive.rosters.factory import RosterLocation, open_source
from dapr_keepalive.rosters.kit_index import KitRoster
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.contact import ContactWatch
from dapr_keepalive.sidecar.touch import SidecarToucher
from dapr_keepalive.signals.placement import PlacementWatch
from dapr_keepalive.signals.probes import ProbeSignal
from dapr_keepalive.signals.watch import supervise_signal
lazy from dapr_keepalive.signals.notices import NoticeSignal  # gRPC is imported only if notices are configured.

log = structlog.get_logger()

CONTACT_CHECK_SECONDS = 0.25
UNDETECTED_JOINS_WARNING = (
    "Joins go unseen: workers that move to a new host stay deaf until the next sweep, unless they use the kit. "
    "Set KEEPALIVE_PLACEMENT_URL to the metrics port of placement, or of the Scheduler if that serves placement."
)

# Hosts return to a restarted placement one by one, and a sweep under way stalls each return by 2 s.
HINT_DELAY_AFTER_LOSS_SECONDS = 2.0
HINT_DELAY_AFTER_RETURN_SECONDS = 0.5


class Service:
    def __init__(self, settings: Settings, sidecar: Sidecar) -> None:
        """Build the service with no I/O. Raise `SettingError` if a setting cannot be used."""
        location = RosterLocation(
            url=settings.keepalive_roster.get_secret_value(),
            name=settings.roster_name,
            record_key=settings.keepalive_record_key,
            query=settings.keepalive_roster_query,
            table=settings.keepalive_roster_table,
            token=token.get_secret_value() if (token := settings.keepalive_roster_token) else None,
            redactor=settings.redactor,
        )
        self.settings = settings
        self.sidecar = sidecar
        self.source = open_source(location, sidecar)
        self.toucher = SidecarToucher(sidecar, *settings.keepalive_touch_method)
        self.contact_watch = ContactWatch(sidecar, lambda: self.toucher.is_routing)
        self.keeper = Keeper(
            self.source, self.toucher, settings.rules, settings.limits, self.contact_watch.is_sidecar_responsive
        )
        roster_types = self.source.actor_types if isinstance(self.source, KitRoster) else ()
        self.fleet = FleetOperator(self.keeper, sidecar, settings.rules, settings.limits, roster_types)
        self.blind_spot = (
            None if settings.keepalive_placement_url or settings.keepalive_notices else UNDETECTED_JOINS_WARNING
        )
        self._contact_log = LogLimiter()
        self._placement_lost_at: float | None = None
        self.signals = self._create_signals()
        self._supervisors = [supervise_signal(signal, self.keeper.add_hint) for signal in self.signals]

    def _create_signals(self) -> list[Signal]:
        settings, signals = self.settings, list[Signal]()
        if settings.keepalive_probe_seconds:
            signals.append(ProbeSignal(self.keeper, settings.keepalive_probe_seconds))
        if settings.keepalive_placement_url:
            signals.append(PlacementWatch(settings.keepalive_placement_url, settings.namespace))
        if settings.keepalive_notices:
            signals.append(NoticeSignal(settings.endpoint, settings.keepalive_notices))
        return signals

    @property
    def contact(self) -> Contact:
        return self.contact_watch.contact

    def get_status(self) -> Status:
        signals = {supervisor.name: supervisor.problem for supervisor in self._supervisors}
        return replace(self.keeper.get_status(), contact=self.contact, signals=signals, blind_spot=self.blind_spot)

    async def run(self) -> None:
        """Run until cancelled, or until the watchdog expires."""
        settings = self.settings
        self.keeper.start_timer_sweep("startup")
        async with asyncio.TaskGroup() as group:
            timer = run_timer(settings.limits.interval, lambda: self.keeper.start_timer_sweep("timer"))
            tasks = [
                group.create_task(self.keeper.run(), name="keeper"),
                group.create_task(timer, name="timer"),
                group.create_task(self.fleet.index.run(), name="index watch"),
                *(group.create_task(supervisor.run()) for supervisor in self._supervisors),
            ]
            await self.contact_watch.run_until_expired(
                settings.keepalive_watchdog_seconds, CONTACT_CHECK_SECONDS, self._on_contact_change
            )
            log.error("watchdog: no contact with Dapr, so exiting", seconds=settings.keepalive_watchdog_seconds)
            for task in tasks:
                task.cancel()

    def _on_contact_change(self, contact: Contact, is_first_check: bool) -> None:
        if contact.ok:
            self._contact_log.write_line("info", "contact with Dapr")
        else:
            self._contact_log.write_line("warning", "no contact with Dapr", detail=contact.detail)
        if is_first_check:
            return
        self.keeper.defer_hints(HINT_DELAY_AFTER_RETURN_SECONDS if contact.ok else HINT_DELAY_AFTER_LOSS_SECONDS)
        if contact.ok:  # Losses during the outage were not detected.
            lost_at, self._placement_lost_at = self._placement_lost_at, None
            self.keeper.add_hint(Hint("contact", cause=Cause.CONTACT_LOST if lost_at else None, healthy_at=lost_at))
        elif contact.sidecar_answered and not self.contact_watch.is_metadata_hidden:
            # An outage of placement deactivates every actor. An outage of this service's own sidecar deactivates none.
            self._placement_lost_at = asyncio.get_running_loop().time() - CONTACT_CHECK_SECONDS
