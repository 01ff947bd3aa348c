"""Checks that run before the kit hosts any worker."""

import asyncio
import hashlib
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

from dapr.actor import Actor

from dapr_keepalive.core.errors import SettingError, UnsafeError
from dapr_keepalive.kit.actors.sdk import OVERRIDDEN_HOOKS, SUPPORTED_VERSIONS
from dapr_keepalive.kit.worker import Worker

LOCK_TIMEOUT_SECONDS = 5
"""A new process waits this long for the one that it replaces."""


def check_sdk() -> None:
    """The self-heal overrides private hooks. If the SDK no longer calls them, every worker would seem stopped."""
    for hook in OVERRIDDEN_HOOKS:
        if not hasattr(Actor, hook):
            raise UnsafeError(
                f"the kit needs Actor.{hook}, which the Dapr SDK {version('dapr')} does not have. "
                f"Install a version that it works with: pip install '{SUPPORTED_VERSIONS}'"
            )


def check_limits(worker_class: type[Worker]) -> None:
    for name in ("max_attempts", "max_inbox_messages", "max_inbox_bytes", "max_failed_messages"):
        if not isinstance(value := getattr(worker_class, name), int) or value < 1:
            raise SettingError(f"{worker_class.__name__}.{name} must be a whole number of 1 or more, not {value!r}")
    if (timeout := worker_class.handler_timeout) is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise SettingError(
            f"{worker_class.__name__}.handler_timeout must be None or a positive number, not {timeout!r}"
        )


@asynccontextmanager
async def lock_actor_type(sidecar_address: str, actor_type: str) -> AsyncIterator[None]:
    """Dapr assumes that its app is one process. A second would keep its own copy of each worker, and miss a Stop.

    The lock is an abstract socket: it needs no file, ends with its process, and has the same scope as loopback.
    """
    if sys.platform != "linux":
        yield
        return
    name = "\0dapr-keepalive-" + hashlib.sha256(f"{sidecar_address} {actor_type}".encode()).hexdigest()
    with socket.socket(socket.AF_UNIX) as lock:
        os.register_at_fork(after_in_child=lock.close)
        for _ in range(10 * LOCK_TIMEOUT_SECONDS):
            with suppress(OSError):
                lock.bind(name)
                break
            await asyncio.sleep(0.1)
        else:
            raise UnsafeError(
                f"another process already hosts {actor_type} for the sidecar at {sidecar_address}. Run one process "
                "for each sidecar, as with `uvicorn --workers 1`, and add replicas to scale."
            )
        yield
