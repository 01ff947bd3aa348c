"""The state of each worker on this host, and the actor calls that handle its messages."""
