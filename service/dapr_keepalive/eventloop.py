"""Runs a coroutine on uvloop, which is faster, or on asyncio's own loop where that is not installed."""

try:
    from uvloop import run
except ImportError:
    from asyncio import run

__all__ = ["run"]
