"""The kit worker that represents one subscribed actor, and so gives it retries and failed messages."""

import asyncio
from contextvars import ContextVar

import msgspec
from dapr.actor import ActorId, ActorInterface, actormethod
from dapr.actor.runtime.context import ActorRuntimeContext

from dapr_keepalive.core.errors import ConfigError, UnsafeError
from dapr_keepalive.kit import Message, Topic, Worker
from dapr_keepalive.kit.actors.interfaces import JsonObject
from dapr_keepalive.kit.actors.protocol import InspectRequest
from dapr_keepalive.kit.actors.record import StoredConfig
from dapr_keepalive.kit.actors.router_protocol import DeliveryReply, DeliveryRequest, decode_routed_message
from dapr_keepalive.router.calls import ActorCaller, CallOutcome
from dapr_keepalive.router.relay import MessageRelay, Offer
from dapr_keepalive.router.subscription import ActorSubscription, get_represented_actor, parse_subscription

SUBSCRIBE_METHOD = "KeepaliveSubscribe"

_current_offer = ContextVar[Offer]("current_offer")
"""It belongs to one call, because a method keeps running beside the next after Dapr has cancelled it."""


class SubscribeInterface(ActorInterface):
    @actormethod(name=SUBSCRIBE_METHOD)  # type: ignore[untyped-decorator]
    async def keepalive_subscribe(self, config: StoredConfig) -> JsonObject:
        raise NotImplementedError


class KeepaliveRouter(Worker, SubscribeInterface):
    """Its configuration is its actor's subscription."""

    handler_timeout = None
    """The call to the actor has the timeout, because it outlasts an attempt."""

    def __init__(self, caller: ActorCaller, context: ActorRuntimeContext, actor_id: ActorId) -> None:
        super().__init__(context, actor_id)
        self._caller = caller
        self._relay = MessageRelay(self._start_call)

    async def topics(self) -> list[Topic]:
        return parse_subscription(msgspec.json.encode(self.config)).list_topics()

    async def keepalive_subscribe(self, config: object) -> JsonObject:
        """An unchanged subscription is left as it is, so that repeating a request does not undo an operator's Stop."""
        has_routes = bool(self._keepalive.controller.routes)  # An unfinished Delete leaves no route.
        try:
            if config != self.config or not has_routes:
                await self._check_components(parse_subscription(msgspec.json.encode(config)))
                await self.start(config)
        except (ConfigError, UnsafeError) as error:
            return {"refusal": str(error)}
        self._relay.retain_routes(lambda token: token in self._keepalive.controller.routes)
        return await self.keepalive_inspect(InspectRequest(config=True))

    async def keepalive_deliver(self, request: DeliveryRequest) -> DeliveryReply:
        payloads = request.payloads if self.config and self.config.get("batch") else []
        with _current_offer.set(Offer(request.token, [decode_routed_message(each).message for each in payloads])):
            return await super().keepalive_deliver(request)

    async def on_message(self, message: Message) -> None:
        await self._relay.relay_message(message, _current_offer.get(Offer()))

    def _start_call(self, messages: list[Message]) -> asyncio.Task[CallOutcome]:
        subscription = msgspec.convert(self.config, ActorSubscription)
        return self._caller.start_call(get_represented_actor(self.id.id), subscription, messages)

    async def _check_components(self, subscription: ActorSubscription) -> None:
        for topic in subscription.topics:
            if not await self._keepalive.host.subscriptions.catalog.find_broker(topic.pubsub):
                raise ConfigError(f"the router's sidecar has no component called {topic.pubsub!r}")
