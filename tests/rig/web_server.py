"""Runs a web server in a thread, with responses that the test supplies."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from dapr_keepalive.demo.processes import allocate_port


def build_response(body, content_type="application/json", status=200, headers=""):
    body = body.encode() if isinstance(body, str) else body
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}\r\n{headers}"
    return f"{head}Connection: close\r\n\r\n".encode() + body


class WebServer(ThreadingHTTPServer):
    """`replies` maps a path to the raw bytes of its response, or to a function that yields them."""

    def __init__(self, address="127.0.0.1"):
        self.port = allocate_port()
        self.url = f"http://{address}:{self.port}"
        self.replies, self.requests = {}, []
        super().__init__((address, self.port), _Handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        response = self.server.replies.get(self.path.partition("?")[0], build_response("{}", status=404))
        with suppress(OSError):
            for chunk in response() if callable(response) else [response]:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass
