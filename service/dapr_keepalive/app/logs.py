"""Sends logs to standard error: as text on a terminal, and as JSON anywhere else."""

import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from dapr_keepalive.core.text import Redactor, escape_unprintable


def configure_logs(redactor: Redactor, level: int = logging.INFO) -> None:
    is_terminal = sys.stderr.isatty()

    def sanitize_value(value: Any) -> Any:
        if isinstance(value, list):
            return [sanitize_value(item) for item in value]
        if isinstance(value, dict):
            return {key: sanitize_value(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        return escape_unprintable(redactor.redact_text(value)) if is_terminal else redactor.redact_text(value)

    def sanitize_event(_logger: object, _method: str, event: EventDict) -> EventDict:
        sanitized = {key: sanitize_value(value) for key, value in event.items()}
        if "exception" in event:  # A traceback keeps its line breaks.
            sanitized["exception"] = "\n".join(sanitize_value(redactor.redact_text(event["exception"]).split("\n")))
        return sanitized

    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if is_terminal else "iso", utc=not is_terminal),
        # The other ways to render a traceback print local variables, tokens included.
        structlog.processors.format_exc_info,
        sanitize_event,
        structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=structlog.dev.plain_traceback)
        if is_terminal
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # The stream is looked up for each line, because the progress bar replaces it to print lines above itself.
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    library_handler = logging.StreamHandler(sys.stderr)
    remove_metadata = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    library_handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=[remove_metadata, *processors]))
    logging.basicConfig(handlers=[library_handler], level=logging.ERROR, force=True)
    # By default Python prints these as plain text, between the lines of JSON.
    sys.unraisablehook = lambda failure: logging.error("a library failed to clean up", exc_info=failure.exc_value)
