"""Compares each replica's verdict with the messages that the hosts handle."""

import json
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from http.client import HTTPException
from urllib.request import Request, urlopen

from tests.rig.background import BackgroundThread
from tests.rig.traffic import HandledLog

PERIOD_SECONDS = 0.5
GREEN = "green"
EXPECTED_WARNING = "waiting for stopped workers"
"""The soak always has such messages. Alone this counts as green, since it does not say that any worker may be deaf."""


class VerdictMonitor(BackgroundThread):
    """Each of the flows' workers is sent more than one message a second, so one that handles none is deaf."""

    def __init__(self, cluster, replicas, flows):
        super().__init__()
        self._replicas, self._flows = replicas, flows
        self._log = HandledLog(cluster.handled_log.path)
        self._max_false_green_seconds = 0.0
        self.verdict_counts = Counter()
        """The number of samples of each verdict, by its result of `read_verdict`."""

    def get_max_false_green_seconds(self):
        """Return the longest time that one status page stayed green while one running worker handled no message."""
        assert self.is_alive() or self._stop_event.is_set()
        return self._max_false_green_seconds

    def run(self):
        last_handled_at, green_since, read_entry_count = defaultdict(time.time), {}, 0
        while not self._stop_event.wait(PERIOD_SECONDS):
            for replica in self._replicas:
                self.verdict_counts[verdict := read_verdict(replica)] += 1
                green_since[replica] = (green_since.get(replica) or time.time()) if verdict == GREEN else None
            entries, now = self._log.read_entries(), time.time()
            last_handled_at.update((worker, handled_at) for worker, _, handled_at in entries[read_entry_count:])
            read_entry_count = len(entries)
            for worker, _, restarted_at in (each for flow in self._flows for each in flow.list_stop_intervals()[-2:]):
                last_handled_at[worker] = max(last_handled_at[worker], min(restarted_at, now))
            deaf_since = min(last_handled_at[worker] for flow in self._flows for worker in flow.workers)
            for since in filter(None, green_since.values()):
                self._max_false_green_seconds = max(self._max_false_green_seconds, now - max(since, deaf_since))


def is_green(replica):
    return read_verdict(replica) == GREEN


def read_verdict(replica):
    """Return `GREEN`, or the headline without its numbers. If `replica` does not respond, its page is not green."""
    request = Request(f"http://127.0.0.1:{replica.port}/admin/status", headers=replica.headers)
    with suppress(OSError, ValueError, HTTPException), urlopen(request, timeout=4) as response:
        verdict = json.load(response)["verdict"]
        is_expected = verdict["headline"].endswith(EXPECTED_WARNING) and "Also:" not in verdict["detail"]
        return GREEN if verdict["level"] == "good" or is_expected else re.sub(r"\d+", "N", verdict["headline"])
    return "no response"
