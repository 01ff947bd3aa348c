"""Shows on standard error that a command is still working."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress

from dapr_keepalive.app.oneshot import ProgressCallback
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.core.text import escape_unprintable

NOTICE_INTERVAL_SECONDS = 2.0


@contextmanager
def show_progress_bar(label: str) -> Iterator[ProgressCallback | None]:
    """Yield None unless standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True, soft_wrap=True), transient=True, redirect_stdout=False
    ) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


def create_progress_printer(label: str) -> ProgressCallback:
    """Return a callback that prints a line periodically, for output that is not a terminal."""
    printed_at = time.monotonic()

    def print_progress(done: int, total: int) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at >= NOTICE_INTERVAL_SECONDS:
            printed_at = time.monotonic()
            print(f"{label}: {done:,} of {total:,} workers", file=sys.stderr)

    return print_progress


@contextmanager
def announce_wait(worker: WorkerId) -> Iterator[None]:
    """Print one line if the block, which must run on the event loop, is slow."""
    text = escape_unprintable(f"Waiting for {worker.actor_type}/{worker.id}. A call waits for any running handler.")
    timer = asyncio.get_running_loop().call_later(NOTICE_INTERVAL_SECONDS, lambda: print(text, file=sys.stderr))
    try:
        yield
    finally:
        timer.cancel()
