"""Runs the demo: a host is killed with no service, with the timer, and with signals.

It then shows a failing worker, a slow worker and a deploy.
"""

import asyncio
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from pydantic import SecretStr
from rich.console import Console

from dapr_keepalive import eventloop
from dapr_keepalive.app.oneshot import run_single_sweep
from dapr_keepalive.app.service import Service
from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.demo.cluster import LOOPBACK, LocalCluster, is_dapr_installed, send_http_request
from dapr_keepalive.demo.environment import DemoEnvironment
from dapr_keepalive.demo.monitor import PUBLISH_INTERVAL_SECONDS, TrafficMonitor
from dapr_keepalive.demo.processes import allocate_port
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar

WORKERS = [f"w{number:02}" for number in range(1, 13)]
ROSTER = "kit://WorkerActor"
DEAF_SECONDS = 3
SHORT_INTERVAL_SECONDS = 8
BACKLOG_SIZE = 25


def run_demo(use_stand_in: bool, keep_running: bool) -> None:
    # Each of these unwinds like Ctrl-C, which ends every child. A background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: signal.raise_signal(signal.SIGINT))
    with tempfile.TemporaryDirectory(prefix="keepalive-demo-") as name:
        cluster = LocalCluster(
            Path(name), Path(name) / "components", is_real_dapr=is_dapr_installed() and not use_stand_in
        )
        eventloop.run(_start_and_run(Console(highlight=False), DemoEnvironment(cluster), keep_running))


async def _start_and_run(console: Console, environment: DemoEnvironment, keep_running: bool) -> None:
    """On the event loop, Ctrl-C interrupts only at an `await`, so every child that starts is also recorded."""
    console.print(f"Running on {environment.description}.")
    # The children are killed first, because the loop's exit joins threads that wait for them.
    with environment.cluster:
        await environment.start()
        await _Scenario(console, environment).run_steps(keep_running)


