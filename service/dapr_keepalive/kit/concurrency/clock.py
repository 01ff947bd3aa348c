"""The kit's clock."""

import time

_read_monotonic_clock = time.monotonic
_EPOCH = time.time() - time.monotonic()


def get_time() -> float:
    """Return a Unix time that never steps, so that it serves both for timeouts and for stored timestamps."""
    return _EPOCH + _read_monotonic_clock()
