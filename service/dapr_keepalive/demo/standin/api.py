"""Serves, for one app id, the part of Dapr's HTTP API that the service, the kit and the demo use."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote_plus

from aiohttp import web

from dapr_keepalive.demo.cluster import HOST_APP_ID
from dapr_keepalive.demo.standin.actors import ActorRouter, create_error_response
from dapr_keepalive.demo.standin.broker import Broker
from dapr_keepalive.demo.standin.state import StateStore

_INVALID_NAME = re.compile(r"[/\\#?\x00-\x1f\x7f]|\A\.\.?\Z")


@dataclass
class HttpApi:
    app_id: str
    app_port: int | None
    token: str | None
    components: list[dict[str, Any]]
    actors: ActorRouter
    store: StateStore
    broker: Broker

    def create_application(self) -> web.Application:
        app = web.Application(client_max_size=4 << 20)
        app.router.add_route("*", r"/v1.0/{path:[\s\S]*}", self._handle_request)
        return app

    async def _handle_request(self, request: web.Request) -> web.Response:
        path = [unquote_plus(part) for part in request.raw_path.partition("?")[0].split("/")[2:]]
        if path[0] == "healthz":
            return web.Response(status=204)
        if self.token and request.headers.get("dapr-api-token") != self.token:
            return web.Response(status=401, text="invalid api token")
        body = await request.read()
        match request.method, *path:
            case "GET", "metadata":
                return self._get_metadata()
            case _, "actors", actor_type, actor_id, "method", method:
                if _INVALID_NAME.search(actor_type) or _INVALID_NAME.search(actor_id):
                    return create_error_response(400, "ERR_BAD_REQUEST", "invalid request: invalid actorId")
                return await self.actors.call_actor((actor_type, actor_id), method, body)
            case "GET", "actors", actor_type, actor_id, "state", key:
                return self._get_state(f"{self.app_id}||{actor_type}||{actor_id}||{key}")
            case _, "actors", actor_type, actor_id, "state":
                return self._save_state(
                    f"{self.app_id}||{actor_type}||{actor_id}||",
                    [operation["request"] for operation in json.loads(body)],
                )
            case method, "state", store, *path_segments:
                return self._handle_state_request(method, store, path_segments, body)
            case "POST", "publish", pubsub, topic if pubsub in self.broker.component_names:
                self.broker.publish_message(pubsub, topic, body, request.content_type)
                return web.Response(status=204)
            case "GET", "invoke", app_id, "method", "dapr", "config" if app_id == HOST_APP_ID:
                return web.Response(body=await self.actors.read_config())
        return create_error_response(404, "ERR_NOT_FOUND", "the stand-in does not serve this")

    def _get_metadata(self) -> web.Response:
        return web.json_response(
            {
                "id": self.app_id,
                "runtimeVersion": "stand-in (not Dapr)",
                "components": [
                    {"name": component["metadata"]["name"], "type": component["spec"]["type"]}
                    for component in self.components
                ],
                "subscriptions": self.broker.subscriptions,
                "appConnectionProperties": {"port": self.app_port} if self.app_port else {},
                "actorRuntime": {"placement": "placement: connected", "hostReady": self.actors.config is not None},
            }
        )

    def _handle_state_request(self, method: str, store: str, path_segments: list[str], body: bytes) -> web.Response:
        spec = next((entry["spec"] for entry in self.components if entry["metadata"]["name"] == store), None)
        if not spec or not spec["type"].startswith("state."):
            return create_error_response(400, "ERR_STATE_STORE_NOT_FOUND", f"state store {store} is not found")
        prefix = (
            next((entry["value"] for entry in spec["metadata"] if entry["name"] == "keyPrefix"), self.app_id) + "||"
        )
        if method == "GET":
            return self._get_state(prefix + "/".join(path_segments))
        if path_segments == ["bulk"]:
            return self._get_bulk_state(prefix, json.loads(body)["keys"])
        return self._save_state(prefix, [{"key": path_segments[0]}] if method == "DELETE" else json.loads(body))

    def _get_state(self, key: str) -> web.Response:
        value = self.store.get_value(key)
        return web.Response(body=value, headers={"ETag": "1"}) if value else web.Response(status=204)

    def _save_state(self, prefix: str, items: list[dict[str, Any]]) -> web.Response:
        for item in items:
            if "value" in item:
                self.store.put_value(prefix + item["key"], json.dumps(item["value"], separators=(",", ":")))
            else:
                self.store.delete_value(prefix + item["key"])
        return web.Response(status=204)

    def _get_bulk_state(self, prefix: str, keys: list[str]) -> web.Response:
        if any("||" in key for key in keys):
            return create_error_response(400, "ERR_MALFORMED_REQUEST", "input key/keyPrefix can't contain '||'")
        values = {key: self.store.get_value(prefix + key) for key in keys}
        try:
            return web.json_response(
                [{"key": key} | ({"data": json.loads(value)} if value else {}) for key, value in values.items()]
            )
        except ValueError:
            return web.Response()  # As in Dapr, one value that is not JSON empties the whole reply.
