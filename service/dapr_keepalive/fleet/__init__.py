"""Inspects and changes kit workers on an operator's command. Nothing here changes a worker by itself."""

from dapr_keepalive.fleet.operator import FleetOperator

__all__ = ["FleetOperator"]
