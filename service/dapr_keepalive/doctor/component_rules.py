"""Lists the component settings that lose or delay messages, for each Dapr version."""

from collections.abc import Callable
from dataclasses import dataclass

from dapr_keepalive.sidecar.durations import parse_duration_or_milliseconds
from dapr_keepalive.sidecar.versions import DaprVersion

_Predicate = Callable[[str], bool]


@dataclass(frozen=True)
class Rule:
    setting: str
    default: str
    is_violated: _Predicate
    effect: str
    advice: str
    is_fatal: bool = True
    """Whether a violation loses messages or stops the component. Otherwise it only delays messages."""


def is_true(value: str) -> bool:
    return value.strip().lower() in ("true", "1", "y", "yes", "t", "on")


def is_unique_consumer_id(value: str) -> bool:
    return "{uuid}" in value or "{podName}" in value


def list_rules(component_type: str, version: DaprVersion) -> list[Rule]:
    if not component_type.startswith("pubsub."):
        return [_KEY_PREFIX_RULE]
    if component_type == "pubsub.redis":
        return [*_list_redis_rules(version), _CONSUMER_ID_RULE]
    return [*_RULES_BY_TYPE.get(component_type, ()), _CONSUMER_ID_RULE]


def _is_false(value: str) -> bool:
    return not is_true(value)


def _is_zero(value: str) -> bool:
    return parse_duration_or_milliseconds(value) == 0


def _is_not_zero(value: str) -> bool:
    return not _is_zero(value)


def _is_invalid_duration(value: str) -> bool:
    return parse_duration_or_milliseconds(value) is None


def _is_longer_than(seconds: float) -> _Predicate:
    return lambda value: (parse_duration_or_milliseconds(value) or 0) > seconds


def _is_less_than(minimum: int) -> _Predicate:
    return lambda value: not value.isdecimal() or float(value) < minimum


_DELAYED = "a message that a lost host held is offered again only after that long"
_NEVER_REDELIVERED = "a message that a lost host held is never offered again"
_INVALID_DURATION = "it is not a valid duration"
_TRIMMED = "messages that are not yet handled can be trimmed"


def _list_redis_rules(version: DaprVersion) -> list[Rule]:
    rules = [
        Rule("processingTimeout", "60s", _is_invalid_duration, _INVALID_DURATION, "Use 2s."),
        Rule("processingTimeout", "60s", _is_zero, _NEVER_REDELIVERED, "Use 2s."),
        Rule("processingTimeout", "60s", _is_longer_than(5), _DELAYED, "For kit workers, use 2s.", is_fatal=False),
        *_list_redeliver_interval_rules(version),
        Rule(
            "poolSize",
            "10 for each core",
            _is_less_than(1000),
            "each subscription holds a connection, and past the pool no worker can subscribe",
            "Use several times the subscriptions of one host.",
            is_fatal=False,
        ),
        Rule(
            "concurrency",
            "10",
            _is_less_than(100),
            "all topics share that many deliveries",
            "Use 2000.",
            is_fatal=False,
        ),
        Rule("maxLenApprox", "0", _is_not_zero, _TRIMMED, "Keep it above any backlog.", is_fatal=False),
        Rule("streamTTL", "0", _is_not_zero, _TRIMMED, "Keep it above any outage.", is_fatal=False),
    ]
    # Each release line gained a default read timeout of 3 s in one patch.
    if version.patch < {(1, 17): 21, (1, 18): 12, (1, 19): 3}.get(version[:2], 0):
        effect = "closed subscriptions keep their connections"
        rules.append(Rule("readTimeout", "0", _is_zero, effect, "Use 30s.", is_fatal=False))
    return rules


def _list_redeliver_interval_rules(version: DaprVersion) -> list[Rule]:
    def create_rule(is_violated: _Predicate, effect: str, *, is_fatal: bool) -> Rule:
        return Rule("redeliverInterval", "15000", is_violated, effect, "Use 1000, which is milliseconds.", is_fatal)

    if version >= (1, 19):
        return [
            create_rule(_is_invalid_duration, _INVALID_DURATION, is_fatal=True),
            create_rule(_is_zero, _NEVER_REDELIVERED, is_fatal=True),
            create_rule(_is_longer_than(5), _DELAYED, is_fatal=False),
        ]
    ignored = f"Dapr {version} ignores a value with a unit, and uses 15 s"
    return [
        create_rule(lambda value: not value.isdecimal(), ignored, is_fatal=False),
        create_rule(lambda value: value.isdecimal() and _is_zero(value), _NEVER_REDELIVERED, is_fatal=True),
        create_rule(lambda value: value.isdecimal() and _is_longer_than(5)(value), _DELAYED, is_fatal=False),
    ]


_CONSUMER_ID_RULE = Rule(
    "consumerID",
    "",
    is_unique_consumer_id,
    "each host has its own offset in a topic, so a worker that moves skips or repeats messages",
    "Leave it out.",
)
_KEY_PREFIX_RULE = Rule(
    "keyPrefix",
    "appid",
    lambda value: value != value.lower(),
    "Dapr turns it into lower case, and so finds none of that app's keys",
    "Read the store directly, with its own URL as KEEPALIVE_ROSTER.",
    is_fatal=False,
)
_MQTT_RULES = [
    Rule("unsubscribeOnClose", "false", _is_false, "a worker's old host still takes its messages", "Use true.")
]
_RULES_BY_TYPE = {
    "pubsub.rabbitmq": [
        Rule("deletedWhenUnused", "true", is_true, "a queue is deleted when its worker's host ends", "Use false."),
        Rule("requeueInFailure", "false", _is_false, "a message is dropped when its stream closes", "Use true."),
        Rule("autoAck", "false", is_true, "a message is acknowledged before it is handled", "Use false."),
        Rule("durable", "true", _is_false, "queues are deleted when the broker restarts", "Use true."),
        Rule("deliveryMode", "0", lambda value: value != "2", "queues empty when the broker restarts", "Use 2."),
        Rule("prefetchCount", "0", _is_zero, "a host is sent a whole backlog at once", "Use 200.", is_fatal=False),
    ],
    "pubsub.kafka": [
        Rule(
            "initialOffset",
            "newest",
            lambda value: value.lower() != "oldest",
            "a topic loses what is published before its first message is handled",
            "Use oldest.",
        ),
        Rule(
            "heartbeatInterval",
            "3s",
            _is_longer_than(1),
            "each new stream pauses all others that long",
            "Use 100ms.",
            is_fatal=False,
        ),
        Rule(
            "sessionTimeout",
            "10s",
            _is_longer_than(6),
            "a killed host pauses all streams that long",
            "Use 6s.",
            is_fatal=False,
        ),
    ],
    "pubsub.jetstream": [Rule("durableName", "", lambda value: not value, "each heal replays the topic", "Set one.")],
    "pubsub.mqtt": _MQTT_RULES,
    "pubsub.mqtt3": _MQTT_RULES,
}
