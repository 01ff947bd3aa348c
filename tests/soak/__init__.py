"""Injects random faults on real Dapr and Redis, and checks the invariants throughout."""
