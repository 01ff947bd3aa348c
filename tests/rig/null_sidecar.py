"""Runs a minimal sidecar, for benchmarks and for rosters that are too large to host.

The first four letters of an actor's id select the reply: none for `hang`, an actor error for `fail`, no host for
`gone`, a full reply for `list`, `heal`, `slow` and `deaf`, and an empty reply for any other. After GET /as/abcd/fail,
the prefix `abcd` is treated like `fail`. The type `Unhosted` has no host. The type `KitActor` answers the
kit's Touch and KeepaliveFailed, with one failed message for the prefix `fail`, and has an empty index.

The arguments are the port, and the seconds that each Touch takes. GET /count returns the number of Touches,
and GET /calls the number of calls to each of the kit's methods.
"""

import asyncio
import json
import sys
from collections import Counter

import uvloop

from dapr_keepalive.demo.cluster import SidecarProcess
from dapr_keepalive.demo.processes import allocate_port


def build_response(status, body=b""):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


def build_dapr_error(message):
    return build_response(500, json.dumps({"errorCode": "ERR_ACTOR_INVOKE_METHOD", "message": message}).encode())


EMPTY_RESPONSE = build_response(200, b"null")
RESPONSES_BY_PREFIX = {
    b"hang": b"",
    b"fail": build_dapr_error("error from actor service: (500) <b>broken</b> \x1b[31m"),
    b"list": build_response(200, b'{"host":"h1","listening":true,"running":true,"healed":false}'),
    b"heal": build_response(200, b'{"host":"h1","listening":true,"healed":true}'),
    b"slow": build_response(200, b'{"host":"h1","listening":true,"waiting":40,"waiting_seconds":75.5,"failed":2}'),
    b"gone": build_dapr_error("failed to invoke target 127.0.0.1:1 after 5 retries"),
    b"deaf": build_response(200, b'{"host":"h1","listening":false,"running":true}'),
}
UNHOSTED = build_dapr_error("failed to lookup actor: did not find address for actor")
METADATA = build_response(
    200, b'{"id":"null","runtimeVersion":"1.19.3","actorRuntime":{"placement":"placement: connected"}}'
)
KIT_STATUS = {"host": "h1", "running": True, "listening": True, "waiting": 0, "waiting_seconds": 0, "attention": []}
FAILED_MESSAGE = {"key": "1", "id": "m1", "pubsub": "pubsub", "topic": "orders", "content_type": "text/plain"} | {
    "bytes": 1000,
    "preview": "x" * 1000,
    "error": "RuntimeError()",
    "attempts": 4,
    "failed_at": "2027-01-01T00:00:00+00:00",
}
KIT_RESPONSES = {
    (method, has_failed): build_response(200, json.dumps(reply).encode())
    for has_failed in (False, True)
    for method, reply in {
        "Touch": KIT_STATUS | {"failed": int(has_failed)},
        "KeepaliveFailed": {"failed": int(has_failed), "messages": [FAILED_MESSAGE] * has_failed},
        "ListStopped": {"workers": [], "next": None},
    }.items()
}
kit_call_counts = Counter()


class NullProtocol(asyncio.Protocol):
    touch_count = 0
    delay = 0.0

    def connection_made(self, transport):
        self.write, self.buffer = transport.write, b""
        self.is_closing = transport.is_closing

    def data_received(self, data):
        *requests, self.buffer = (self.buffer + data).split(b"\r\n\r\n")
        for request in requests:
            if request.startswith(b"{"):  # This is the body of the previous request.
                request = request.partition(b"}")[2]
            if request.startswith(b"GET /count"):
                self.write(build_response(200, b"%d" % NullProtocol.touch_count))
            elif request.startswith(b"GET /as/"):
                _, _, prefix, source_prefix = request.split()[1].split(b"/")
                RESPONSES_BY_PREFIX[prefix] = RESPONSES_BY_PREFIX.get(source_prefix, EMPTY_RESPONSE)
                self.write(EMPTY_RESPONSE)
            elif request.startswith(b"GET /calls"):
                self.write(build_response(200, json.dumps(kit_call_counts).encode()))
            elif request.startswith(b"POST /v1.0/actors/KitActor"):
                *_, actor_id, _, method = request.split(maxsplit=2)[1].decode().split("/")
                kit_call_counts[method] += 1
                self.write(KIT_RESPONSES[method, actor_id.startswith("fail")])
            elif request.startswith(b"GET"):
                self.write(METADATA)
            else:
                NullProtocol.touch_count += 1
                _, _, _, actor_type, rest = request.split(b"/", 4)
                response = UNHOSTED if actor_type == b"Unhosted" else RESPONSES_BY_PREFIX.get(rest[:4], EMPTY_RESPONSE)
                if self.delay:
                    asyncio.get_running_loop().call_later(self.delay, self.write_if_open, response)
                else:
                    self.write(response)

    def write_if_open(self, response):
        if not self.is_closing():
            self.write(response)


def start_null_sidecar(cluster, delay=0.0):
    """Start the null sidecar, and make it the sidecar of the service in `cluster`."""
    from tests.rig.cluster import ROOT

    port = allocate_port()
    command = [sys.executable, "-m", "tests.rig.null_sidecar", str(port), str(delay)]
    cluster.client = SidecarProcess(
        cluster.local_cluster.start_process("null", command, {"PYTHONPATH": str(ROOT)}), port, allocate_port(), None
    )
    cluster.client.wait_for_placement()
    return cluster.client


async def main(port, delay):
    NullProtocol.delay = delay
    server = await asyncio.get_running_loop().create_server(NullProtocol, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2])))
