"""Reports each component setting that loses or delays messages, or that Dapr ignores or rejects."""

import difflib
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

from dapr_keepalive.doctor.component_rules import is_true, is_unique_consumer_id, list_rules
from dapr_keepalive.doctor.findings import Finding, create_broken, create_note, create_ok
from dapr_keepalive.doctor.resiliency import check_resiliency
from dapr_keepalive.doctor.resources import Component, read_resources
from dapr_keepalive.sidecar.publishing import SHARED_QUEUE_BROKERS
from dapr_keepalive.sidecar.versions import DaprVersion

_CATEGORY = "components"
_ACTOR_STORE_SETTING = "actorstatestore"


def check_resources(
    directory: Path, version: DaprVersion, *, notices: str | None = None, app_id: str | None = None
) -> Iterator[Finding]:
    """`notices` names the component that carries notices, which has other requirements than the workers'."""
    resources = read_resources(directory, app_id)
    yield from resources.problems
    if not resources.components:
        yield create_broken(
            _CATEGORY, f"{directory} has no component", "Give --resources-path the directory that the hosts use."
        )
        return
    findings, workers_components = list[Finding](), list[Component]()
    for component in resources.components:
        if component.metadata.name == (notices or "notices"):
            findings += _check_notices(component)
        else:
            workers_components.append(component)
            findings += _check_settings(component, version)
    findings += _check_actor_stores(
        [component for component in resources.components if component.spec.type.startswith("state.")]
    )
    names = ", ".join(component.metadata.name for component in resources.components)
    yield from findings or [create_ok(_CATEGORY, f"{names}, for Dapr {version}")]
    yield from check_resiliency(resources.resiliency_by_file, workers_components, version)


def _check_actor_stores(stores: list[Component]) -> Iterator[Finding]:
    actor_stores = [store for store in stores if is_true(store.settings.get(_ACTOR_STORE_SETTING) or "")]
    unchecked_names = [store.metadata.name for store in stores if store.settings.get(_ACTOR_STORE_SETTING, "") is None]
    for name in unchecked_names:
        text = f"{name}: actorStateStore comes from a secret or from the sidecar's environment, so it is not checked"
        yield create_note(_CATEGORY, text, "It must be true for exactly one of the hosts' stores.")
    if not actor_stores and not unchecked_names:
        text = "no state store has actorStateStore, so actors cannot run with state"
        yield create_broken(_CATEGORY, text, 'Set actorStateStore to "true" in the store that the hosts use.')
    for first, second in combinations(actor_stores, 2):
        if not (first.scopes and second.scopes) or set(first.scopes) & set(second.scopes):
            text = f"{first.metadata.name} and {second.metadata.name} both have actorStateStore, and Dapr allows one"
            yield create_broken(_CATEGORY, text, "Remove it from one of them, or scope them to different apps.")
            return


def _check_notices(component: Component) -> Iterator[Finding]:
    consumer_id = component.settings.get("consumerid", "")
    if consumer_id is not None and not is_unique_consumer_id(consumer_id):
        text = f"{component.metadata.name}: replicas share a consumerID, so only one gets each notice"
        yield create_note(_CATEGORY, text, "Use {podName}.")


def _check_settings(component: Component, version: DaprVersion) -> Iterator[Finding]:
    name, settings = component.metadata.name, component.settings
    if component.spec.type in SHARED_QUEUE_BROKERS:
        yield create_broken(_CATEGORY, f"{name}: on SNS/SQS, hosts delete each other's messages", "Use another broker.")
    rules = list_rules(component.spec.type, version)
    for rule in rules:
        value = settings.get(rule.setting.lower(), rule.default)
        if value is not None and rule.is_violated(value):
            is_set = rule.setting.lower() in settings
            actual = f"is {value!r}" if is_set else f"is not set, which means {value or 'none'}"
            create_finding = create_broken if rule.is_fatal else create_note
            yield create_finding(_CATEGORY, f"{name}: {rule.setting} {actual}: {rule.effect}", rule.advice)
    known_settings = {setting.lower(): setting for setting in ("actorStateStore", *(rule.setting for rule in rules))}
    for unknown_setting in sorted(settings.keys() - known_settings.keys()):
        if matches := difflib.get_close_matches(unknown_setting, known_settings.keys() - settings.keys(), 1, 0.88):
            yield create_note(
                _CATEGORY,
                f"{name}: Dapr ignores the setting {unknown_setting!r}",
                f"It may stand for {known_settings[matches[0]]}.",
            )
