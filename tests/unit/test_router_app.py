"""Tests the parts of `dapr-keepalive router` that need no sidecar: subscriptions, events and the relay."""

import asyncio
import codecs
import json

import pytest

from dapr_keepalive.core.errors import ConfigError, OutageError
from dapr_keepalive.core.model import WorkerId
from dapr_keepalive.kit import Message, Topic
from dapr_keepalive.kit.lifecycle.handlers import HandlerPendingError
from dapr_keepalive.kit.pubsub.cloudevents import encode_readable_event, parse_message
from dapr_keepalive.router import relay
from dapr_keepalive.router.calls import ActorCaller, SubscriberCallError
from dapr_keepalive.router.relay import MessageRelay, Offer
from dapr_keepalive.router.subscription import (
    ActorSubscription,
    get_represented_actor,
    get_worker_id,
    parse_subscription,
)
from tests.rig.scripted_server import build_response, serve_responses

TOPIC = {"pubsub": "pubsub", "name": "prices"}


def encode_subscription(**fields):
    return json.dumps({"method": "OnMessage", "topics": [TOPIC]} | fields).encode()


def test_every_topic_of_a_subscription_goes_through_a_router():
    commands = {"pubsub": "other", "name": "commands", "match": {"subject": ["a", "b"]}, "metadata": {"k": "v"}}
    subscription = parse_subscription(codecs.BOM_UTF8 + encode_subscription(topics=[TOPIC, commands]))
    assert (subscription.method, subscription.batch) == ("OnMessage", False)
    assert [(*topic, topic.fanout, topic.match, topic.metadata) for topic in subscription.list_topics()] == [
        ("pubsub", "prices", True, {}, {}),
        ("other", "commands", True, {"subject": ("a", "b")}, {"k": "v"}),
    ]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"[]", "Expected `object`"),
        (b'{"method": "\xff", "topics": []}', "not valid"),
        (b'{"method": "\\ud800", "topics": []}', "not valid"),
        (b'{"topics": []}', "missing required field `method`"),
        (encode_subscription(method=""), "the method must have 1 to 1024 characters"),
        (encode_subscription(method="a\x1b"), r"'\\x1b'"),
        (encode_subscription(batch="true"), r"\$.batch"),
        (encode_subscription(Batch=True), "unknown field `Batch`"),
        (encode_subscription(topics=[]), "at least one topic"),
        (encode_subscription(topics=[TOPIC | {"name": ""}]), "a pubsub and a name"),
        (encode_subscription(topics=[TOPIC | {"match": {"subject": []}}]), "non-empty list"),
        (encode_subscription(topics=[TOPIC | {"match": {"a.b": "c"}}]), "data.PATH"),
        (encode_subscription(topics=[TOPIC, TOPIC | {"metadata": {"k": "v"}}]), "different metadata"),
        (encode_subscription(topics=[TOPIC | {"name": str(index)} for index in range(101)]), "the limit is 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_subscription_is_refused_with_the_reason(body, reason):
    with pytest.raises(ConfigError, match=reason):
        parse_subscription(body)


@pytest.mark.parametrize("actor_id", ["d7", "a:b:", " é + "])
def test_a_workers_id_names_its_actor(actor_id):
    worker = get_worker_id(WorkerId("Device", actor_id))
    assert worker == WorkerId("KeepaliveRouter", f"Device:{actor_id}")
    assert get_represented_actor(worker.id) == WorkerId("Device", actor_id)


@pytest.mark.parametrize("actor", [("a:b", "c"), ("", "c"), ("a", ""), ("a", ".."), ("a", "5%"), ("a", "x" * 1023)])
def test_an_actor_that_dapr_cannot_address_has_no_worker(actor):
    with pytest.raises(ConfigError, match="the actor"):
        get_worker_id(WorkerId(*actor))


def convert_body(body):
    return encode_readable_event(parse_message(body, Topic(**TOPIC), "delivery", {}))


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"data": {"a": [1, None]}}, {"data": {"a": [1, None]}}),
        ({"data": "text"}, {"data": "text"}),
        ({"data": None}, {"data": None}),
        ({"data_base64": "eyJhIjoxfQ==", "datacontenttype": "Application/JSON; charset=utf-8"}, {"data": {"a": 1}}),
        ({"data": {"a": 1}, "datacontenttype": "application/geo+json"}, {"data": {"a": 1}}),
        ({"data": "plain", "datacontenttype": "application/geo+json"}, {"data_base64": "cGxhaW4="}),
        ({"data": 'é "1"', "datacontenttype": "text/plain"}, {"data": 'é "1"'}),
        ({"data": "<a/>", "datacontenttype": "application/xml"}, {"data": "<a/>"}),
        ({"data_base64": "/w==", "datacontenttype": "text/plain"}, {"data_base64": "/w=="}),
        ({"data_base64": "Iv8i", "datacontenttype": "application/json"}, {"data_base64": "Iv8i"}),
        ({"data_base64": "e30=", "datacontenttype": "image/png"}, {"data_base64": "e30="}),
    ],
)
def test_json_and_text_are_in_data_and_anything_else_is_in_base64(members, expected):
    event = json.loads(convert_body(json.dumps({"specversion": "1.0"} | members).encode()))
    assert {name: event[name] for name in event.keys() & {"data", "data_base64"}} == expected
    assert event["datacontenttype"] == members.get("datacontenttype", "application/json")


