"""Starts and stops workers continuously, and tracks which of them must and must not listen."""

import math
import random
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count, cycle

from tests.rig.background import BackgroundThread

AFTER_STOP_MESSAGE = "sent after its stop"


class Churn(BackgroundThread):
    def __init__(self, cluster, seed):
        super().__init__()
        self._cluster = cluster
        self._rng = random.Random(seed)

    def _call_with_retries(self, worker_id, method, value=None):
        """Call `method` until it succeeds. Return the number of attempts, or 0 if the soak ended first."""
        for attempt_count in count(1):
            with suppress(OSError):
                if self._cluster.call_actor(worker_id, method, value)[0] == 200:
                    return attempt_count
            if self._stop_event.is_set():
                return 0
            time.sleep(0.3)
        return 0


class WorkerChurn(Churn):
    """An id is never started again, so a stopped worker that listens has been wrongly restarted."""

    def __init__(self, cluster, running_ids, seed):
        super().__init__(cluster, seed)
        self.running_ids, self.stopped_ids = set(running_ids), set()
        self._stoppable_ids = list(running_ids)

    def run(self):
        for index in count():
            if self._stop_event.wait(self._rng.uniform(0.5, 2)):
                return
            attempt_count = self._call_with_retries(worker_id := f"churn{index}", "Start")
            if not attempt_count:
                return
            self.running_ids = self.running_ids | {worker_id}
            if attempt_count > 1:
                continue  # A Start that timed out in Dapr may still be in flight, so this worker is never stopped.
            self._stoppable_ids.append(worker_id)
            worker_id = self._stoppable_ids.pop(self._rng.randrange(len(self._stoppable_ids)))
            self.running_ids = self.running_ids - {worker_id}
            if self._call_with_retries(worker_id, "Stop"):
                self.stopped_ids = self.stopped_ids | {worker_id}
                with suppress(AssertionError, OSError):  # The broker may be down.
                    self._cluster.publish_message(worker_id, AFTER_STOP_MESSAGE)


class SubscriberChurn(Churn):
    """It stops and starts `worker_ids` in turn, and meanwhile starts and deletes a new subscriber of `fanout_topic`."""

    def __init__(self, cluster, worker_ids, fanout_topic, seed):
        super().__init__(cluster, seed)
        self.idle_intervals = []
        """Each has a worker, the time at which its Stop or Delete returned, and that of its next Start's call."""
        self._worker_ids = worker_ids
        self._config = {f"to-{fanout_topic}": {"fanout": True}}

    def run(self):
        may_start_late = set()  # A Start that timed out in Dapr may still be in flight.
        for index, worker_id in enumerate(cycle(self._worker_ids)):
            if not self._call_with_retries(worker_id, "Stop"):
                return
            stopped_at = time.time()
            attempt_count = self._call_with_retries(new_id := f"temporary{index}", "Start", self._config)
            self._stop_event.wait(self._rng.uniform(0.2, 3))
            if self._call_with_retries(new_id, "Delete") and attempt_count == 1:
                self.idle_intervals.append((new_id, time.time(), math.inf))
            if worker_id not in may_start_late:
                self.idle_intervals.append((worker_id, stopped_at, time.time()))
            may_start_late.discard(worker_id)
            if self._call_with_retries(worker_id, "Start") != 1:
                may_start_late.add(worker_id)
            if self._stop_event.wait(self._rng.uniform(0.2, 3)):
                return

    def check_idle_intervals(self):
        intervals_by_worker = defaultdict(list)
        for worker_id, *interval in list(self.idle_intervals):
            intervals_by_worker[worker_id].append(interval)
        for worker_id, value, handled_at in self._cluster.handled_log.read_entries():
            assert not any(start < handled_at < end for start, end in intervals_by_worker.get(worker_id, ())), (
                f"{worker_id} handled {value} after its Stop or Delete"
            )

    def start_workers(self):
        for worker_id in self._worker_ids:
            self._cluster.get_reply(worker_id, "Start")
