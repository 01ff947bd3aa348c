"""Runs the sample host, where the worker `slow` sleeps and `broken` raises.

The file that DEMO_HANDLED_LOG names gets a line for each handled message.
"""

import asyncio
import logging
import os
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from dapr_keepalive.kit import Message, Topic, Worker, attach

SLOW_SECONDS = 0.3
HANDLED_LOG = Path(os.environ.get("DEMO_HANDLED_LOG", os.devnull))


class WorkerActor(Worker):
    async def topics(self) -> list[Topic]:
        return [Topic("pubsub", f"orders-{self.id}")]

    async def on_message(self, message: Message) -> None:
        if self.id.id == "broken":
            raise RuntimeError("this handler is broken")
        await asyncio.sleep(SLOW_SECONDS if self.id.id == "slow" else 0)
        _append_log_line(f"{self.id} {message.json()['number']} {time.time()}\n")


def _append_log_line(line: str) -> None:
    with HANDLED_LOG.open("a") as handled_log:
        handled_log.write(line)


app = FastAPI()
attach(app, WorkerActor)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ["APP_PORT"]), log_level=logging.WARNING)
