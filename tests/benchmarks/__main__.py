"""Runs the named benchmarks, or all of them. Each is a module in this package with a `run(work_directory)`."""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

BENCHMARK_NAMES = [
    "delay",
    "flow",
    "metrics",
    "router",
    "router_app",
    "touch",
    "hangs",
    "rosters",
    "million",
    "memory",
    "rest",
    "rate",
    "reminders",
    "gap",
    "losses",
    "stranding",
    "fleet",
]

if unknown_names := set(sys.argv[1:]) - set(BENCHMARK_NAMES):
    sys.exit(f"unknown benchmark {', '.join(unknown_names)}; choose from: {' '.join(BENCHMARK_NAMES)}")
print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}")
for name in sys.argv[1:] or BENCHMARK_NAMES:
    module = importlib.import_module(f"tests.benchmarks.{name}")
    print(f"\n== {name}: {module.__doc__.splitlines()[0]}", flush=True)
    with tempfile.TemporaryDirectory(prefix="keepalive-bench-") as work_directory:
        module.run(Path(work_directory))
