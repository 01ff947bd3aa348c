"""A router's log, journal and store lose and repeat nothing, through seeded interleavings of their operations."""

import asyncio
import random
from collections import deque
from contextlib import suppress
from itertools import count

import pytest

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.router import journal as journal_module
from dapr_keepalive.kit.router.journal import MERGE_TIERS, SEGMENT_BYTES, SEGMENTS_PER_TIER, Journal
from dapr_keepalive.kit.router.journal_store import JournalStore
from dapr_keepalive.kit.router.log import MessageLog
from tests.rig.faulty_state import WRITE_FAULTS, FaultyState

STEP_WEIGHTS = {
    "append": 60,
    "finish": 50,
    "prepare": 10,
    "write": 40,
    "fail": 10,
    "load": 4,
    "discard": 2,
    "replace": 1,
}


def get_number(entry):
    return int(entry.payload[:8])


class JournalDriver:
    """It plays the broker and the subscribers, and knows from their side alone what the log must have."""

    def __init__(self, rng, tokens):
        self.rng, self.state = rng, FaultyState()
        self.waiting = {token: deque() for token in tokens}
        """The numbers of the messages that each subscriber has not finished."""
        self.repeatable = {token: [] for token in tokens}
        """It has finished these since the last confirmed batch was prepared."""
        self.acknowledged = set()
        self._numbers = count()
        self._covered_counts = {}

    async def load_log(self):
        self.state.write_faults = []
        self.store, self.log = JournalStore(self.state), MessageLog()
        await self.store.claim_journal()
        self.journal = Journal(self.log, self.waiting, persist_delay_seconds=0, is_paused=lambda: False)
        self.journal.restore_segments(self.store.index, await self.store.read_segments())
        for token, waiting in self.waiting.items():
            restored = self.list_backlog(token)
            assert restored == sorted(set(restored)), "a backlog is out of order, or has a duplicate"
            assert self.acknowledged.intersection(waiting) <= set(restored), "an acknowledged message is lost"
            assert set(restored) <= {*waiting, *self.repeatable[token]}, "a finished message has returned"
            self.waiting[token], self.repeatable[token] = deque(restored), []
            self.acknowledged.update(restored)

    def list_backlog(self, token):
        return list(map(get_number, self.log.backlogs[token].entries)) if token in self.log.backlogs else []

    def append_message(self, tokens, byte_count):
        number = next(self._numbers)
        for token in tokens:
            self.waiting[token].append(number)
        payload = b"%08d" % number + bytes(byte_count)
        self.log.append_message(payload, 0, tuple(tokens), lambda: self.acknowledged.add(number))

    def finish_messages(self, token, message_count):
        if message_count := min(message_count, len(self.waiting[token])):
            assert self.list_backlog(token) == list(self.waiting[token])
            self.repeatable[token] += (self.waiting[token].popleft() for _ in range(message_count))
            self.log.advance_cursor(token, self.log.backlogs[token].entries[message_count - 1].sequence)

    def replace_subscriber(self, token):
        self.log.advance_cursor(token, self.log.next_sequence)
        del self.waiting[token], self.repeatable[token]
        self.waiting[token + "'"], self.repeatable[token + "'"] = deque(), []

    def discard_unstored(self):
        for token, waiting in self.waiting.items():
            self.waiting[token] = deque(number for number in waiting if number in self.acknowledged)
        self.log.discard_unstored()

    def prepare_batch(self):
        if not self.journal.unconfirmed_batch:
            self._covered_counts = {token: len(numbers) for token, numbers in self.repeatable.items()}
        return self.journal.prepare_batch(0)

    async def write_batch(self, write_faults=()):
        batch, self.state.write_faults = self.prepare_batch(), list(write_faults)
        with suppress(SidecarError):
            await self.store.write_batch(batch)
            self.journal.confirm_batch(batch)
            for token, numbers in self.repeatable.items():
                del numbers[: self._covered_counts.get(token, 0)]

    async def flush_log(self):
        for _ in range(1000):
            if self.journal.write_due_at is None:
                return
            await self.write_batch()
        pytest.fail("the journal never stops writing")

    async def run_random_step(self, byte_counts):
        rng, tokens = self.rng, list(self.waiting)
        match rng.choices(list(STEP_WEIGHTS), STEP_WEIGHTS.values())[0]:
            case "append":
                self.append_message(rng.sample(tokens, rng.randint(1, 3)), rng.choice(byte_counts))
            case "finish":  # The first subscribers are the fastest.
                self.finish_messages(tokens[int(len(tokens) * rng.random() ** 3)], rng.choice([1, 1, 3]))
            case "prepare":
                self.prepare_batch()
            case "write":
                await self.write_batch()
            case "fail":
                await self.write_batch([None] * rng.randint(0, 1) + [rng.choice(WRITE_FAULTS)])
            case "load":
                await self.load_log()
            case "discard" if not self.journal.unconfirmed_batch:
                self.discard_unstored()
            case "replace":
                self.replace_subscriber(rng.choice(tokens))

    async def check_that_draining_empties_the_store(self):
        for token, waiting in self.waiting.items():
            self.finish_messages(token, len(waiting))
        await self.flush_log()
        assert self.log.byte_count == 0 and self.store.index.segments == self.store.index.obsolete == ()
        await self.store.erase_segments()
        assert not self.state.values


async def run_random_steps(seed, step_count, byte_counts):
    await (driver := JournalDriver(random.Random(seed), "abcdef")).load_log()
    for _ in range(step_count):
        await driver.run_random_step(byte_counts)
    await driver.flush_log()
    assert all(driver.acknowledged.issuperset(waiting) for waiting in driver.waiting.values())
    await driver.load_log()
    await driver.check_that_draining_empties_the_store()


@pytest.mark.parametrize("segments_per_tier", [2, SEGMENTS_PER_TIER])
@pytest.mark.parametrize("seed", range(15))
def test_any_interleaving_loses_and_repeats_nothing(monkeypatch, seed, segments_per_tier):
    monkeypatch.setattr(journal_module, "SEGMENTS_PER_TIER", segments_per_tier)
    asyncio.run(run_random_steps(seed, 500, [0, 100, 100, 20_000]))


@pytest.mark.parametrize("seed", range(4))
def test_large_messages_fit_the_stores_limits(seed):
    asyncio.run(run_random_steps(seed, 120, [100, 100_000, 300_000, 1_500_000]))


def test_a_sparse_backlog_keeps_few_segments_and_little_dead_content():
    """Each write has a large message that is finished at once, and a small one that stays."""

    async def fill_log():
        await (driver := JournalDriver(random.Random(1), ["fast", "stopped"])).load_log()
        max_segment_count = len(MERGE_TIERS) * SEGMENTS_PER_TIER + 8
        for _ in range(1000):
            driver.append_message(["fast"], 20_000)
            driver.append_message(["fast", "stopped"], 1000)
            await driver.write_batch()
            driver.finish_messages("fast", 2)
            assert len(driver.state.values) <= max_segment_count + SEGMENTS_PER_TIER
            assert sum(map(len, driver.state.values.values())) <= 2 * driver.log.byte_count + 4 * SEGMENT_BYTES
        assert driver.state.written_byte_count < 1.7 * 1000 * 21_000, "merges write too much"
        await driver.load_log()
        await driver.check_that_draining_empties_the_store()

    asyncio.run(fill_log())
