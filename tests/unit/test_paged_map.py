"""A paged map agrees with a dict, through seeded changes, failed saves and reloads."""

import asyncio
import random

import pytest

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit import filters
from dapr_keepalive.kit.actors import paged_map
from dapr_keepalive.kit.actors.paged_map import MapFormat, PagedMap
from tests.rig.faulty_state import WRITE_FAULTS, FaultyState

FORMAT = MapFormat("map", str, versions=(1,))
KEYS = [*(f"key{number}" for number in range(25)), "$dollar", "a/b", "é"]


async def load_map(state):
    await (loaded := PagedMap(state, FORMAT)).load()
    return loaded


async def apply_random_changes(rng):
    state, expected = FaultyState(), {}
    stored_map = await load_map(state)
    for step in range(120):
        previous = dict(expected)
        for key in rng.sample(KEYS, rng.randint(1, 4)):
            if rng.random() < 0.3:
                stored_map.remove(key)
                expected.pop(key, None)
            else:
                expected[key] = str(step) * rng.choice([1, 10, 40])
                stored_map.put(key, expected[key])
        state.write_faults = [rng.choice([None] * 6 + [*WRITE_FAULTS]) for _ in range(4)]
        try:
            await stored_map.save()
        except SidecarError:  # Each key then has its old value or its new one.
            await stored_map.load()
            assert all(stored_map.get(key) in (previous.get(key), expected.get(key)) for key in KEYS)
            expected = dict(stored_map.iter_items())
        reloaded = await load_map(state)
        assert sorted(reloaded.iter_items()) == sorted(stored_map.iter_items()) == sorted(expected.items())
        assert len(stored_map) == len(expected) and stored_map.page_count <= len(KEYS)
        stored_map = rng.choice([stored_map, reloaded])
    state.write_faults = []
    await stored_map.erase()
    assert not state.values


@pytest.mark.parametrize("seed", range(20))
def test_a_map_keeps_every_saved_change(monkeypatch, seed):
    monkeypatch.setattr(paged_map, "PAGE_CHARACTERS", 100)
    asyncio.run(apply_random_changes(random.Random(seed)))


def test_a_change_writes_one_page_however_large_the_map_is():
    async def fill_map():
        stored_map = await load_map(state := FaultyState())
        for number in range(5000):
            stored_map.put(str(number), '"' * filters.MAX_BYTES if number % 500 == 0 else "x" * 100)
        await stored_map.save()
        state.written_byte_count = 0
        stored_map.put("new", "x" * 100)
        await stored_map.save()
        assert stored_map.page_count > 20 and 0 < state.written_byte_count < 3 * paged_map.PAGE_CHARACTERS

    asyncio.run(fill_map())
