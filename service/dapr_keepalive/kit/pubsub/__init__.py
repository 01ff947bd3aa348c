"""Subscriptions, broker capabilities, CloudEvents, and the workarounds that Dapr's streams need."""
