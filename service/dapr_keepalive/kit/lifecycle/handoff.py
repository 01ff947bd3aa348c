"""Passes a moved worker's unacknowledged messages from its previous host to its current one."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from dapr_keepalive.core.errors import KeepaliveError
from dapr_keepalive.kit.actors.protocol import hand_off_messages
from dapr_keepalive.kit.inbox.queue import take_entries
from dapr_keepalive.kit.lifecycle.state import LifecycleState
from dapr_keepalive.kit.messages import Message

if TYPE_CHECKING:
    from dapr_keepalive.kit.lifecycle.controller import WorkerController

MAX_BATCH_MESSAGES, MAX_BATCH_BYTES = 256, 1 << 20


async def hand_off_worker(controller: WorkerController) -> None:
    """Forward messages until the subscriptions have closed. What the new host does not take stays on the broker."""
    controller.begin_handoff()
    queue, listener = controller.queue, controller.listener
    while controller.state is LifecycleState.HANDING_OFF:
        if entries := list(take_entries(queue.iter_unacknowledged(), MAX_BATCH_MESSAGES, MAX_BATCH_BYTES)):
            messages = [entry.message for entry in entries if entry.message]
            if not await hand_off_messages(controller.host.sidecar, controller.worker_id, messages):
                break
            for entry in entries:
                queue.mark_handed_off(entry)
        elif listener.close_tasks:
            await _wait_for_change(controller)
        else:
            break
    if controller.state is LifecycleState.HANDING_OFF:
        controller.close()


async def accept_handoff(controller: WorkerController, messages: list[Message]) -> bool:
    """Return whether all of `messages` are stored or handled, so that the previous host may acknowledge them."""
    if not controller.can_accept_messages:
        return False
    acknowledgements: list[bool] = []
    for message in messages:
        controller.receive_message(message, len(message.data), lambda: acknowledgements.append(True))
    with suppress(KeepaliveError):
        await controller.writer.flush()
    return len(acknowledgements) == len(messages)


async def _wait_for_change(controller: WorkerController) -> None:
    """Return once a message has arrived, the state has changed or a subscription has closed."""
    controller.change_event.clear()
    event_task = asyncio.create_task(controller.change_event.wait())
    try:
        await asyncio.wait([event_task, *controller.listener.close_tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        event_task.cancel()
