"""Tests the timer under wall clock jumps, and the watchdog."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from dapr_keepalive.app.timer import run_timer
from dapr_keepalive.core import watchdog
from dapr_keepalive.sidecar import contact, metadata
from tests.rig.fakes import get_loop_time, run_in_background

INTERVAL_SECONDS = 600


@pytest.fixture
def wall_clock(monkeypatch):
    """Replace APScheduler's clock with virtual time plus an `offset` that the test sets."""

    class WallClock(datetime):
        offset = 0

        @classmethod
        def now(cls, tz=None):
            return (datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=get_loop_time() + cls.offset)).astimezone(tz)

    for module in ("apscheduler.schedulers.base", "apscheduler.executors.base", "apscheduler.job"):
        monkeypatch.setattr(f"{module}.datetime", WallClock, raising=False)
    return WallClock


@pytest.mark.looptime
@pytest.mark.parametrize("jump_intervals", [0, 100, 2_000_000, 0.4, -0.4, -4, -100_000])
@pytest.mark.parametrize("jump_at_seconds", [10, 900, 1199])
async def test_the_timer_keeps_its_interval_when_the_wall_clock_jumps(wall_clock, jump_intervals, jump_at_seconds):
    tick_times = [get_loop_time()]
    async with run_in_background(run_timer(INTERVAL_SECONDS, lambda: tick_times.append(get_loop_time()))):
        await asyncio.sleep(jump_at_seconds)
        wall_clock.offset = jump_intervals * INTERVAL_SECONDS
        await asyncio.sleep(10.5 * INTERVAL_SECONDS - jump_at_seconds)
    assert len(tick_times) == 11
    assert all(abs(later - earlier - INTERVAL_SECONDS) < 1 for earlier, later in pairwise(tick_times))


@pytest.mark.parametrize(
    ("last_contact_at", "timeout", "expired"), [(None, 900, False), (0, 0, False), (101, 900, False), (100, 900, True)]
)
def test_the_watchdog_expires_only_after_a_first_contact_and_with_a_nonzero_timeout(last_contact_at, timeout, expired):
    assert watchdog.is_expired(last_contact_at, 1000, timeout) is expired


@pytest.mark.looptime
async def test_a_check_that_raises_counts_as_no_contact_and_does_not_stop_the_watch_early(monkeypatch):
    started_at = get_loop_time()

    async def read_metadata(_):
        if not 2000 <= get_loop_time() - started_at < 2010:
            raise RuntimeError("anything at all")
        return metadata.Metadata(actor_runtime=metadata._ActorRuntime("placement: connected"))

    monkeypatch.setattr(contact, "read_metadata", read_metadata)
    await contact.ContactWatch(None).run_until_expired(900, period=1)
    assert get_loop_time() - started_at == pytest.approx(2910, abs=1.5)
