"""Builds the service's status. Nothing in this package affects scheduling."""
