"""Files of subscriptions, and a web server that records what it is sent."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.toolkit import parse


def subscribe(rtdw, file="subs.toml", **subscriptions):
    """`start=True` stands for from = "start", since from is a keyword."""
    lines = []
    for name, settings in subscriptions.items():
        lines.append(f"[{name}]")
        for key, value in settings.items():
            lines.append('from = "start"' if key == "start" else f"{key} = {_toml(value)}")
    (rtdw.folder / file).write_text("\n".join(lines) + "\n")
    return file


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def received(rtdw, file, *fields):
    path = rtdw.folder / file
    text = path.read_text() if path.exists() else ""
    rows = parse(text[: text.rfind("\n") + 1])
    return [tuple(row.get(field) for field in fields) for row in rows] if fields else rows


class Request(NamedTuple):
    path: str
    headers: object
    body: bytes
    at: float


class Receiver(ThreadingHTTPServer):
    """`answer` gives a request's status and headers. A status of None trickles for ever."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = []
        self.answer = lambda request: (200, {})
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def at(self, path):
        return [request for request in self.requests if request.path.partition("?")[0] == path]

    def handle_error(self, request, client_address):
        """A client that hangs up is part of the tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(request := Request(self.path, self.headers, body, time.time()))
        status, headers = self.server.answer(request)
        while status is None:
            self.wfile.write(b"H")
            time.sleep(0.05)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