class _Scenario:
    def __init__(self, console: Console, environment: DemoEnvironment) -> None:
        self._print = console.print
        self._environment = environment
        self._monitor = TrafficMonitor(console, environment.publisher, environment.handled_log, WORKERS)
        # The environment is not read, because its settings are for the user's own workers.
        self._settings = Settings.model_construct(
            dapr_http_port=environment.client.http_port, keepalive_roster=SecretStr(ROSTER)
        )

    async def run_steps(self, keep_running: bool) -> None:
        self._print(f"Starting {len(WORKERS)} Python SDK actors, and publishing to each five times a second.")
        self._print("A worker counts as listening only while the host reports handling its messages.")
        await self._start_workers(WORKERS)
        async with self._monitor.show_live():
            await self._monitor.wait_until_all_listen()
            await self._show_no_service()
            self._print(f"\n[bold]2. The timer alone[/], every {SHORT_INTERVAL_SECONDS} s here and 600 s by default")
            timer_gap = await self._measure_deaf_gap(
                runtime_worker_poke_interval_seconds=SHORT_INTERVAL_SECONDS,
                keepalive_probe_seconds=0,
                keepalive_refresh_seconds=0,
            )
            self._print("\n[bold]3. Signals[/], with default settings and the timer at 600 s")
            signal_gap = await self._measure_deaf_gap()
            page_url = await self._show_isolation()
            await self._show_deploy()
            self._print(
                f"\nDeaf gap: endless alone, {timer_gap:.1f} s with the timer, "
                f"[bold]{signal_gap:.1f} s[/] with signals."
            )
            if keep_running:
                self._monitor.is_paused = False
                self._print(f"\nThe status page is at [bold]{page_url}[/].")
                self._print(f"Try `dapr-keepalive status --url {page_url}`, or `poke`. Ctrl-C ends it all.")
                await asyncio.Event().wait()

    async def _show_no_service(self) -> None:
        self._print("\n[bold]1. No service[/]")
        await self._kill_host()
        await asyncio.sleep(DEAF_SECONDS)
        listening_count = self._monitor.listening_count
        self._print(f"   {DEAF_SECONDS} s later, {listening_count} of {len(WORKERS)} listen, since nothing calls them.")
        report, _ = await run_single_sweep(self._settings, None)
        await self._monitor.wait_until_all_listen()
        self._print(f"   One sweep touched {report.touched}, and {report.healed} healed. All listen again.")

    async def _measure_deaf_gap(self, **setting_overrides: float) -> float:
        async with self._run_service(self._settings.model_copy(update=setting_overrides)):
            await self._kill_host()
            gap = await self._monitor.wait_until_all_listen()
        self._print(f"   All {len(WORKERS)} listen again {gap:.1f} s later.")
        return gap

    async def _show_isolation(self) -> str:
        """Start the service as a separate process, and add a slow and a failing worker. Return the page's URL."""
        monitor, port = self._monitor, allocate_port()
        self._print(
            f"\n[bold]4. Faulty workers[/]: one worker raises, and a slow one gets {BACKLOG_SIZE} messages at once"
        )
        await self._start_workers(["slow", "broken"])
        settings = self._environment.client.env | {"KEEPALIVE_ROSTER": ROSTER, "KEEPALIVE_LISTEN": f"{LOOPBACK}:{port}"}
        service = self._environment.cluster.start_process(
            "service", [sys.executable, "-m", "dapr_keepalive", "serve"], settings
        )
        await asyncio.to_thread(
            service.wait_until, lambda: send_http_request(port, "GET", "/readyz")[0] == 200, "the service"
        )
        monitor.reset_counts()
        await asyncio.to_thread(monitor.publish_messages, ["broken"], is_counted=False)
        await asyncio.to_thread(monitor.publish_messages, ["slow"] * BACKLOG_SIZE)
        await asyncio.sleep(2.5)
        await monitor.wait_until_all_listen()
        delays = monitor.list_delays()
        self._print(f"   The others handled {len(delays)} messages, the latest after {max(delays):.2f} s.")
        return f"http://{LOOPBACK}:{port}"

    async def _show_deploy(self) -> None:
        monitor, is_rolling = self._monitor, bool(self._environment.redis_program)
        self._print("\n[bold]5. A deploy[/], while the slow worker is still behind")
        if not is_rolling:
            self._print("   This broker keeps nothing, so publishing pauses. With Dapr and redis-server, it goes on.")
            monitor.is_paused = True
            await asyncio.sleep(3 * PUBLISH_INTERVAL_SECONDS)
        await self._environment.replace_host()
        self._print(f"   The host is replaced, and {monitor.unhandled_count} messages wait.")
        if is_rolling:
            await asyncio.sleep(2)
            monitor.is_paused = True
            await asyncio.sleep(2 * PUBLISH_INTERVAL_SECONDS)
        await monitor.wait_until(lambda: not monitor.unhandled_count, "every message to be handled")
        delay = (
            f" But for the slow worker's, none waited over [bold]{max(monitor.list_delays()):.1f} s[/]."
            if is_rolling
            else ""
        )
        self._print(f"   Every message was handled.{delay}")

    async def _start_workers(self, workers: list[str]) -> None:
        async with Sidecar(self._settings.endpoint) as sidecar:
            for worker in workers:
                await sidecar.call_api("POST", f"actors/WorkerActor/{worker}/method/Start", timeout=15)

    async def _kill_host(self) -> None:
        self._environment.kill_and_restart_host()
        self._monitor.reset_counts()
        self._print("   The host is killed.")
        await asyncio.to_thread(self._environment.host.wait_until_ready)
        self._print("   A new one is up.")

    @asynccontextmanager
    async def _run_service(self, settings: Settings) -> AsyncIterator[None]:
        async with Sidecar(settings.endpoint) as sidecar:
            service = Service(settings, sidecar)
            service_task = asyncio.create_task(service.run())
            try:
                if not (await service.keeper.run_sweep("startup")).is_clean:
                    raise KeepaliveError("the demo's first sweep failed")
                yield
            finally:
                service_task.cancel()
                await asyncio.wait([service_task])
