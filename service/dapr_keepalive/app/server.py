"""Runs the command `serve`: the service with its HTTP port."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import uvicorn

from dapr_keepalive import __version__
from dapr_keepalive.app.listener import open_listener
from dapr_keepalive.app.service import Service
from dapr_keepalive.core import watchdog
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.web.access import AccessPolicy
from dapr_keepalive.web.connections import IdleLimitedProtocol
from dapr_keepalive.web.routes import create_app

log = structlog.get_logger()

SHUTDOWN_TIMEOUT_SECONDS = 2.0


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers. uvicorn's would raise SIGTERM again, and so exit with status 143."""
        yield


async def run_server(settings: Settings) -> int:
    """Serve until shutdown, and return the exit status. Raise `SettingError` if a setting cannot be used."""
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)

    async with Sidecar(settings.endpoint) as sidecar:
        service = Service(settings, sidecar)
        listener = open_listener(settings.keepalive_listen, "KEEPALIVE_LISTEN")
        token = settings.keepalive_admin_token
        host, port, *_ = listener.getsockname()
        access = AccessPolicy(
            token.get_secret_value() if token else None, host, port, settings.app_port, bool(settings.dapr_api_token)
        )
        config = uvicorn.Config(
            create_app(service, access),
            http=IdleLimitedProtocol,
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
        )
        server = _Server(config)
        _log_startup(service)

        web_task = asyncio.create_task(server.serve([listener]), name="web")
        service_task = asyncio.create_task(service.run(), name="service")
        stop_task = asyncio.create_task(stop_event.wait())
        done, _ = await asyncio.wait((web_task, service_task, stop_task), return_when=asyncio.FIRST_COMPLETED)

        # Stop intake, then cancel, then wait a bounded time.
        server.should_exit = server.force_exit = True
        service_task.cancel()
        await asyncio.wait((web_task, service_task), timeout=SHUTDOWN_TIMEOUT_SECONDS)
        if stop_task in done:
            log.info("stopped")
            return 0
        if error := done.pop().exception():
            log.error("the service failed", exc_info=error)
            return 1
        return watchdog.EXIT_STATUS


def _log_startup(service: Service) -> None:
    settings = service.settings
    log.info(
        "dapr-keepalive is starting",
        version=__version__,
        interval_seconds=settings.limits.interval,
        roster=service.source.name,
        signals=[loss_signal.name for loss_signal in service.signals],
        shard=str(settings.keepalive_shard),
    )
    address = settings.keepalive_listen.to_client_address()
    auth_option = "-u :$KEEPALIVE_ADMIN_TOKEN " if settings.keepalive_admin_token else ""
    log.info(f"to poke: curl -X POST {auth_option}http://{address}/admin/poke", page=f"http://{address}/")
    if service.blind_spot:
        log.warning("a host that joins goes unseen", advice=service.blind_spot)
