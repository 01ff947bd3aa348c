"""The base class of workers."""

import logging
from abc import abstractmethod
from collections.abc import Awaitable, Iterable
from functools import cached_property, partial
from typing import Any, ClassVar

import msgspec
from dapr.actor import Actor

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.kit.actors.arrivals import record_arrival
from dapr_keepalive.kit.actors.interfaces import JsonObject, WorkerInterface
from dapr_keepalive.kit.actors.protocol import HandoffRequest, InspectRequest, KeySelection, PageRequest, ResumeRequest
from dapr_keepalive.kit.actors.record import StoredConfig
from dapr_keepalive.kit.actors.router_protocol import DeliveryReply, DeliveryRequest, decode_routed_message
from dapr_keepalive.kit.actors.sdk import ActorMethodContext
from dapr_keepalive.kit.lifecycle.activation import Activation, pause_requested
from dapr_keepalive.kit.lifecycle.handoff import accept_handoff
from dapr_keepalive.kit.lifecycle.status import describe_details, describe_state, describe_status
from dapr_keepalive.kit.logs import WorkerLogger
from dapr_keepalive.kit.messages import Message, Topic
from dapr_keepalive.kit.payloads import encode_payload
from dapr_keepalive.kit.pubsub.tracing import get_context_headers
from dapr_keepalive.sidecar.publishing import publish_message


