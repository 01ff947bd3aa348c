"""A seeded state machine drives the real kit on two hosts. Its invariant is a counter in the worker's state."""

from unittest import mock

import pytest
from hypothesis import seed, settings
from hypothesis.stateful import initialize, run_state_machine_as_test

from dapr_keepalive.kit.actors.index_client import IndexClient
from dapr_keepalive.kit.lifecycle.activation import Activation
from dapr_keepalive.kit.lifecycle.attempt import MessageProcessor
from dapr_keepalive.kit.lifecycle.controller import WorkerController
from tests.rig.fault_machine import SETTINGS, FaultMachine, store_types

ACTOR = "MessageCounter", "a"


pytestmark = pytest.mark.usefixtures("fail_on_background_errors")


class KitMachine(FaultMachine):
    def __init__(self):
        super().__init__([ACTOR])
        self.is_deleted = False

    @initialize(store_type=store_types)
    def start_cluster(self, store_type):
        self.runner.run(self.start_traffic(store_type, [ACTOR]))

    async def start_workers(self):
        await self.change_record("Start")

    async def change_record(self, method):
        if method == "Delete":
            await self.wait_for_delayed_writes()
        if self.is_deleted:
            await self.check_that_nothing_returns(ACTOR)
        was_deleted, self.is_deleted = self.is_deleted, False
        await self.call_until_success(ACTOR, "Start" if was_deleted and method == "Stop" else method)
        self.is_deleted = method == "Delete"
        if self.is_deleted:
            self.expected_ids[ACTOR], self.counted_ids[ACTOR] = set(), set()

    def publish_message(self, handler_seconds):
        event = {"id": next(self.message_ids), "data": {"handler_seconds": handler_seconds}}
        self.cluster.broker.publish("events", event)
        if not self.is_deleted:
            self.expected_ids[ACTOR].add(event["id"])


def test_each_message_is_counted_once_whatever_fails():
    run_state_machine_as_test(KitMachine, settings=SETTINGS)


def let_a_self_heal_clear_the_cache_during_a_handler(monkeypatch):
    async def clear_without_the_turn_lock(controller, clear_state_cache):
        await clear_state_cache()
        return controller.generation

    monkeypatch.setattr(WorkerController, "clear_caches", clear_without_the_turn_lock)
    monkeypatch.setattr(MessageProcessor, "is_cache_valid", lambda _: True)


def let_start_use_a_stale_cache(monkeypatch):
    prepare_call = Activation.prepare_call

    async def keep_cache_for_start(activation, method_name):
        if method_name == "Start":
            activation._cache_generation = activation.controller.generation
        await prepare_call(activation, method_name)

    monkeypatch.setattr(Activation, "prepare_call", keep_cache_for_start)


def let_a_deleted_worker_accept_a_handoff(monkeypatch):
    monkeypatch.setattr(WorkerController, "can_accept_messages", property(lambda self: not self.writer.is_closed))
    monkeypatch.setattr(IndexClient, "is_deleted", mock.AsyncMock(return_value=False))


@seed(0)
def create_seeded_machine():
    """The default seed changes with the machine's source, and with it the time that a search takes."""
    return KitMachine()


@pytest.mark.parametrize(
    ("remove_fix", "expected_error"),
    [
        (let_a_self_heal_clear_the_cache_during_a_handler, "not counted"),
        (let_start_use_a_stale_cache, "not counted|were undone"),
        (let_a_deleted_worker_accept_a_handoff, "the deleted worker has the keys"),
    ],
)
def test_the_machine_finds_a_fault_whose_fix_is_removed(monkeypatch, remove_fix, expected_error):
    remove_fix(monkeypatch)
    with pytest.raises(AssertionError, match=expected_error):
        run_state_machine_as_test(create_seeded_machine, settings=settings(SETTINGS, max_examples=400))
