"""Measures the delay from publishing a message to handling it, during deploys, kills and worker faults.

Each message is published once, through the publisher's own sidecar. The handler records a timestamp.
"""

import statistics
import time

from tests.benchmarks.contenders import CONTENDERS, announce_case, run_contender
from tests.benchmarks.figures import print_figure
from tests.rig.cluster import APP_COMMAND, generate_ids, map_in_parallel

RATE = 60


def deploy_hosts(contender):
    seconds = contender.cluster.replace_hosts(APP_COMMAND, **contender.env)
    print_figure(f"{contender.name}: the slowest app to exit", max(seconds), "s", at_most=contender.get_target(5))


def add_two_hosts(contender):
    for _ in range(2):
        contender.cluster.add_host(APP_COMMAND, **contender.env)
        time.sleep(5)


def wait_for_idle_timeout(_):
    time.sleep(20)


def kill_host(contender):
    contender.cluster.kill_host(contender.cluster.hosts[0])
    time.sleep(10)


def kill_app(contender):
    contender.cluster.hosts[0].app.restart()
    time.sleep(10)


# Each case has a title, a fault, a worker count, a target for the maximum delay in seconds, and options.
FAULTS = [
    ("a deploy, Redis, 60 workers", deploy_hosts, 60, 5, {}),
    ("a deploy, Redis, 300 workers", deploy_hosts, 300, 5, {}),
    ("a deploy, Redis, 1,000 workers", deploy_hosts, 1000, 5, {}),
    ("a deploy, RabbitMQ, 60 workers", deploy_hosts, 60, 5, {"broker": "rabbitmq"}),
    ("a deploy, Kafka, 60 workers", deploy_hosts, 60, 5, {"broker": "kafka"}),
    ("a deploy under load, Redis, 60 workers", deploy_hosts, 60, 5, {"rate": 400}),
    ("two hosts join, 1,000 workers", add_two_hosts, 1000, 5, {}),
    ("the idle timeout of 3 s passes, 1,000 workers", wait_for_idle_timeout, 1000, 5, {"IDLE_SECONDS": 3}),
    ("a host is killed, 1,000 workers", kill_host, 1000, 8, {}),
    ("an app is killed and restarts, 1,000 workers", kill_app, 1000, 8, {}),
]
FAULTY_WORKER_MESSAGE_COUNTS = {"hung": 150, "failing": 150, "slow": 12_000}
"""Maps each faulty worker to the number of messages that it is sent. The count for `slow` overflows an inbox."""


def run(work_directory):
    for title, fault, count, target_seconds, options in FAULTS:
        if announce_case(title, options.get("broker")):
            rate = options.pop("rate", RATE)
            for name in CONTENDERS:
                with run_contender(name, work_directory, generate_ids(count), hosts=3, **options) as contender:
                    with contender.create_traffic(generate_ids(count), rate) as traffic:
                        time.sleep(2)
                        fault(contender)
                    print_delays(contender, traffic, target_seconds)
    # With two cores, the connection pool of the `dapr init` component holds 20 subscriptions.
    for component, count, dapr_init in (("the shipped component", 20, False), ("that of `dapr init`", 12, True)):
        if announce_case(f"healthy workers beside a hung, a failing and a far-behind worker, {component}"):
            for name in CONTENDERS:
                with run_contender(
                    name, work_directory, [*FAULTY_WORKER_MESSAGE_COUNTS, *generate_ids(count)], dapr_init=dapr_init
                ) as contender:
                    measure_isolation(contender, generate_ids(count))


def measure_isolation(contender, workers):
    with contender.create_traffic(workers, 20) as traffic:
        map_in_parallel(
            contender.publish_message,
            [name for name, count in FAULTY_WORKER_MESSAGE_COUNTS.items() for _ in range(count)],
            2,
        )
        time.sleep(15)
    print_delays(contender, traffic, 1)


def print_delays(contender, traffic, target_seconds):
    missing_serials, name = traffic.wait_until_handled(60), contender.name
    if delays := traffic.list_delays():
        print_figure(f"{name}: median", 1000 * statistics.median(delays), "ms")
        print_figure(f"{name}: worst", delays[-1], "s", at_most=contender.get_target(target_seconds))
    counts_text = (
        f"of {len(traffic.sent_at)} ({traffic.count_duplicates()} duplicates, {traffic.refused_count} refused)"
    )
    print_figure(
        f"{name}: not handled a minute later, {counts_text}", len(missing_serials), at_most=contender.get_target(0)
    )
