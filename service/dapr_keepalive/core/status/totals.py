"""Keeps the totals since start-up, the recent sweeps, and counts for each minute of the last hour."""

from collections import Counter, deque

from dapr_keepalive.core.model import Outcome, Reason, Report
from dapr_keepalive.core.status.values import Counts, Minute, PastSweep

SUCCESS = "success"
TIMELINE_MINUTES = 60


class Totals:
    """Totals never decrease. Clean and failed sweeps are kept apart, so clean ones never evict a failed one."""

    def __init__(self, started_at: float = 0) -> None:
        self.started_at = started_at
        self._touch_counts = dict.fromkeys((SUCCESS, *Reason), 0)
        self._healed_count = self._overrun_count = 0
        self._sweep_counts: Counter[str] = Counter()
        self._clean_reports: deque[tuple[float, Report]] = deque(maxlen=20)
        self._failed_reports: deque[tuple[float, Report]] = deque(maxlen=10)
        self._failed_by_minute: Counter[int] = Counter()
        self._healed_by_minute: Counter[int] = Counter()

    def record_touch(self, outcome: Outcome, now: float, *, was_failing: bool) -> None:
        if outcome.reason or outcome.healed or was_failing:
            minutes = self._failed_by_minute if outcome.reason else self._healed_by_minute
            minutes[self._get_minute(now)] += 1
            if len(minutes) > TIMELINE_MINUTES:
                del minutes[min(minutes)]
        self._touch_counts[outcome.reason or SUCCESS] += 1
        self._healed_count += outcome.healed

    def record_sweep(self, report: Report, now: float) -> None:
        self._sweep_counts[report.trigger] += 1
        (self._clean_reports if report.is_clean else self._failed_reports).append((now, report))

    def record_overrun(self) -> None:
        self._overrun_count += 1

    def get_counts(self) -> Counts:
        return Counts(dict(self._touch_counts), self._healed_count, dict(self._sweep_counts), self._overrun_count)

    def get_timeline(self, now: float) -> list[Minute]:
        minutes = range(self._get_minute(now) + 1 - TIMELINE_MINUTES, self._get_minute(now) + 1)
        return [Minute(self._failed_by_minute[minute], self._healed_by_minute[minute]) for minute in minutes]

    def _get_minute(self, now: float) -> int:
        """Count minutes from start-up, so that no event falls into a minute that the page shows as unobserved."""
        return int((now - self.started_at) // 60)

    def list_recent_sweeps(self, now: float) -> list[PastSweep]:
        newest_first = sorted([*self._clean_reports, *self._failed_reports], key=lambda entry: entry[0], reverse=True)
        return [PastSweep(round(now - ended_at, 3), report) for ended_at, report in newest_first]
