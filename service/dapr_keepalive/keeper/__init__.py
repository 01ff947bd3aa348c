"""Runs the core on an event loop: it loads the roster, sends Touches and records their outcomes."""

from dapr_keepalive.keeper.keeper import Keeper

__all__ = ["Keeper"]
