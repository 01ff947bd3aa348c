"""Measures the CPU time and the memory of real processes."""

import json
import re
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil


def read_cpu_seconds(*processes):
    return sum(sum(psutil.Process(process.child.pid).cpu_times()[:2]) for process in processes)


def read_peak_megabytes(process):
    status = Path(f"/proc/{process.child.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def measure_poke(service):
    """Return the CPU seconds, the wall seconds and the report of one sweep, including its load."""
    cpu_before, started_at = read_cpu_seconds(service.process), time.perf_counter()
    connection = HTTPConnection("127.0.0.1", service.port, timeout=1800)
    connection.request("POST", "/admin/poke")
    report = json.load(connection.getresponse())
    connection.close()
    return read_cpu_seconds(service.process) - cpu_before, time.perf_counter() - started_at, report
