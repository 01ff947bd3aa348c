"""The core makes every decision, with no I/O and no clock. Callers pass `now`, in monotonic seconds."""
