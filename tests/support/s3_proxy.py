"""An HTTP proxy on loopback, in front of the S3 server, that fails as a test tells it to."""

import http.client
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

import pytest

# What a rule may return. With None the request passes, and with a `Reply` it gets that answer.
CUT_REQUEST = "close the connection in the middle of the request's body"
CUT_REPLY = "close the connection in the middle of the reply's body"
FLIP_BIT = "change a bit of the request's body"
LOSE_REPLY = "pass the request on, and close the connection without a reply"


class Reply(NamedTuple):
    status: int
    body: str


def refusal(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>by the proxy</Message></Error>")


SLOW_DOWN = refusal(503, "SlowDown")
DENIED = refusal(403, "AccessDenied")


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: http.client.HTTPMessage

    @property
    def is_commit(self):
        return self.method == "PUT" and self.path.endswith("/.metadata")

    @property
    def is_part(self):
        return "partNumber" in self.query


class Proxy(ThreadingHTTPServer):
    """`rule(request)` decides each request's fate. `requests` holds all that have come."""

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = s3.port
        self.options = s3.options_at(self.server_port)
        self.rule = lambda request: None
        self.requests = []
        self.reply_headers = {}  # By lower-case name, in place of the server's. None drops one.
        self.connections = set()
        self.is_gone = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def go_away(self):
        """From now on, connections are refused."""
        self.is_gone = True
        self.shutdown()
        self.socket.close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *exception):
        self.go_away()


@pytest.fixture
def proxy(s3):
    with Proxy(s3) as running:
        yield running


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):
            if not self.server.is_gone:
                super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *args):
        pass

    def relay(self):
        path, _, query = self.path.partition("?")
        request = Request(self.command, unquote(path), parse_qs(query, True), self.headers)
        self.server.requests.append(request)
        fate = self.server.rule(request)
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length // 2 if fate == CUT_REQUEST else length)
        if fate == CUT_REQUEST or len(body) < length or self.server.is_gone:
            self.close_connection = True
        elif isinstance(fate, Reply):
            self.answer(fate.status, [("Content-Length", len(fate.body))], fate.body.encode())
        else:
            self.pass_on(body[:-1] + bytes([body[-1] ^ 1]) if fate == FLIP_BIT else body, fate)

    def pass_on(self, body, fate):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        upstream.request(self.command, self.path, body, dict(self.headers))
        with upstream.getresponse() as response:
            content = response.read()
        upstream.close()
        own = self.server.reply_headers
        dropped = ("content-length", "transfer-encoding", "connection", *own)
        fields = [field for field in response.getheaders() if field[0].lower() not in dropped]
        fields += [field for field in own.items() if field[1] is not None]
        fields.append(("Content-Length", response.getheader("Content-Length", len(content))))
        if fate != LOSE_REPLY:
            self.answer(
                response.status, fields, content[: len(content) // 2 if fate == CUT_REPLY else None]
            )
        self.close_connection = fate in (LOSE_REPLY, CUT_REPLY)

    def answer(self, status, fields, content):
        self.send_response_only(status)
        for name, value in fields:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
