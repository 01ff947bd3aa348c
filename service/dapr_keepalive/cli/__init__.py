"""Implements the command line."""

from dapr_keepalive.cli.commands import main

__all__ = ["main"]
