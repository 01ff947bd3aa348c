"""Signals detect lost workers and yield hints. A signal that fails only delays recovery until the next sweep."""
