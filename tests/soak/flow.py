"""Publishes messages throughout the soak, each once, and checks them against the publisher's own count."""

import json
import time
from collections import Counter
from contextlib import contextmanager, suppress

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import generate_ids, map_in_parallel
from tests.rig.traffic import Traffic

EVERY_WORKER = "all"
FANOUT_TOPIC, KEYED_TOPIC = "prices", "commands"


class MessageFlow:
    """One worker at a time is stopped for a whole round, so it restarts with a backlog."""

    def __init__(self, cluster, rng, workers, traffic, topics, backlog_size):
        """The addressee in each of the messages of `traffic` is one of `workers`, or `EVERY_WORKER`."""
        self.workers, self.topics = workers, topics
        self.churned_workers = []
        """Another thread stops and starts these, so only their final counters are checked here."""
        self.sent_count = self.duplicate_count = 0
        self.stopped_worker = None
        self._cluster, self._rng = cluster, rng
        self._stopped_at = None
        self._stop_intervals = []
        self._unhandled, self._handled = set(), set()
        """Both have pairs of a serial and a worker."""
        self._read_entry_count = 0
        self._traffic, self._backlog_size = traffic, backlog_size

    def __enter__(self):
        self._traffic.__enter__()
        return self

    def __exit__(self, *_):
        self._traffic.__exit__()

    @contextmanager
    def inject_backlog(self):
        """Publish a burst to a worker that is slow until the round's faults end."""
        worker = self._rng.choice(self.workers)
        addressee = self._get_addressee(worker)
        with self.inject_slow_handlers([worker]):
            map_in_parallel(lambda _: self._traffic.send_message(addressee), range(self._backlog_size), 4)
            yield

    @contextmanager
    def inject_slow_handlers(self, workers=None):
        workers = workers or self._rng.sample(self.workers, len(self.workers) // 3)
        self._set_fault_settings(handler_seconds=dict.fromkeys(workers, self._rng.choice((0.3, 3))))
        yield
        self._set_fault_settings(handler_seconds={})

    @contextmanager
    def inject_blocking_handler(self):
        """On each host, one call of a handler blocks the event loop."""
        self._set_fault_settings(blocking_seconds=dict.fromkeys(self._rng.sample(self.workers, 3), 3))
        yield
        self._set_fault_settings(blocking_seconds={})

    def check_counters(self, timeout):
        """Each topic holds exactly what was published, and each saved counter equals the worker's messages there."""
        redis, traffic = self._cluster.redis.client, self._traffic
        entries = (fields for topic in self.topics for _, fields in redis.xrange(f"to-{topic}"))
        values = [json.loads(fields[b"data"])["data"] for fields in entries]
        serials, counts_by_addressee = Counter(serial for _, serial in values), Counter(name for name, _ in values)
        workers = [*self.workers, *self.churned_workers]
        expected = {worker: counts_by_addressee[self._get_addressee(worker)] for worker in workers}
        assert set(serials.values()) == {1}, "a topic holds a duplicate message"
        assert serials.keys() - traffic.refused_serials == traffic.sent_at.keys(), (
            "a topic differs from what was published"
        )
        assert not redis.xlen("keepalive-returned-WorkerActor")

        def find_differences():
            counters = {name: int(redis.hget(f"myapp||WorkerActor||{name}||count", "data") or 0) for name in workers}
            return {name: count - expected[name] for name, count in counters.items() if count != expected[name]}

        with suppress(KeepaliveError):
            wait_until(
                lambda: not any(difference < 0 for difference in find_differences().values()),
                "the counters to reach their topic lengths",
                timeout,
            )
        wait_until(
            lambda: not any(redis.xpending(f"to-{name}", "myapp")["pending"] for name in self.topics),
            "the last redeliveries",
            timeout,
        )
        assert not find_differences(), f"these counters differ from their topics: {find_differences()}"
        return sum(expected.values())

    def stop_random_worker(self):
        self.restart_stopped_worker()
        self.stopped_worker = self._rng.choice(self.workers)
        self._cluster.get_reply(self.stopped_worker, "Stop")
        self._stopped_at = time.time()

    def restart_stopped_worker(self):
        if self.stopped_worker:
            self._stop_intervals.append((self.stopped_worker, self._stopped_at, time.time()))
            self._cluster.get_reply(self.stopped_worker, "Start")
            self.stopped_worker = None

    def list_stop_intervals(self):
        """Return `(worker, stopped_at, restarted_at)` for each stop. `restarted_at` is infinite until the restart."""
        return [
            *self._stop_intervals,
            *([(self.stopped_worker, self._stopped_at, float("inf"))] if self.stopped_worker else []),
        ]

    def check_delivery(self, timeout):
        """Assert that each message published so far is handled within `timeout`, unless its worker is stopped."""
        sent = self._traffic.pop_sent()
        self.sent_count += len(sent)
        self._unhandled |= {
            (serial, worker)
            for serial, addressee in sent.items()
            for worker in self.workers
            if self._get_addressee(worker) == addressee
        }

        def find_unhandled():
            time.sleep(0.2)
            self._read_handled_log()
            self._unhandled = self._unhandled - self._handled
            return sorted((serial, worker) for serial, worker in self._unhandled if worker != self.stopped_worker)

        try:
            wait_until(lambda: not find_unhandled(), "every message to be handled", timeout)
        except Exception as error:
            error.add_note(f"not handled: {find_unhandled()[:20]}")
            raise

    def _get_addressee(self, worker):
        return worker

    def _read_handled_log(self):
        entries = self._cluster.handled_log.read_entries()
        stop_intervals = [*self._stop_intervals[-3:], (self.stopped_worker, self._stopped_at, float("inf"))]
        for worker, value, handled_at in entries[self._read_entry_count :]:
            assert not any(
                worker == name and stopped_at < handled_at < restarted_at
                for name, stopped_at, restarted_at in stop_intervals
            ), "a worker handled a message after Stop"
            if worker in self.workers:
                self.duplicate_count += (value[1], worker) in self._handled
                self._handled.add((value[1], worker))
        self._read_entry_count = len(entries)

    def _set_fault_settings(self, **settings):
        for host in self._cluster.hosts:
            wait_until(
                lambda host=host: self._cluster.set_fault_settings(host, **settings) or True,
                "a host to accept the fault settings",
            )


class FanoutFlow(MessageFlow):
    def _get_addressee(self, worker):
        return EVERY_WORKER


def start_direct_flow(cluster, rng):
    """Each worker has its own topic."""
    workers = cluster.start_workers(generate_ids(30, "steady"))
    return MessageFlow(cluster, rng, workers, Traffic(cluster, workers, 60), workers, backlog_size=2000)


def start_fanout_flow(cluster, rng):
    workers = cluster.start_subscribers(generate_ids(6, "steadyfanout"), FANOUT_TOPIC)
    traffic = Traffic(cluster, [EVERY_WORKER], 5, FANOUT_TOPIC)
    flow = FanoutFlow(cluster, rng, workers, traffic, [FANOUT_TOPIC], backlog_size=300)
    flow.churned_workers = cluster.start_subscribers(generate_ids(2, "steadyfanoutchurn"), FANOUT_TOPIC)
    return flow


def start_keyed_flow(cluster, rng):
    """Each worker matches the messages whose subject is its id."""
    names = cluster.start_subscribers(generate_ids(16, "steadykeyed"), KEYED_TOPIC, by_subject=True)
    traffic = Traffic(cluster, names, 24, KEYED_TOPIC, has_subjects=True)
    flow = MessageFlow(cluster, rng, names[2:], traffic, [KEYED_TOPIC], backlog_size=2000)
    flow.churned_workers = names[:2]
    return flow
