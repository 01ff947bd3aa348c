"""Counts the attempts at the head of a queue, and decides when the next one is due."""

import math
from collections.abc import Hashable

from dapr_keepalive.core.pacing import compute_backoff

MAX_HALVINGS = 7
STREAK_GAP_SECONDS = 30.0
"""Two failed messages that are further apart than this are not in one streak."""


class AttemptCounter:
    """Each message that fails in a streak halves the retry delays, so that a long streak drains quickly."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._attempt_count = 0
        self._retry_at = -math.inf
        self._streak_length = 0
        self._last_failed_at = -math.inf

    def get_retry_time(self, key: Hashable) -> float:
        return self._retry_at if key == self._key else -math.inf

    def add_attempt(self, key: Hashable, now: float) -> int:
        """Schedule the next attempt, and return the message's total."""
        self._select_key(key)
        if now - self._last_failed_at > STREAK_GAP_SECONDS:
            self._streak_length = 0
        self._attempt_count += 1
        self._retry_at = now + compute_backoff(self._attempt_count) / 2 ** min(self._streak_length, MAX_HALVINGS)
        return self._attempt_count

    def postpone_attempt(self, key: Hashable, now: float, seconds: float | None = None) -> None:
        """Schedule the next attempt without counting one."""
        self._select_key(key)
        self._retry_at = now + (seconds or compute_backoff(1))

    def record_failed_message(self, now: float) -> None:
        self._key = None
        self._streak_length += 1
        self._last_failed_at = now

    def record_success(self) -> None:
        self._key = None
        self._streak_length = 0

    def _select_key(self, key: Hashable) -> None:
        if key != self._key:
            self._key, self._attempt_count = key, 0
