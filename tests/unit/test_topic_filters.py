"""Tests `fanout` and `match` as a user meets them, through the kit's test harness."""

import pytest

from dapr_keepalive.core.errors import ConfigError
from dapr_keepalive.kit import Topic, Worker
from dapr_keepalive.kit.testing import running


class Collector(Worker):
    async def topics(self):
        return [Topic("p", name, **options) for name, options in self.config]

    async def on_message(self, message):
        _, seen = await self._state_manager.try_get_state("seen")
        await self._state_manager.set_state("seen", [*(seen or ()), message.data.decode()])


@pytest.mark.parametrize(
    ("match", "data", "attributes", "is_expected"),
    [
        ({"subject": "d7"}, b"1", {"subject": "d7"}, True),
        ({"subject": "d7"}, b"1", {"subject": "D7"}, False),
        ({"subject": "d7"}, b"1", {}, False),
        ({"subject": ["d6", "d7"]}, b"1", {"subject": "d7"}, True),
        ({"subject": "d7", "type": "alarm"}, b"1", {"subject": "d7", "type": "alarm"}, True),
        ({"subject": "d7", "type": "alarm"}, b"1", {"subject": "d7", "type": "reading"}, False),
        ({"data.device.id": "d7"}, b'{"device": {"id": "d7"}}', {}, True),
        ({"data.device.id": "d7"}, b'{"device": "d7"}', {}, False),
        ({"data.device.id": "d7"}, b'[{"device": {"id": "d7"}}]', {}, False),
        ({"data.id": "7"}, b'{"id": 7}', {}, True),
        ({"data.id": "123456789012345678901234567890"}, b'{"id": 123456789012345678901234567890}', {}, True),
        ({"data.price": "1.50"}, b'{"price": 1.50}', {}, True),
        ({"data.urgent": "true"}, b'{"urgent": true}', {}, True),
        ({"data.id": "null"}, b'{"id": null}', {}, False),
        ({"data.$id": "$x"}, b'{"$id": "$x"}', {}, True),
        ({"data.id": "7"}, b"id=7", {}, False),
        ({"data.id": "7"}, b"[" * 100_000, {}, False),
        ({}, b"1", {}, True),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_a_message_is_handled_only_if_it_matches(match, data, attributes, is_expected):
    async with running(Collector, config=[("in", {"match": match})]) as worker:
        await worker.send(data, **attributes)
        assert worker.state("seen") == ([data.decode()] if is_expected else None)


async def test_a_message_that_two_matches_select_is_handled_once():
    config = [("in", {"match": {"subject": "a"}}), ("in", {"match": {"source": "s"}})]
    async with running(Collector, config=config) as worker:
        await worker.send(1, subject="a", source="s")
        await worker.send(2, subject="b", source="s")
        assert worker.state("seen") == ["1", "2"]


async def test_routed_and_direct_topics_mix_and_follow_a_restart_a_start_and_a_stop():
    own, shared = Topic("p", "own"), Topic("p", "shared")
    async with running(Collector, config=[("own", {}), ("shared", {"match": {"subject": "a"}})]) as worker:
        await worker.restart()
        await worker.send(1, own)
        await worker.send(2, shared, subject="a")
        await worker.call("Start", [("shared", {"match": {"subject": "b"}})])
        assert worker.topics == [shared]
        await worker.send(3, subject="a")
        await worker.send(4, subject="b")
        await worker.call("Start", [("shared", {})])
        await worker.send(5, subject="a")
        await worker.call("Start", [("shared", {"fanout": True})])
        await worker.send(6)
        await worker.call("Stop")
        assert (worker.topics, worker.state("seen")) == ([], ["1", "2", "4", "5", "6"])


@pytest.mark.parametrize(
    ("topics", "expected_error"),
    [
        ([("in", {"match": "d7"})], "must be a mapping"),
        ([("in", {"match": {"subject": 7}})], "must be text"),
        ([("in", {"match": {"subject": []}})], "non-empty list"),
        ([("in", {"match": {"subject": {"in": ["a"]}}})], "must be text"),
        *(([("in", {"match": {key: "a"}})], "attribute or data.PATH") for key in ("", "data", "data.", "body.id")),
        ([("in", {"match": dict.fromkeys("abcdefghi", "x")})], "9 keys"),
        ([("in", {"match": {key: list("0123456789") for key in "abcd"}})], "10000 combinations"),
        ([("in", {"match": {"subject": "x" * 20_000}})], "limit is 16384"),
        ([("in", {"match": {"subject": letter * 9000}}) for letter in "ab"], "over 16384 bytes"),
        ([(f"in{number}", {"fanout": True}) for number in range(101)], "limit is 100"),
        ([("in", {"fanout": True}), ("in", {})], "both with and without"),
        ([("in", {"fanout": True}), ("in", {"fanout": True, "metadata": {"a": "b"}})], "different metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_invalid_start_is_refused_and_the_old_subscription_stays(topics, expected_error):
    async with running(Collector, config=[("in", {"match": {"subject": "a"}})]) as worker:
        with pytest.raises((ValueError, ConfigError), match=expected_error):
            await worker.call("Start", topics)
        await worker.restart()
        await worker.send(1, subject="a")
        await worker.send(2, subject="b")
        assert worker.state("seen") == ["1"]