def test_an_event_keeps_its_attributes_and_the_digits_of_its_data():
    attributes = {"specversion": "1.0", "id": "e1", "source": "shop", "type": "order", "subject": "d7", "retries": 3}
    encoded = convert_body(json.dumps(attributes).encode()[:-1] + b', "data": [0.10000000000000000001, 1e400]}')
    assert attributes.items() <= json.loads(encoded).items()
    assert b'"data":[0.10000000000000000001, 1e400]' in encoded


def test_a_message_with_no_envelope_gets_one():
    assert json.loads(convert_body(b"[1]")) == {
        "specversion": "1.0",
        "id": "delivery",
        "source": "",
        "type": "",
        "pubsubname": "pubsub",
        "topic": "prices",
        "datacontenttype": "application/json",
        "data": [1],
    }


class ScriptedActor:
    """It records the ids in each call. A call ends when the test says so."""

    def __init__(self):
        self.calls = []
        self.relay = MessageRelay(self._start_call)

    def _start_call(self, messages):
        self.calls.append([message.id for message in messages])
        self.outcome = asyncio.get_running_loop().create_future()
        return self.outcome

    async def attempt_message(self, offer, index=0):
        """Return the type of the attempt's error, or None."""
        try:
            await self.relay.relay_message(offer.messages[index], offer)
        except (HandlerPendingError, SubscriberCallError, OutageError) as error:
            return type(error)
        return None


def create_offer(token, *ids, **attributes):
    return Offer(token, [Message(each, Topic(**TOPIC), b"", "", "", "", attributes) for each in ids])


@pytest.fixture
def actor(monkeypatch):
    monkeypatch.setattr(relay, "MAX_WAIT_SECONDS", 0)
    return ScriptedActor()


async def test_one_slow_call_serves_every_attempt_at_its_batch(actor):
    offer = create_offer("route", "a", "b")
    offer.messages.extend(create_offer("route", "expired", expiration="2020-01-01T00:00:00Z").messages)
    assert [await actor.attempt_message(offer) for _ in range(2)] == [HandlerPendingError] * 2
    actor.outcome.set_result(None)
    assert [await actor.attempt_message(offer, index) for index in range(2)] == [None, None]
    assert actor.calls == [["a", "b"]]


async def test_an_outage_does_not_split_a_batch(actor):
    await actor.attempt_message(offer := create_offer("route", "a", "b"))
    actor.outcome.set_result(OutageError("no host"))
    assert [await actor.attempt_message(offer) for _ in range(2)] == [OutageError, HandlerPendingError]
    assert actor.calls == [["a", "b"], ["a", "b"]]


async def test_a_message_that_has_failed_alone_takes_no_other_into_its_retry(actor):
    await actor.attempt_message(create_offer("route", "a"))
    actor.outcome.set_result(SubscriberCallError())
    offer = create_offer("route", "a", "b")
    assert [await actor.attempt_message(offer) for _ in range(2)] == [SubscriberCallError, HandlerPendingError]
    assert actor.calls == [["a"], ["a"]]


async def test_slow_failing_batches_from_two_topics_are_both_isolated(actor):
    first, second = create_offer("first", "a", "b"), create_offer("second", "c", "d")
    for offer in (first, second, first, second):
        assert await actor.attempt_message(offer) is HandlerPendingError
        actor.outcome.set_result(SubscriberCallError())
    assert actor.calls == [["a", "b"], ["c", "d"], ["a"], ["c"]]
    assert [await actor.attempt_message(offer) for offer in (first, second)] == [SubscriberCallError] * 2


@pytest.mark.parametrize(
    ("dapr_message", "expected_type"),
    [
        ("circuit breaker is open", OutageError),
        ("context deadline exceeded", SubscriberCallError),
        ("error from actor service: my circuit breaker is open", SubscriberCallError),
    ],
)
async def test_a_call_that_a_circuit_breaker_rejects_uses_no_attempt(dapr_message, expected_type):
    response = build_response(500, {"errorCode": "ERR_ACTOR_INVOKE_METHOD", "message": dapr_message})
    message = Message("1", Topic("pubsub", "commands"), b"1", "application/json", "", "")
    async with serve_responses(response) as sidecar:
        call = ActorCaller(sidecar).start_call(WorkerId("Device", "d7"), ActorSubscription("OnCommand", []), [message])
        assert type(await call) is expected_type
