"""Checks whether the sidecar answers and is connected to placement, and runs the watchdog."""

import asyncio
import math
from collections.abc import Callable

from dapr_keepalive.core import watchdog
from dapr_keepalive.core.model import SLOW_SECONDS, Contact
from dapr_keepalive.core.text import describe_error
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.metadata import read_metadata


class ContactWatch:
    """`contact` is the result of the latest check. Its app port and version are the latest that any check returned."""

    def __init__(self, sidecar: Sidecar, is_routing: Callable[[], bool] = lambda: False) -> None:
        """`is_routing` says whether actor calls succeed. It is used instead of the metadata if that is hidden."""
        self.contact = Contact()
        self.is_metadata_hidden = False
        self._sidecar = sidecar
        self._is_routing = is_routing
        self._answered_at = self._stall_ended_at = -math.inf

    def is_sidecar_responsive(self, since: float) -> bool:
        """Return whether the sidecar has answered checks with no gap of `SLOW_SECONDS` from `since` until now."""
        return self._stall_ended_at <= since and asyncio.get_running_loop().time() - self._answered_at < SLOW_SECONDS

    async def check_contact(self) -> Contact:
        port, version = self.contact.app_port, self.contact.dapr_version
        try:
            metadata = await read_metadata(self._sidecar)
        except Exception as error:  # noqa: BLE001 - any error means no contact, and checks must continue
            self.contact = Contact(False, describe_error(error), port, version)
            return self.contact
        now = asyncio.get_running_loop().time()
        if now - self._answered_at >= SLOW_SECONDS:
            self._stall_ended_at = now
        self._answered_at, self.is_metadata_hidden = now, metadata is None
        if metadata:
            is_ok = metadata.is_connected
            port, version = metadata.app_connection_properties.port, metadata.runtime_version
            detail = f"the sidecar is {'' if is_ok else 'not '}connected to placement"
        else:
            is_ok = self._is_routing()
            detail = f"the sidecar hides its metadata, and {'Touches get' if is_ok else 'no Touch gets'} through"
        self.contact = Contact(is_ok, detail, port, version, sidecar_answered=True)
        return self.contact

    async def run_until_expired(
        self, timeout: float, period: float, on_change: Callable[[Contact, bool], None] = lambda *_: None
    ) -> None:
        """Check contact every `period` seconds, and return once it has been lost for `timeout` seconds.

        `on_change` receives the contact, and whether this is the first check.
        """
        clock, last_contact_at, was_ok = asyncio.get_running_loop().time, None, None
        while True:
            if (contact := await self.check_contact()).ok:
                last_contact_at = clock()
            if contact.ok != was_ok:
                on_change(contact, was_ok is None)
                was_ok = contact.ok
            if watchdog.is_expired(last_contact_at, clock(), timeout):
                return
            await asyncio.sleep(period if contact.ok else min(period, 0.25))