class Worker(Actor, WorkerInterface):
    """Subclass it with `topics` and `on_message`, and pass the class to `attach`."""

    max_attempts: ClassVar[int] = 4
    """After `on_message` has raised this often on one message, the message is kept as failed."""
    handler_timeout: ClassVar[float | None] = 300
    """After this many seconds `on_message` is cancelled, which counts as an attempt."""
    max_inbox_messages: ClassVar[int] = 10_000
    max_inbox_bytes: ClassVar[int] = 64 << 20
    max_failed_messages: ClassVar[int] = 10_000

    _keepalive: Activation
    """`attach` sets it. A subclass shares this namespace, so the kit keeps all its state there."""

    @abstractmethod
    async def topics(self) -> Iterable[Topic]:
        """Return the topics to subscribe to. It is called at each start and self-heal."""

    @abstractmethod
    def on_message(self, message: Message) -> Awaitable[None] | None:
        """Handle one message in the actor's turn, or raise to have it retried. Without `async` it runs in a thread."""

    async def on_start(self) -> None:
        """Start the worker's own timers. It is called whenever the worker begins to run on this object."""

    async def on_stop(self) -> None:
        """Undo `on_start`. It is called at a Stop, a repeated Start, a deactivation, a move and a shutdown."""

    async def on_delete(self) -> None:
        """Remove the worker's own state. It is called once the worker has stopped for a Delete."""

    @cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """It adds the worker's id to each line and, in a handler, the message's id."""
        return WorkerLogger(logging.getLogger(type(self).__module__), type(self).__name__, self.id.id)

    @property
    def config(self) -> Any:
        """The JSON value with which the worker was last started, or None."""
        return self._keepalive.controller.config if hasattr(self, "_keepalive") else None

    async def start(self, config: Any = None) -> JsonObject:
        """Record the worker as running, and subscribe. With no `config`, the last one is kept."""
        await self._keepalive.start_worker(None if config is None else StoredConfig.parse(msgspec.json.encode(config)))
        return describe_status(self._keepalive.controller)

    async def stop(self) -> JsonObject:
        """Record the worker as stopped, and unsubscribe. Waiting messages stay in the inbox until the next start."""
        await self._keepalive.stop_worker()
        return self._keepalive.mark_if_missing(describe_status(self._keepalive.controller))

    async def delete(self) -> JsonObject:
        """Stop the worker, and remove everything that the kit has stored for it. If it fails, call it again."""
        await self.stop()
        await self.on_delete()
        await self._keepalive.erase_worker()
        return describe_status(self._keepalive.controller)

    async def touch(self) -> JsonObject:
        """Return the worker's status. The self-heal has already run, as it does before every method."""
        return await self._keepalive.report_status()

    async def publish(self, topic: Topic, value: Any) -> None:
        """Publish bytes unchanged, and any other value as JSON. In a handler it continues the message's trace."""
        host, actor_type = self._keepalive.host, self._keepalive.worker_id.actor_type
        headers = get_context_headers()
        # With its own tracing off, Dapr ignores the headers, so they are also set in the envelope.
        metadata = {f"cloudevent.{name}": text for name, text in headers.items()} | dict(topic.metadata)
        try:
            await publish_message(host.sidecar, topic, *encode_payload(value), metadata=metadata, headers=headers)
        except SidecarError as error:
            error.send_control_request = partial(host.subscriptions.check_broker, actor_type, topic.pubsub)
            raise

    async def keepalive_inspect(self, request: InspectRequest) -> JsonObject:
        await self._keepalive.sync_message_counts()
        return describe_details(self._keepalive.controller, include_config=request.config)

    async def keepalive_pause(self) -> JsonObject:
        if is_running := self._keepalive.controller.is_recorded_running:
            with pause_requested.set(True):
                await self.stop()
        return describe_state(self._keepalive.controller) | {"changed": is_running}

    async def keepalive_unpause(self) -> JsonObject:
        if is_paused := self._keepalive.controller.is_paused:
            await self.start(None)
        return describe_state(self._keepalive.controller) | {"changed": is_paused}

    async def keepalive_failed(self, page: PageRequest) -> JsonObject:
        return self._keepalive.mark_if_missing(await self._keepalive.failed_messages.list_page(page))

    async def keepalive_retry(self, selection: KeySelection) -> JsonObject:
        reply = await self._keepalive.failed_messages.retry_selection(selection)
        await self._keepalive.sync_message_counts()
        return self._keepalive.mark_if_missing(reply)

    async def keepalive_discard(self, selection: KeySelection) -> JsonObject:
        reply = await self._keepalive.failed_messages.discard_selection(selection)
        await self._keepalive.sync_message_counts()
        return self._keepalive.mark_if_missing(reply)

    async def keepalive_resume(self, request: ResumeRequest) -> JsonObject:
        """A call from another host only asks for the status, and must not wait for a handler."""
        if request.host == self._keepalive.host.name:
            await self._keepalive_run_turn()
        else:
            self._keepalive.controller.record_handoff(request.host)
            # That host may have stored and acknowledged messages after this one had loaded the inbox.
            await self._keepalive.controller.writer.load_index(force_reload=False)
        return describe_status(self._keepalive.controller)

    async def keepalive_deliver(self, request: DeliveryRequest) -> DeliveryReply:
        messages = map(decode_routed_message, request.payloads)
        return await self._keepalive.deliver_messages(request.token, messages, self.on_message)

    async def keepalive_handoff(self, request: HandoffRequest) -> bool:
        return await accept_handoff(self._keepalive.controller, request.messages)

    async def _keepalive_run_turn(self) -> None:
        await self._keepalive.create_turn(self.on_message).handle_queue()

    async def _on_pre_actor_method_internal(self, method_context: ActorMethodContext) -> None:
        record_arrival()
        await self._keepalive.prepare_call(method_context.method_name)
        await super()._on_pre_actor_method_internal(method_context)

    async def _save_state_internal(self) -> None:
        await self._keepalive.wait_for_handler()
        await super()._save_state_internal()  # type: ignore[no-untyped-call]

    async def _on_invoke_failed_internal(self, exception: Exception | None = None) -> None:
        await self._keepalive.wait_for_handler()
        await super()._on_invoke_failed_internal(exception)  # type: ignore[no-untyped-call]

    async def _on_deactivate_internal(self) -> None:
        self._keepalive.handle_deactivation()
        await self._keepalive.hooks.run_stop_hook()
        await super()._on_deactivate_internal()
