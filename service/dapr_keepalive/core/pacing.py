"""Computes the delays after a failure, between Touches, and between the sweeps that signals request."""

import math
import random

MAX_BACKOFF_SECONDS = 30.0
MAX_JITTER_SECONDS = 0.5


def compute_backoff(failure_count: int, max_seconds: float = MAX_BACKOFF_SECONDS) -> float:
    """Return 1 s after the first failure, doubling up to `max_seconds`. Jitter is added after that limit."""
    return min(2.0 ** min(failure_count - 1, 64), max_seconds) + random.uniform(0, MAX_JITTER_SECONDS)


class RateLimiter:
    """Allows at most `per_second` events in any one second."""

    SLACK_SECONDS = 0.02
    """Timers fire late. Up to this much delay is recovered, and the spacing is widened to compensate."""

    def __init__(self, per_second: float) -> None:
        self._spacing_seconds = (1 + self.SLACK_SECONDS) / per_second
        self.ready_at = -math.inf

    def consume_token(self, now: float) -> None:
        self.ready_at = max(self.ready_at, now - self.SLACK_SECONDS) + self._spacing_seconds


class TokenBucket:
    """Holds 20 tokens, and gains one every 30 s or every two durations of the work, whichever is longer."""

    CAPACITY = 20
    REFILL_SECONDS = 30.0

    def __init__(self, spacing_seconds: float = 0.25) -> None:
        """Requests within `spacing_seconds` of each other count as one event, and share one token."""
        self.ready_at = -math.inf
        self._spacing_seconds = spacing_seconds
        self._token_count = float(self.CAPACITY)
        self._consumed_at = -math.inf

    def consume_token(self, now: float, work_seconds: float = 0) -> None:
        refill_seconds = max(self.REFILL_SECONDS, 2 * work_seconds)
        self._token_count = min(self.CAPACITY, self._token_count + (now - self._consumed_at) / refill_seconds) - 1
        self._consumed_at = now
        self.ready_at = now + max(self._spacing_seconds, (1 - self._token_count) * refill_seconds)
