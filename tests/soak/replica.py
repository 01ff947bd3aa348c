"""Runs `serve`, and writes its task count each second to the file that TASKS_FILE names."""

import asyncio
import os
from pathlib import Path

from dapr_keepalive import cli
from dapr_keepalive.app import server

original_run_server = server.run_server


def write_task_count():
    with Path(os.environ["TASKS_FILE"]).open("a") as file:
        print(len(asyncio.all_tasks()), file=file)
    asyncio.get_running_loop().call_later(1, write_task_count)


async def run_server_with_task_count(settings):
    write_task_count()
    return await original_run_server(settings)


server.run_server = run_server_with_task_count
cli.main()
