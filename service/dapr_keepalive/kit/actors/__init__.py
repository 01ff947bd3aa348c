"""Access to Dapr actors: their state, the calls between hosts, the index, and the SDK."""
