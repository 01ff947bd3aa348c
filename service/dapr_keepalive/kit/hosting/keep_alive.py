"""Makes the server keep an idle connection for longer than Dapr does.

If the server closes one just as Dapr reuses it, that actor call or deactivation fails, and Dapr does not retry it.
"""

import signal

import uvicorn

MIN_KEEP_ALIVE_SECONDS = 100
"""Dapr closes an idle connection after 90 s, and uvicorn by default after 5 s."""


def extend_keep_alive_timeout() -> None:
    """Call this before the server listens. An app can reach its server only through the signal handler."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(server, uvicorn.Server):
        server.config.timeout_keep_alive = max(server.config.timeout_keep_alive, MIN_KEEP_ALIVE_SECONDS)
