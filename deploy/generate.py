"""Writes deploy/kubernetes from the Helm chart, and deploy/router-components for Compose. It needs `helm` on PATH."""

import json
import re
import subprocess
from pathlib import Path

import yaml

HERE = Path(__file__).parent
HEAD = "# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.\n"
VALUES = (
    "roster.url=dapr://app-records/workers,notices=notices/keepalive,headless=false,"
    "redisComponents.host=redis:6379,redisComponents.appId=myapp,redisComponents.notices=true"
)
SHARDS = 3
RESOURCES = ["deployment.yaml", "service.yaml", "disruption-budget.yaml"]
COMPONENTS = ["components/app-records.yaml", "components/notices.yaml"]
ROUTER_COMPONENTS = ["statestore.yaml", "pubsub.yaml", "resiliency.yaml"]
KUSTOMIZATION = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}


def render(values):
    """The text of each template, by its name."""
    command = ["helm", "template", "keepalive", HERE / "helm", "--set", values]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Kustomize puts a hash of the settings in the ConfigMap's name, which does the checksum's job.
    text = re.sub(r"^ *checksum/settings: .*\n", "", text, flags=re.MULTILINE)
    parts = re.split(r"^---\n# Source: .*/(.*)\n", text, flags=re.MULTILINE)[1:]
    return {name: part.strip() + "\n" for name, part in zip(parts[::2], parts[1::2], strict=True)}


def patch(old, new, path=""):
    """The JSON patch that turns `old` into `new`, which only changes and adds."""
    if isinstance(new, dict):
        for key, value in new.items():
            place = f"{path}/{key.replace('/', '~1')}"
            yield from patch(old[key], value, place) if key in old else [{"op": "add", "path": place, "value": value}]
    elif isinstance(new, list):
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            yield from patch(before, after, f"{path}/{index}")
        yield from ({"op": "add", "path": f"{path}/-", "value": value} for value in new[len(old) :])
    elif old != new:
        yield {"op": "replace", "path": path, "value": new}


def dump(comment, value):
    return f"# {comment}\n{yaml.safe_dump(value, sort_keys=False)}"


def generate_files():
    base, sharded = render(VALUES), render(f"{VALUES},shards={SHARDS}")
    changes = {name: list(patch(yaml.safe_load(base[name]), yaml.safe_load(sharded[name]))) for name in RESOURCES}
    image, tag = re.search(r'image: "(.*):(.*)"', base["deployment.yaml"]).groups()
    settings = [f"{name}={value}" for name, value in yaml.safe_load(base["settings.yaml"])["data"].items()]
    texts = {f"base/{path}": base[Path(path).name] for path in RESOURCES + COMPONENTS}
    texts["base/kustomization.yaml"] = dump(
        "Apply it in the namespace of the hosts. Under `images`, add newName, with the place that you pushed to.",
        KUSTOMIZATION
        | {
            "resources": RESOURCES + COMPONENTS,
            "images": [{"name": image, "newTag": tag}],
            "configMapGenerator": [{"name": "keepalive", "literals": settings}],
        },
    )
    texts["sharded/stateful-set.yaml"] = dump(
        "/spec/replicas is the number of shards. Change it here and apply: `kubectl scale` does not tell the pods.",
        changes["deployment.yaml"],
    )
    shard = "spec.template.spec.containers.[name=keepalive].env.[name=KEEPALIVE_SHARD].value"
    count = {"select": {"kind": "StatefulSet"}, "fieldPaths": [shard], "options": {"delimiter": "/", "index": 1}}
    texts["sharded/kustomization.yaml"] = dump(
        "One pod for each shard. The number in KEEPALIVE_SHARD is copied from the number of pods.",
        KUSTOMIZATION
        | {
            "resources": ["../base"],
            "patches": [
                {"path": "stateful-set.yaml", "target": {"kind": "Deployment"}, "options": {"allowKindChange": True}},
                {"target": {"kind": "Service"}, "patch": json.dumps(changes["service.yaml"])},
            ],
            "replacements": [{"source": {"kind": "StatefulSet", "fieldPath": "spec.replicas"}, "targets": [count]}],
        },
    )
    return {HERE / "kubernetes" / path: HEAD + text for path, text in texts.items()}


def generate_router_components():
    """Return the shipped Redis components, with the address that Redis has in Compose."""
    header = HEAD.replace("deploy/helm", "components/redis")
    texts = {name: (HERE.parent / "components" / "redis" / name).read_text() for name in ROUTER_COMPONENTS}
    return {
        HERE / "router-components" / name: header + text.replace("localhost:6379", "redis:6379")
        for name, text in texts.items()
    }


if __name__ == "__main__":
    for file, content in (generate_files() | generate_router_components()).items():
        file.write_text(content)
