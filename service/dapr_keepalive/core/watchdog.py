"""Decides when a process that has lost contact with Dapr should exit, so that it is restarted."""

EXIT_STATUS = 3


def is_expired(last_contact_at: float | None, now: float, timeout: float) -> bool:
    """Return False before the first contact, because a restart cannot fix a configuration that has never worked."""
    return timeout > 0 and last_contact_at is not None and now - last_contact_at >= timeout
