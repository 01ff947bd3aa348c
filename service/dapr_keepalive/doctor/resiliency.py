"""Reports each Resiliency policy that fails Touches or loses messages."""

from collections.abc import Container, Iterator, Mapping

from dapr_keepalive.doctor.findings import Finding, create_broken, create_note, create_ok
from dapr_keepalive.doctor.resources import Component, ComponentTarget, Policies, PolicyNames, Resiliency
from dapr_keepalive.sidecar.durations import parse_duration_or_milliseconds
from dapr_keepalive.sidecar.versions import FIRST_TO_END_RETRIES_ON_REDIS, DaprVersion

_CATEGORY = "resiliency"
_ACTOR_LEVELS = ("Actor", "")
_INBOUND_LEVELS = ("PubsubComponentInbound", "ComponentInbound", "Component", "")
_KAFKA_COMMITS_EXHAUSTED_RETRIES = DaprVersion(1, 18, 5)
_LAST_TO_RETRY_ON_CLOSED_STREAMS = DaprVersion(1, 19, 3)


class _MergedResiliency:
    """Merges resources as a sidecar does: a later policy or target replaces an earlier one of the same name."""

    def __init__(self, resiliency_by_file: Mapping[str, Resiliency]) -> None:
        self.policies = Policies()
        self.actor_targets: dict[str, PolicyNames] = {}
        self.component_targets: dict[str, ComponentTarget] = {}
        self._files_by_policy: dict[str, str] = {}
        for file_name, resiliency in resiliency_by_file.items():
            policies = resiliency.spec.policies
            self.policies.timeouts |= policies.timeouts
            self.policies.retries |= policies.retries
            self.policies.circuit_breakers |= policies.circuit_breakers
            self.actor_targets |= resiliency.spec.targets.actors
            self.component_targets |= resiliency.spec.targets.components
            for name in (*policies.timeouts, *policies.retries, *policies.circuit_breakers):
                self._files_by_policy[name] = file_name

    def find_defaults(self, levels: tuple[str, ...]) -> PolicyNames:
        """Return the default policies that apply where there is no target. The most specific level is first."""

        def find_name(policy_type: str, defined: Container[str]) -> str:
            names = (f"Default{level}{policy_type}Policy" for level in levels)
            return next((name for name in names if name in defined), "")

        return PolicyNames(
            timeout=find_name("Timeout", self.policies.timeouts),
            retry=find_name("Retry", self.policies.retries),
            circuit_breaker=find_name("CircuitBreaker", self.policies.circuit_breakers),
        )

    def find_inbound_policies(self, component_name: str) -> PolicyNames:
        target = self.component_targets.get(component_name)
        return target.inbound if target else self.find_defaults(_INBOUND_LEVELS)

    def has_timeout(self, names: PolicyNames) -> bool:
        return bool(parse_duration_or_milliseconds(self.policies.timeouts.get(names.timeout, "")))

    def describe_policy(self, name: str) -> str:
        return f"{name!r} in {self._files_by_policy[name]}"


def check_resiliency(
    resiliency_by_file: Mapping[str, Resiliency], components: list[Component], version: DaprVersion
) -> Iterator[Finding]:
    merged = _MergedResiliency(resiliency_by_file)
    findings = [*_check_definitions(merged), *_check_actor_policies(merged)]
    for component in components:
        if component.spec.type == "pubsub.redis":
            findings += _check_redis_policies(merged, component.metadata.name, version)
        elif component.spec.type.startswith("pubsub."):
            findings += _check_broker_policies(merged, component, version)
    yield from findings
    if resiliency_by_file and not findings:
        yield create_ok(_CATEGORY, ", ".join(resiliency_by_file))


def _check_definitions(merged: _MergedResiliency) -> Iterator[Finding]:
    policies = merged.policies
    for name, value in policies.timeouts.items():
        if parse_duration_or_milliseconds(value) is None:
            text = f"the timeout {merged.describe_policy(name)} is {value!r}, so Dapr ignores that resource's targets"
            yield create_broken(_CATEGORY, text, "Use a duration such as 30s.")
    inbound_targets = {name: target.inbound for name, target in merged.component_targets.items()}
    for target, names in (*merged.actor_targets.items(), *inbound_targets.items()):
        for name, defined in (
            (names.timeout, policies.timeouts),
            (names.retry, policies.retries),
            (names.circuit_breaker, policies.circuit_breakers),
        ):
            if name and name not in defined:
                yield create_note(_CATEGORY, f"the target {target!r} names the policy {name!r}, which no file defines")


