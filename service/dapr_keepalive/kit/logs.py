"""The logger that a worker has as `self.log`."""

import logging
from contextvars import ContextVar
from typing import Any

from dapr_keepalive.core.text import escape_unprintable

current_message_id: ContextVar[str | None] = ContextVar("current_message_id", default=None)


class WorkerLogger(logging.LoggerAdapter[logging.Logger]):
    """Begins each line with the worker's and the message's ids, and also sets them as attributes of the record."""

    def __init__(self, logger: logging.Logger, actor_type: str, actor_id: str) -> None:
        super().__init__(logger)
        self._actor_type, self._actor_id = actor_type, actor_id

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if not self.isEnabledFor(level):
            return
        message_id = current_message_id.get()
        prefix = escape_unprintable(f"[{self._actor_type}/{self._actor_id}{f' {message_id}' if message_id else ''}]")
        ids = {"actor_type": self._actor_type, "actor_id": self._actor_id, "message_id": message_id}
        kwargs.update(extra=ids | (kwargs.get("extra") or {}), stacklevel=kwargs.get("stacklevel", 1) + 1)
        self.logger.log(level, f"{prefix.replace('%', '%%') if args else prefix} {msg}", *args, **kwargs)
