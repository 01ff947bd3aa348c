"""Runs `serve` with no minimum interval, so that a test need not wait 30 s for the timer."""

from dapr_keepalive import cli
from dapr_keepalive.settings import model

model.MIN_INTERVAL_SECONDS = 0
cli.main()