def _check_actor_policies(merged: _MergedResiliency) -> Iterator[Finding]:
    targets = {f"the actor type {actor_type}": names for actor_type, names in merged.actor_targets.items()}
    targets["every actor type that has no target"] = merged.find_defaults(_ACTOR_LEVELS)
    for subject, names in targets.items():
        if merged.has_timeout(names):
            text = f"the timeout {merged.describe_policy(names.timeout)} applies to {subject}"
            advice = "Remove it. For a default policy, define DefaultActorTimeoutPolicy as 0s."
            yield create_broken(_CATEGORY, f"{text}, so Dapr cancels many successful calls", advice)
        if names.circuit_breaker in merged.policies.circuit_breakers:
            text = f"the circuit breaker {merged.describe_policy(names.circuit_breaker)} applies to {subject}"
            yield create_note(
                _CATEGORY, f"{text}, so Touches fail while it is open", "Scope it to other apps than the service."
            )


def _check_redis_policies(merged: _MergedResiliency, name: str, version: DaprVersion) -> Iterator[Finding]:
    """Redis acknowledges every delivery that ends in an error, so only its own deadline may end one."""
    names = merged.find_inbound_policies(name)
    retry = merged.policies.retries.get(names.retry)
    if version < FIRST_TO_END_RETRIES_ON_REDIS and retry and retry.max_retries < 0:
        text = f"{name}: Dapr {version} never ends the retry {merged.describe_policy(names.retry)} on a closed stream"
        yield create_broken(
            _CATEGORY, text, f"Upgrade to Dapr {FIRST_TO_END_RETRIES_ON_REDIS}, which kit workers need."
        )
    advice = f"Give {name!r} the inbound policy of components/redis/resiliency.yaml, and no other."
    effect = "and Redis then acknowledges the message"
    if names.circuit_breaker in merged.policies.circuit_breakers:
        policy = merged.describe_policy(names.circuit_breaker)
        yield create_broken(_CATEGORY, f"{name}: the circuit breaker {policy} rejects deliveries, {effect}", advice)
    if retry and (retry.max_retries >= 0 or any(retry.matching.values())):
        policy = merged.describe_policy(names.retry)
        yield create_broken(
            _CATEGORY, f"{name}: the retry {policy} can end before a delivery succeeds, {effect}", advice
        )
    if not retry and merged.has_timeout(names):
        policy = merged.describe_policy(names.timeout)
        yield create_broken(_CATEGORY, f"{name}: the timeout {policy} fails slow deliveries, {effect}", advice)
    if not retry:
        text = f"{name}: it has no inbound retry policy, so it loses the messages in flight when a stream closes"
        yield create_note(_CATEGORY, f"{text}, and kit workers refuse to subscribe", advice)


def _check_broker_policies(merged: _MergedResiliency, component: Component, version: DaprVersion) -> Iterator[Finding]:
    """Other brokers redeliver by themselves, and give a delivery no deadline."""
    name = component.metadata.name
    names = merged.find_inbound_policies(name)
    if not (retry := merged.policies.retries.get(names.retry)):
        return
    subject = f"{name}: the retry {merged.describe_policy(names.retry)}"
    advice = f"Give the component {name!r} a target with no inbound policy, which also overrides any default."
    commits_failures = component.spec.type == "pubsub.kafka" and version >= _KAFKA_COMMITS_EXHAUSTED_RETRIES
    if commits_failures and retry.max_retries >= 0:
        yield create_broken(
            _CATEGORY, f"{subject} is bounded, and Dapr {version} commits a message whose retries run out", advice
        )
    elif retry.max_retries and version <= _LAST_TO_RETRY_ON_CLOSED_STREAMS:
        text = f"{subject} continues after a stream has closed, and no subscription can open on that sidecar meanwhile"
        yield (create_broken if retry.max_retries < 0 else create_note)(_CATEGORY, text, advice)
