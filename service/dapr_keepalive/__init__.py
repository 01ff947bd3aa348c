"""Keeps Dapr actors that hold subscriptions listening."""

__version__ = "0.3.0"
