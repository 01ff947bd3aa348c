"""Publishes numbered messages, each once, and reads the hosts' log to see which were handled."""

import json
import time
from collections import deque
from contextlib import suppress
from itertools import count

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.demo.processes import wait_until
from tests.rig.background import BackgroundThread


class HandledLog:
    """Reads the lines of `[worker, value, time]` that hosts append to `path`."""

    def __init__(self, path):
        self.path = path
        self._lines = []
        self._offset = 0
        path.touch()

    def read_entries(self):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            complete_lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._offset += len(complete_lines)
        self._lines += map(json.loads, complete_lines.splitlines())
        return self._lines

    def list_values(self, worker):
        return [value for name, value, _ in self.read_entries() if name == worker]


class Traffic(BackgroundThread):
    """Inside its `with` block, it publishes `rate` messages a second, round-robin. Each is `[worker, serial]`."""

    _serials = count()

    def __init__(self, cluster, workers, rate, topic=None, has_subjects=False):
        """With `has_subjects`, each event's subject is its worker."""
        super().__init__()
        self._has_subjects = has_subjects
        self.sent_at = {}
        """The start time of each publish that Dapr accepted, by serial."""
        self.refused_serials = set()
        """The broker may still have applied these publishes."""
        self._untaken = deque()
        self._cluster, self._workers, self._rate, self._topic = cluster, workers, rate, topic

    @property
    def refused_count(self):
        return len(self.refused_serials)

    def run(self):
        due_at = time.monotonic()
        for number in count():
            due_at = max(due_at + 1 / self._rate, time.monotonic() - 1)
            if self._stop_event.wait(due_at - time.monotonic()):
                return
            self.send_message(self._workers[number % len(self._workers)])

    def send_message(self, worker):
        serial, started_at = next(self._serials), time.time()
        try:
            if self._has_subjects:
                self._cluster.publish_event(self._topic, [worker, serial], subject=worker)
            else:
                self._cluster.publish_message(self._topic or worker, [worker, serial])
        except AssertionError, OSError:
            self.refused_serials.add(serial)
        else:
            self.sent_at[serial] = started_at
            self._untaken.append((serial, worker))

    def pop_sent(self):
        """Return the worker of each message that was sent since the last call, by serial."""
        return dict(self._untaken.popleft() for _ in range(len(self._untaken)))

    def get_handled_times(self):
        """Return the times at which each message was handled, by serial."""
        times = {serial: [] for serial in list(self.sent_at)}
        for _, value, handled_at in self._cluster.handled_log.read_entries():
            if isinstance(value, list) and value[1] in times:
                times[value[1]].append(handled_at)
        return times

    def list_missing(self):
        return [serial for serial, times in self.get_handled_times().items() if not times]

    def wait_until_handled(self, timeout=40):
        """Wait until every message is handled or `timeout` expires. Return the serials that are not handled."""
        with suppress(KeepaliveError):
            wait_until(lambda: time.sleep(0.2) or not self.list_missing(), "every message", timeout)
        return self.list_missing()

    def list_delays(self):
        return sorted(min(times) - self.sent_at[serial] for serial, times in self.get_handled_times().items() if times)

    def count_duplicates(self):
        return sum(len(times) - 1 for times in self.get_handled_times().values() if times)
