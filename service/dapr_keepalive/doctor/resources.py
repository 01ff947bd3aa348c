"""Reads the Component and Resiliency resources in a directory, as a sidecar does."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import yaml

from dapr_keepalive.core.text import describe_error
from dapr_keepalive.doctor.findings import Finding, create_broken, create_note

MAX_FILE_BYTES = 1 << 20
_OTHER_KINDS = ("Configuration", "HTTPEndpoint", "MCPServer", "Subscription", "WorkflowAccessPolicy")
_NULLS = ("", "~", "null")


class _MetadataEntry(msgspec.Struct):
    name: str
    value: Any = None


class _ComponentSpec(msgspec.Struct):
    type: str
    metadata: list[_MetadataEntry] = []


class _ObjectMetadata(msgspec.Struct):
    name: str = ""


class Component(msgspec.Struct):
    metadata: _ObjectMetadata
    spec: _ComponentSpec
    scopes: list[str] = []

    @property
    def settings(self) -> dict[str, str | None]:
        """Names are in lower case, since Dapr ignores theirs. A value from a secret or from `envRef` is None."""
        return {
            entry.name.lower(): entry.value if isinstance(entry.value, str) else None for entry in self.spec.metadata
        }


class RetryPolicy(msgspec.Struct, rename="camel"):
    max_retries: int = -1
    matching: dict[str, str] = {}
    """If it has any codes, only those errors are retried."""


class Policies(msgspec.Struct, rename="camel"):
    timeouts: dict[str, str] = {}
    retries: dict[str, RetryPolicy] = {}
    circuit_breakers: dict[str, Any] = {}


class PolicyNames(msgspec.Struct, rename="camel"):
    timeout: str = ""
    retry: str = ""
    circuit_breaker: str = ""


class ComponentTarget(msgspec.Struct):
    inbound: PolicyNames = msgspec.field(default_factory=PolicyNames)


class _Targets(msgspec.Struct):
    actors: dict[str, PolicyNames] = {}
    components: dict[str, ComponentTarget] = {}


class _ResiliencySpec(msgspec.Struct):
    policies: Policies = msgspec.field(default_factory=Policies)
    targets: _Targets = msgspec.field(default_factory=_Targets)


class Resiliency(msgspec.Struct):
    spec: _ResiliencySpec = msgspec.field(default_factory=_ResiliencySpec)
    scopes: list[str] = []


@dataclass
class Resources:
    components: list[Component] = field(default_factory=list)
    resiliency_by_file: dict[str, Resiliency] = field(default_factory=dict)
    """The resources are in the order in which Dapr loads them."""
    problems: list[Finding] = field(default_factory=list)


class _TextLoader(yaml.BaseLoader):
    """Reads every scalar as text, and omits a key whose value is null."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        node.value = [
            (key, value)
            for key, value in node.value
            if not (isinstance(value, yaml.ScalarNode) and not value.style and value.value in _NULLS)
        ]
        return super().construct_mapping(node, deep)


def read_resources(directory: Path, app_id: str | None) -> Resources:
    """With `app_id`, omit the resources that are scoped to other apps."""
    resources = Resources()
    for path in sorted([*directory.glob("*.yaml"), *directory.glob("*.yml")]):
        try:
            _read_file(path, app_id, resources)
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            resources.problems.append(create_broken("components", f"{path} cannot be read: {describe_error(error)}"))
    return resources


def _read_file(path: Path, app_id: str | None, resources: Resources) -> None:
    def is_in_scope(scopes: list[str]) -> bool:
        return not (app_id and scopes) or app_id in scopes

    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"expected a regular file of at most {MAX_FILE_BYTES >> 20} MiB")
    for index, document in enumerate(yaml.load_all(path.read_text(encoding="utf-8-sig"), _TextLoader)):
        match document:
            case {"kind": "Component"}:
                if is_in_scope((component := msgspec.convert(document, Component)).scopes):
                    resources.components.append(component)
            case {"kind": "Resiliency"} if index:
                text = f"{path.name}: Dapr ignores a Resiliency resource that is not the first in its file"
                resources.problems.append(create_note("resiliency", text, "Move it to a file of its own."))
            case {"kind": "Resiliency"}:
                if is_in_scope((resiliency := msgspec.convert(document, Resiliency, strict=False)).scopes):
                    resources.resiliency_by_file[path.name] = resiliency
            case {"kind": str(kind)} if kind not in _OTHER_KINDS:
                text = f"{path.name}: Dapr ignores a resource of the kind {kind!r}"
                resources.problems.append(create_note("components", text, "Check its spelling and case."))
