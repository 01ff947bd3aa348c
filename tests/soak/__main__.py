import argparse
import sys
import tempfile
from pathlib import Path

from dapr_keepalive.demo.cluster import is_dapr_installed
from tests.rig.cluster import ClusterFixture
from tests.rig.redis_server import REDIS_SERVER
from tests.rig.scheduler import AUTHORITIES
from tests.soak.run import run_soak

parser = argparse.ArgumentParser(prog="make soak")
parser.add_argument("--minutes", type=float, default=30)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--authority", choices=AUTHORITIES, default="placement")
options = parser.parse_args()
if not (is_dapr_installed() and REDIS_SERVER):
    sys.exit("the soak needs real Dapr and redis-server")

work_directory = Path(tempfile.mkdtemp(prefix="keepalive-soak-"))
print(f"Seed {options.seed}, authority {options.authority}. The logs are kept in {work_directory}.")
with ClusterFixture(work_directory, real=True, store="redis", authority=options.authority) as cluster:
    print("Passed:", run_soak(cluster, options.minutes * 60, options.seed))
