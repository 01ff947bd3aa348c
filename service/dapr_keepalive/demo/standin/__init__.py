"""Imitates Dapr's sidecar on machines without Dapr. It is not Dapr, and `serve` never uses it.

It supports one actor host. The contract tests verify that it behaves like real Dapr.
"""
