"""Assembles the service, and owns its tasks and its shutdown."""
