"""Reads a roster in this process, from the same settings that the service takes."""

import asyncio
import os
from unittest import mock

from dapr_keepalive.app.service import Service
from dapr_keepalive.core.model import Limits
from dapr_keepalive.core.roster.load import RosterLoad
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.keeper.loader import run_load
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar
from tests.rig.cluster import build_clean_env


class RosterReader:
    """Keeps one scheduler across loads, as the service does."""

    def __init__(self, **env):
        with mock.patch.dict(os.environ, build_clean_env(**env), clear=True):
            self.settings = Settings()
        self.scheduler = Scheduler(Limits())
        self.summary = None

    def load_roster(self, on_first_batch=None):
        """`on_first_batch` is called once, after the first batch that has records."""
        load = RosterLoad(self.scheduler, self.settings.rules)
        apply_batch, interruptions = load.apply_batch, [on_first_batch] if on_first_batch else []

        def apply_and_interrupt(batch, now):
            apply_batch(batch, now)
            if batch and interruptions:
                interruptions.pop()()

        async def run_one_load():
            async with Sidecar(self.settings.endpoint) as sidecar:
                return await run_load(load, Service(self.settings, sidecar).source)

        load.apply_batch = apply_and_interrupt
        self.summary = asyncio.run(run_one_load())
        return self

    @property
    def workers(self):
        return {
            (actor_type, name) for actor_type, type_state in self.scheduler.types.items() for name in type_state.table
        }

    @property
    def ids(self):
        return {name for _, name in self.workers}


def read_roster(**env):
    return RosterReader(**env).load_roster()


def read_ids(**env):
    """Return the workers' ids, and assert that the load is complete."""
    reader = read_roster(**env)
    assert reader.summary.error is None
    return reader.ids


def read_error(**env):
    """Return the load's error, and assert that it failed as a whole."""
    summary = read_roster(**env).summary
    assert summary.failed
    return summary.error
