"""A seeded state machine drives a router and its subscribers. Its invariants are counters in the subscribers' state."""

import asyncio
import json
import random
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test
from msgspec.structs import replace

from dapr_keepalive.kit import Topic
from dapr_keepalive.kit.actors.router_protocol import get_router_id
from dapr_keepalive.kit.router.log import MessageLog
from dapr_keepalive.kit.router.session import RouterSession
from tests.rig.fault_machine import SETTINGS, FaultMachine, durations, store_types

pytestmark = pytest.mark.usefixtures("fail_on_background_errors")

ROUTER = "KeepaliveRouter-app", get_router_id(Topic("pubsub", "events"))
SUBSCRIBERS = [("MessageCounter", name) for name in "abc"]
MIXED_SUBSCRIBER, OWN_TOPIC = SUBSCRIBERS[0], "own"
SUBJECTS = "xyz"
SELECTIONS = [SUBJECTS, "x", "xy", "y"]
"""Each has the subjects that a subscriber gets. The first is by fanout."""


class RouterMachine(FaultMachine):
    """A message is matched at some time after it is published, so any match in force from then on may apply."""

    def __init__(self):
        super().__init__(SUBSCRIBERS)
        self.subjects_by_id = {}
        self.selections = {}
        """It has each subscriber that is not deleted, as of the last call of Start."""
        self.confirmed_subjects, self.possible_subjects = defaultdict(set), defaultdict(set)
        """The two differ only during a Start."""
        self.allowed_ids = defaultdict(set)
        self.counts_at_stop = {}

    @initialize(store_type=store_types, seed=st.integers(0, 999), apart=st.sampled_from([ROUTER, *SUBSCRIBERS]))
    def start_cluster(self, store_type, seed, apart):
        self.rng = random.Random(seed)
        self.runner.run(self.start_traffic(store_type, [ROUTER, *SUBSCRIBERS]))
        self.move_one_actor(apart, then=0.3)

    @rule(actor=st.sampled_from([ROUTER, ROUTER, *SUBSCRIBERS]), then=durations)
    def move_one_actor(self, actor, then):
        self.runner.run(self.cluster.move_actor(actor))
        self.advance_time(then)

    @rule(then=durations)
    def delete_every_subscriber(self, then):
        self.runner.run(self.delete_subscribers())
        self.call_method("Start", then)

    @invariant()
    def only_a_running_subscriber_counts_and_only_what_matches(self):
        for worker in self.workers:
            counts = self.read_counts(worker)
            unmatched_ids = counts.keys() - self.allowed_ids[worker]
            self.check(not unmatched_ids, f"{worker} counted messages that do not match: {unmatched_ids}")
            if not self.cluster.has_late_writes:  # A handler that ended before the Stop can be saved after it.
                self.check(self.counts_at_stop.get(worker, counts) == counts, f"{worker} counted after its Stop")

    def check_final_state(self):
        super().check_final_state()
        self.only_a_running_subscriber_counts_and_only_what_matches()
        self.runner.run(self.delete_subscribers())

    async def change_record(self, method):
        worker = self.rng.choice(SUBSCRIBERS)
        if method == "Delete":
            await self.delete_subscriber(worker)
        elif method == "Stop" and worker in self.selections:
            await self.call_until_success(worker, "Stop")
            self.counts_at_stop[worker] = self.read_counts(worker)
        else:
            await self.start_subscriber(worker, self.rng.choice(SELECTIONS))

    async def start_workers(self):
        for worker, selection in zip(SUBSCRIBERS, SELECTIONS, strict=False):
            if worker in self.counts_at_stop or worker not in self.selections:
                await self.start_subscriber(worker, self.selections.get(worker, selection))

    async def start_subscriber(self, worker, selection):
        if worker not in self.selections:
            self.check(not self.read_counts(worker), f"{worker} has counted after its Delete")
        self.counts_at_stop.pop(worker, None)
        self.selections[worker] = selection
        self.confirmed_subjects[worker] &= set(selection)
        self.possible_subjects[worker] |= set(selection)
        self.allowed_ids[worker] |= {name for name, subject in self.subjects_by_id.items() if subject in selection}
        self.expected_ids[worker] -= {name for name, subject in self.subjects_by_id.items() if subject not in selection}
        config = {"events": {"fanout": True} if selection == SUBJECTS else {"match": {"subject": [*selection]}}}
        config |= {OWN_TOPIC: {}} if worker == MIXED_SUBSCRIBER else {}
        reply = await self.call_until_success(worker, "Start", json.dumps(config).encode())
        async with asyncio.timeout(120):
            while not reply["listening"]:
                await asyncio.sleep(0.2)
                reply = await self.call_until_success(worker, "Touch")
        self.confirmed_subjects[worker], self.possible_subjects[worker] = set(selection), set(selection)

    async def delete_subscriber(self, worker):
        await self.wait_for_delayed_writes()
        await self.call_until_success(worker, "Delete")
        self.selections.pop(worker, None)
        self.counts_at_stop.pop(worker, None)
        for sets_by_worker in (self.confirmed_subjects, self.possible_subjects, self.expected_ids, self.counted_ids):
            sets_by_worker[worker].clear()

    async def delete_subscribers(self):
        for worker in SUBSCRIBERS:
            await self.delete_subscriber(worker)
        await self.check_that_nothing_returns(*SUBSCRIBERS, ROUTER)

    def publish_message(self, handler_seconds):
        event = {"id": next(self.message_ids), "data": {"handler_seconds": handler_seconds}}
        if self.rng.random() < 0.2:
            self.cluster.broker.publish(OWN_TOPIC, event)
            self.allowed_ids[MIXED_SUBSCRIBER].add(event["id"])
            if MIXED_SUBSCRIBER in self.selections:
                self.expected_ids[MIXED_SUBSCRIBER].add(event["id"])
            return
        subject = self.subjects_by_id[event["id"]] = self.rng.choice(SUBJECTS)
        self.cluster.broker.publish("events", event | {"subject": subject})
        for worker in self.selections:
            if subject in self.possible_subjects[worker]:
                self.allowed_ids[worker].add(event["id"])
            if subject in self.confirmed_subjects[worker]:
                self.expected_ids[worker].add(event["id"])


def test_each_subscriber_counts_each_matching_message_once_whatever_fails():
    run_state_machine_as_test(RouterMachine, settings=settings(SETTINGS, max_examples=30))


def acknowledge_before_a_message_is_stored(monkeypatch):
    append_message = MessageLog.append_message

    def append_and_release(log, payload, received_at, tokens, release):
        release()
        return append_message(log, payload, received_at, tokens, lambda: None)

    monkeypatch.setattr(MessageLog, "append_message", append_and_release)


def deliver_without_digests(monkeypatch):
    append_message = RouterSession.append_message

    def append_without_digest(session, routed, tokens, release):
        append_message(session, replace(routed, digest=None), tokens, release)

    monkeypatch.setattr(RouterSession, "append_message", append_without_digest)


@pytest.mark.parametrize(
    ("remove_protection", "expected_error"),
    [(acknowledge_before_a_message_is_stored, "not counted"), (deliver_without_digests, "counted a message twice")],
)
def test_the_machine_finds_a_fault_whose_protection_is_removed(monkeypatch, remove_protection, expected_error):
    remove_protection(monkeypatch)
    with pytest.raises(AssertionError, match=expected_error):
        run_state_machine_as_test(RouterMachine, settings=settings(SETTINGS, max_examples=400))
