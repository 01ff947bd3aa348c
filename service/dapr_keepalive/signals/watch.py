"""Keeps a signal running, and forwards its hints."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import structlog

from dapr_keepalive.core.model import Hint
from dapr_keepalive.core.ports import Signal
from dapr_keepalive.supervisor import Supervisor

log = structlog.get_logger()

MAX_RETRY_SECONDS = 2.0
"""The limit is short because losses go undetected while a signal is down, and a retry is only one request."""


def supervise_signal(signal: Signal, on_hint: Callable[[Hint], None]) -> Supervisor:
    async def forward_hints() -> AsyncGenerator[None]:
        async with aclosing(signal.iter_hints()) as hints:
            async for hint in hints:
                yield
                if hint:
                    on_hint(hint)

    def log_change(problem: str | None) -> None:
        if problem:
            log.warning("signal broken; the timer still runs", signal=signal.name, error=problem)
        else:
            log.info("signal works again", signal=signal.name)

    return Supervisor(signal.name, forward_hints, log_change, MAX_RETRY_SECONDS)
