"""Loads the settings and configures logging for a command."""

import logging

import structlog

from dapr_keepalive.app.logs import configure_logs
from dapr_keepalive.settings.model import Settings, load_settings


def load_command_settings(level: int = logging.ERROR) -> tuple[Settings, list[str]]:
    """Return the settings and the warnings about them. `level` applies unless KEEPALIVE_LOG_LEVEL is set."""
    settings, warnings = load_settings()
    if "keepalive_log_level" in settings.model_fields_set:
        level = logging.getLevelNamesMapping()[settings.keepalive_log_level.upper()]
    configure_logs(settings.redactor, level)
    return settings, warnings


def load_settings_and_log_warnings(level: int) -> Settings:
    settings, warnings = load_command_settings(level)
    for warning in warnings:
        structlog.get_logger().warning(warning)
    return settings
