"""Serves the admin routes, the status page, the health checks and the metrics over HTTP."""
