"""Runs Dapr's Scheduler on loopback addresses, alone or as an HA set."""

import subprocess
from functools import cache

from dapr_keepalive.demo.cluster import find_dapr_program
from dapr_keepalive.demo.processes import allocate_port

SCHEDULER = find_dapr_program("scheduler")
AUTHORITIES = ("placement", "scheduler")


@cache
def can_scheduler_place_actors():
    """The Scheduler can serve placement from Dapr 1.19."""
    usage = subprocess.run([SCHEDULER, "--help"], capture_output=True) if SCHEDULER else None
    return bool(usage) and b"--placement-enabled" in usage.stdout + usage.stderr


class SchedulerSet:
    """All members use the same ports, each on its own address, as pods behind a headless Service do."""

    def __init__(self, cluster, *flags, addresses=("127.0.0.1",)):
        self.port, self.metrics_port, self.etcd_port, peer_port = (allocate_port() for _ in range(4))
        peers = ",".join(f"member-{address}=http://{address}:{peer_port}" for address in addresses)
        self.members = {
            address: cluster.start_process(
                "scheduler",
                [
                    SCHEDULER,
                    f"--id=member-{address}",
                    f"--port={self.port}",
                    f"--override-broadcast-host-port={address}:{self.port}",
                    f"--healthz-port={allocate_port()}",
                    f"--metrics-port={self.metrics_port}",
                    f"--etcd-initial-cluster={peers}",
                    f"--etcd-client-port={self.etcd_port}",
                    f"--etcd-data-dir={cluster.work_directory / f'etcd-{address}'}",
                    f"--identity-directory-write={cluster.work_directory / 'identity'}",
                    *(f"--{name}listen-address={address}" for name in ("", "healthz-", "metrics-", "etcd-client-")),
                    *flags,
                ],
                {"DAPR_HOST_IP": address},
            )
            for address in addresses
        }
        self.sidecar_flag = "--scheduler-host-address=" + ",".join(f"{address}:{self.port}" for address in addresses)
        self.metrics_urls = ",".join(f"http://{address}:{self.metrics_port}" for address in addresses)
