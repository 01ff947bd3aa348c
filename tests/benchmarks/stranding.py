"""Counts the messages that RabbitMQ leaves unacknowledged on a closed subscription, and those that Kafka redelivers."""

import time

from tests.benchmarks.contenders import KIT, announce_case, run_contender
from tests.benchmarks.figures import print_figure
from tests.rig.cluster import APP_COMMAND, generate_ids

WORKERS = generate_ids(20)
RATE = 300


def restart_each_worker(cluster):
    for worker in WORKERS * 5:
        cluster.get_reply(worker, "Stop")
        cluster.get_reply(worker, "Start")


def add_host(cluster):
    cluster.add_host(APP_COMMAND)
    time.sleep(5)


def deploy_hosts(cluster):
    cluster.replace_hosts(APP_COMMAND, delay_seconds=2)


def run(work_directory):
    for broker in ("rabbitmq", "kafka"):
        if not announce_case(f"{broker}, {len(WORKERS)} workers, {RATE} messages a second", broker):
            continue
        with run_contender(KIT, work_directory, WORKERS, broker=broker) as kit:
            for apply_change in (restart_each_worker, add_host, deploy_hosts):
                with kit.create_traffic(WORKERS, RATE) as traffic:
                    time.sleep(1)
                    apply_change(kit.cluster)
                missing_count = len(traffic.wait_until_handled(15))
                label = f"{apply_change.__name__}: of {len(traffic.sent_at)} messages"
                print_figure(f"{label}, not handled 15 s later", missing_count, at_most=0)
                if missing_count:
                    print_figure(f"{label}, not handled after another 45 s", len(traffic.wait_until_handled(45)))
                print_figure(f"{label}, handled twice", traffic.count_duplicates())
