"""The matcher agrees with a scan of every filter, through any sequence of changes."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from dapr_keepalive.kit import Message, Topic
from dapr_keepalive.kit.filters import parse_filter
from dapr_keepalive.kit.router.matcher import MAX_KEY_SETS, Matcher

KEYS = ["subject", "type", "data.device", "data.site.name"]
TEXTS_BY_JSON = {'"a"': "a", '"1"': "1", "1": "1", "1.0": "1.0", "true": "true", '""': "", "null": None, '["a"]': None}
"""The text as which each JSON value matches."""

texts = st.sampled_from(["a", "1", "1.0", "true", "", "null"])
matches = st.dictionaries(st.sampled_from(KEYS), texts | st.lists(texts, min_size=1, max_size=4), max_size=2)
changes = st.tuples(st.sampled_from("pqrstu"), st.lists(matches, max_size=3))
events = st.dictionaries(st.sampled_from(KEYS), st.sampled_from(list(TEXTS_BY_JSON)), min_size=2)


def create_message(event, is_json):
    attributes = {key: json.loads(text) for key, text in event.items() if "." not in key}
    device, name = event.get("data.device"), event.get("data.site.name")
    members = [device and f'"device": {device}', f'"site": {{"name": {name}}}' if name else '"site": 7']
    data = f"{{{', '.join(filter(None, members))}}}" if is_json else "{not JSON"
    return Message("1", Topic("pubsub", "events"), data.encode(), "application/json", "", "", attributes)


def is_match(match, event, is_json):
    values = {key: TEXTS_BY_JSON[text] for key, text in event.items() if is_json or "." not in key}
    return all(values.get(key) in ([value] if isinstance(value, str) else value) for key, value in match.items())


@settings(max_examples=150)
@given(st.lists(changes, min_size=3, max_size=12), st.lists(st.tuples(events, st.booleans()), min_size=3, max_size=8))
def test_the_matcher_finds_each_matching_subscriber_once(change_list, samples):
    matcher, matches_by_token = Matcher(), {}
    for token, match_list in change_list:
        matcher.remove_subscriber(token, map(parse_filter, matches_by_token.get(token, ())))
        matcher.add_subscriber(token, map(parse_filter, match_list))
        matches_by_token[token] = match_list
        for sample in samples:
            expected = [name for name, each in matches_by_token.items() if any(is_match(one, *sample) for one in each)]
            assert sorted(matcher.find_subscribers(create_message(*sample))) == sorted(expected)


def test_a_set_of_keys_counts_toward_the_limit_only_while_it_is_used():
    matcher = Matcher()
    *filters, extra = [[parse_filter({f"key{index}": "a"})] for index in range(MAX_KEY_SETS + 1)]
    for index, each in enumerate(filters):
        matcher.add_subscriber(str(index), each)
    assert matcher.has_room_for(filters[0]) and not matcher.has_room_for(extra)
    matcher.remove_subscriber("0", filters[0])
    assert matcher.has_room_for(extra)
