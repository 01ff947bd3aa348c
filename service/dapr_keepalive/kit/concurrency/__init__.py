"""Tasks, locks, limits and the clock. They know nothing about Dapr or workers."""
