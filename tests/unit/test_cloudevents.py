"""Tests the parsing of a broker payload into a `Message`."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dapr_keepalive.kit import Message, Topic
from dapr_keepalive.kit.pubsub.cloudevents import encode_event, has_expired, parse_message

TOPIC = Topic("pubsub", "t")


def parse_body(body):
    return parse_message(body, TOPIC, "delivery", {})


@pytest.mark.parametrize(
    ("members", "data", "content_type"),
    [
        ('"data": {"n": 712345678901234567.0}', b'{"n": 712345678901234567.0}', "application/json"),
        ('"data": "text"', b'"text"', "application/json"),
        ('"data": "text", "datacontenttype": "Application/JSON; charset=utf-8"', b'"text"', None),
        ('"data": "a\\nb", "datacontenttype": "text/plain"', b"a\nb", None),
        ('"data": 7, "datacontenttype": "text/plain"', b"7", None),
        ('"data_base64": "/w\\nA=", "datacontenttype": "image/png"', b"\xff\x00", None),
        ('"data": 1, "data_base64": null', b"1", None),
        ('"subject": "no data"', b"", ""),
    ],
)
def test_the_data_and_content_type_are_extracted_from_a_cloudevent(members, data, content_type):
    message = parse_body(f'{{"specversion": "1.0", "id": "7", {members}}}'.encode())
    assert (message.id, message.data) == ("7", data) and content_type in (None, message.content_type)


@pytest.mark.parametrize(
    "body",
    [b"", b"21", b"[]", b'{"id": "1", "data": 2}', b'{"specversion": "1.0", "data_base64": "?"}', b"[" * 100_000],
    ids=lambda body: repr(body[:40]),
)
def test_a_body_that_is_not_a_cloudevent_is_used_as_the_data(body):
    assert (parse_body(body).id, parse_body(body).data, parse_body(body).attributes) == ("delivery", body, {})


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=2)
)
ATTRIBUTE_NAMES = st.sampled_from(
    ["specversion", "id", "data", "data_base64", "datacontenttype", "topic", "expiration"]
)


@given(st.binary() | st.dictionaries(ATTRIBUTE_NAMES, JSON_VALUES).map(lambda event: json.dumps(event).encode()))
def test_any_body_parses_to_a_message_whose_data_survives_a_round_trip(body):
    message = parse_body(body)
    assert not has_expired(message) and parse_body(encode_event(message)).data == message.data


def test_topics_and_messages_have_value_semantics():
    topic = Topic("pubsub", "t", metadata={"queueName": "q"})
    assert tuple(topic) == ("pubsub", "t") and {TOPIC: 1}[topic] and pickle.loads(pickle.dumps(topic)).metadata
    assert len({Message("1", topic, b"", "", "", ""), Message("1", TOPIC, b"", "", "", "")}) == 1
    with pytest.raises(TypeError, match="must all be strings"):
        Topic("pubsub", "t", metadata={"maxLen": 5})
