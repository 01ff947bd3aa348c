"""Holds the HTTP and gRPC clients for a Dapr sidecar."""
