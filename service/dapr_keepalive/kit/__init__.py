"""The worker kit: makes a Python actor a worker that starts, stops and heals itself."""

from dapr_keepalive.kit.hosting.attach import attach
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.worker import Worker

__all__ = ["Message", "Topic", "Worker", "attach"]
