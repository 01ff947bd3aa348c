"""Runs the kit, the released kit and forwarding, each on real Dapr with the shipped components and defaults.

CONTENDERS and CASES filter a run, as in: CONTENDERS="kit release" CASES=deploy make bench ONLY=delay
"""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from dapr_keepalive.demo.cluster import is_dapr_installed
from dapr_keepalive.demo.processes import wait_until
from tests.rig.brokers import BROKERS
from tests.rig.cluster import APP_COMMAND, ClusterFixture, map_in_parallel
from tests.rig.redis_server import REDIS_SERVER
from tests.rig.traffic import Traffic

KIT, RELEASE, FORWARDING = "kit", "release", "forwarding"
ROUTER = "router"
EVERY_WORKER = "*"
CONTENDERS = os.environ.get("CONTENDERS", f"{KIT} {FORWARDING}").split()
SHARED_TOPIC = "all"


def announce_case(title, broker="redis"):
    """Return whether to run the case `title`. Print the title if CASES selects it, with the reason for any skip."""
    if not any(case_filter in title for case_filter in os.environ.get("CASES", "").split(";")):
        return False
    skip_reason = BROKERS[broker].skip_reason if broker in BROKERS else None
    if not (is_dapr_installed() and REDIS_SERVER):
        skip_reason = "needs real Dapr and Redis"
    print(f" {title}" + (f": skipped, as it {skip_reason}" if skip_reason else ""), flush=True)
    return not skip_reason


class Contender:
    def __init__(self, name, cluster, env):
        self.name, self.cluster, self.env = name, cluster, env

    def get_topic(self, worker):
        return SHARED_TOPIC if self.name in (FORWARDING, ROUTER) else worker

    def publish_message(self, worker, serial=None):
        self.cluster.publish_event(self.get_topic(worker), [worker, serial], subject=worker)

    def create_traffic(self, workers, rate):
        return Traffic(self.cluster, workers, rate, self.get_topic(None), has_subjects=self.name == ROUTER)

    def get_target(self, value):
        return value if self.name in (KIT, ROUTER) else None


@contextmanager
def run_contender(
    name,
    work_directory,
    workers,
    *,
    hosts=1,
    broker="redis",
    dapr_init=False,
    settings=None,
    fanout=False,
    **env,
):
    """Yield once each of `workers` that has a working handler has handled a message. A kit runs with one service.

    `settings` change the pub/sub component. With `fanout` every worker gets every message, and otherwise a router
    matches on the subject.
    """
    with ClusterFixture(Path(tempfile.mkdtemp(dir=work_directory)), real=True, store="redis", broker=broker) as cluster:
        if name == FORWARDING:
            env |= {"FORWARD": f"to-{SHARED_TOPIC}", "FANOUT_IDS": " ".join(workers) if fanout else ""}
        if name == RELEASE:
            env |= cluster.unpack_release("0.2.0")
            cluster.remove_retry_policy()
            if broker == "redis":
                text = (cluster.work_directory / "release/components/redis/pubsub.yaml").read_text()
                address = f"127.0.0.1:{cluster.redis.port}"
                (cluster.components_directory / "pubsub.yaml").write_text(text.replace("localhost:6379", address))
        if dapr_init:
            cluster.use_components_of_dapr_init()
        cluster.edit_component(**settings or {})
        contender = Contender(name, cluster.start(hosts, APP_COMMAND, **env), env)
        if name == FORWARDING:
            time.sleep(1)
        else:
            if name == ROUTER:
                cluster.start_subscribers(workers, SHARED_TOPIC, by_subject=not fanout)
            else:
                map_in_parallel(lambda worker: cluster.call_actor(worker, "Start"), workers)
            cluster.start_service(**cluster.kit_roster).wait_for_sweep(120)
        healthy_workers = {worker for worker in workers if worker.startswith(("w", "counting"))}
        map_in_parallel(contender.publish_message, [EVERY_WORKER] if fanout else healthy_workers)
        wait_until(
            lambda: healthy_workers <= {entry[0] for entry in cluster.handled_log.read_entries()},
            "the first messages",
            180,
        )
        yield contender
