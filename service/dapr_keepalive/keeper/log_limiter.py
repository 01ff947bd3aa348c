"""Limits the rate of log lines during an outage."""

import asyncio

import structlog

from dapr_keepalive.core.pacing import TokenBucket

log = structlog.get_logger()


class LogLimiter:
    """Writes a line if a token is available, and counts the lines that it suppresses."""

    def __init__(self) -> None:
        self._tokens = TokenBucket(spacing_seconds=0)
        self._suppressed_count = 0

    def write_line(self, level: str, message: str, **fields: object) -> None:
        now = asyncio.get_running_loop().time()
        if now < self._tokens.ready_at:
            self._suppressed_count += 1
            return
        self._tokens.consume_token(now)
        if self._suppressed_count:
            fields["similar_lines_left_out"], self._suppressed_count = self._suppressed_count, 0
        getattr(log, level)(message, **fields)
