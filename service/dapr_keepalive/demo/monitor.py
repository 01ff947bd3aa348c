"""Shows the demo's live view. It publishes each message once, and reads the hosts' log to see which were handled."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.demo.cluster import SidecarProcess

PUBLISH_INTERVAL_SECONDS = 0.2
_SILENCE_THRESHOLD_SECONDS = 0.8
_WAIT_TIMEOUT_SECONDS = 30


class TrafficMonitor:
    """A worker counts as listening while it handles recently published messages."""

    def __init__(self, console: Console, publisher: SidecarProcess, handled_log: Path, workers: list[str]) -> None:
        self.is_paused = False
        self._console = console
        self._publisher = publisher
        self._handled_log = handled_log
        self._workers = workers
        self._sequence_numbers = count()
        self._sent_at_by_number: dict[int, float] = {}
        self._delays: dict[str, list[float]] = {}
        self._last_handled_at: dict[str, float] = {}

    @property
    def listening_count(self) -> int:
        return sum(map(self._is_listening, self._workers))

    @property
    def unhandled_count(self) -> int:
        return len(self._sent_at_by_number)

    def list_delays(self) -> list[float]:
        return [delay for worker in self._workers for delay in self._delays.get(worker, ())]

    def reset_counts(self) -> None:
        self._sent_at_by_number, self._delays, self._last_handled_at = {}, {}, {}

    def publish_messages(self, workers: Iterable[str], *, is_counted: bool = True) -> None:
        for worker in workers:
            number = next(self._sequence_numbers)
            if is_counted:
                self._sent_at_by_number[number] = time.time()
            status = None
            with suppress(OSError):
                status, _ = self._publisher.send_request("POST", f"publish/pubsub/orders-{worker}", {"number": number})
            if status != 204:
                self._sent_at_by_number.pop(number, None)

    async def wait_until_all_listen(self) -> float:
        """Return the seconds that the wait took."""
        return await self.wait_until(lambda: self.listening_count == len(self._workers), "every worker to listen")

    async def wait_until(self, condition: Callable[[], bool], description: str) -> float:
        started_at = time.monotonic()
        while not condition():
            if time.monotonic() - started_at > _WAIT_TIMEOUT_SECONDS:
                raise KeepaliveError(f"the demo timed out after {_WAIT_TIMEOUT_SECONDS} s waiting for {description}")
            await asyncio.sleep(0.02)
        return time.monotonic() - started_at

    @asynccontextmanager
    async def show_live(self) -> AsyncIterator[None]:
        self._handled_log.touch()
        with (
            self._handled_log.open() as handled_log,
            Live(self, console=self._console, transient=True, refresh_per_second=10),
        ):
            publish_task = asyncio.create_task(self._publish_periodically(handled_log))
            try:
                yield
            finally:
                publish_task.cancel()

    def __rich__(self) -> Text:
        text = Text("\n   ")
        for worker in self._workers:
            text.append(*(("● ", "green") if self._is_listening(worker) else ("○ ", "red")))
        return text.append(f" {self.listening_count} listening, {len(self._workers) - self.listening_count} silent")

    def _is_listening(self, worker: str) -> bool:
        return time.time() - self._last_handled_at.get(worker, 0) < _SILENCE_THRESHOLD_SECONDS

    async def _publish_periodically(self, handled_log: TextIO) -> None:
        while True:
            if not self.is_paused:
                await asyncio.to_thread(self.publish_messages, self._workers)
            await asyncio.sleep(PUBLISH_INTERVAL_SECONDS)
            for worker, number, handled_at in map(str.split, handled_log.readlines()):
                if sent_at := self._sent_at_by_number.pop(int(number), None):
                    self._delays[worker] = [*self._delays.get(worker, ())[-999:], float(handled_at) - sent_at]
                    self._last_handled_at[worker] = float(handled_at)
