"""Monitors actors without the kit. Only the service can reactivate them, and an active one counts as subscribed."""

import json
import time
from contextlib import suppress
from http.client import HTTPException
from urllib.request import urlopen

from tests.rig.background import BackgroundThread
from tests.rig.cluster import generate_ids
from tests.soak.verdicts import PERIOD_SECONDS, is_green

PLAIN_ACTOR_IDS = frozenset(generate_ids(40, "plain"))


class PlainActorMonitor(BackgroundThread):
    """Measures how long `replica` stays green while, by the hosts' own records, one of these actors is inactive."""

    def __init__(self, cluster, replica):
        super().__init__()
        self._cluster, self._replica = cluster, replica
        self._max_false_green_seconds = 0.0
        for actor_id in PLAIN_ACTOR_IDS:
            assert cluster.call_actor(actor_id, "Save", {"status": "running"}, "PlainActor")[0] == 200

    def get_max_false_green_seconds(self):
        assert self.is_alive() or self._stop_event.is_set()
        return self._max_false_green_seconds

    def are_all_active(self):
        """A host that does not answer has no active actor."""
        active_ids = set()
        for host in list(self._cluster.hosts):
            url = f"http://127.0.0.1:{host.port}/active"
            with suppress(OSError, ValueError, HTTPException), urlopen(url, timeout=2) as response:
                active_ids.update(json.load(response))
        return active_ids >= PLAIN_ACTOR_IDS

    def run(self):
        false_green_since = None
        while not self._stop_event.wait(PERIOD_SECONDS):
            sampled_at = time.monotonic()
            if not self.are_all_active() and is_green(self._replica):
                false_green_since = false_green_since or sampled_at
                self._max_false_green_seconds = max(self._max_false_green_seconds, time.monotonic() - false_green_since)
            else:
                false_green_since = None
