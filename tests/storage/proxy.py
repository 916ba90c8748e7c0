"""An HTTP proxy in front of an object store, which records requests and spoils the ones it is told to."""

import http.client
import math
import re
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LISTING = r"^GET .*list-type=2"
READ = r"^GET [^?]*$"
PART = r"^PUT .*partNumber="
START = r"^POST .*\?uploads"
COMPLETE = r"^POST .*\?uploadId="
COMMIT = r"^PUT .*/manifest\.json$"

# The first four never reach the server. With the others it has done its work.
FAULTS = ("busy", "timeout", "reset", "stall", "cut", "lost")
_BRIEF = {"init_backoff": timedelta(milliseconds=2), "max_backoff": timedelta(milliseconds=20)}


@dataclass
class Rule:
    pattern: str
    fault: str
    times: float
    after: int
    hits: int = 0
    # The arguments of another `spoil`, which starts once this rule has struck.
    then: tuple = ()


@dataclass
class Request:
    line: str
    sent: int
    headers: dict
    received: int = 0


def refusal(status, code, more="", headers=None):
    return status, headers or {}, f"<Error><Code>{code}</Code>{more}</Error>".encode()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.requests = []
        # Bytes a second that it takes from each connection, if that is limited.
        self.rate = None
        # Takes a request, and gives the status, headers and body to answer with in the server's place, or nothing.
        self.intercept = lambda request: None
        self.unstall = threading.Event()
        self._rules = []
        self._changed = threading.Condition()

    @property
    def options(self):
        """The `storage_options` that lead through this proxy, and give up on it quickly."""
        return self.upstream.options | {
            "endpoint": self.upstream.options["endpoint"].replace(f":{self.upstream.port}", f":{self.server_port}"),
            "retry_config": {"max_retries": 4, "backoff": _BRIEF},
        }

    def spoil(self, pattern, fault, times=math.inf, after=0):
        """Of the requests whose "METHOD /path?query" fits `pattern`, let `after` pass and spoil `times`."""
        self._rules.append(Rule(pattern, fault, times, after))
        return self._rules[-1]

    def heal(self):
        self._rules.clear()

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, request.line)]

    def wait_for(self, pattern, count=1):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.seen(pattern)) >= count, timeout=60)

    def fault_for(self, request):
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            for rule in self._rules:
                if rule.hits < rule.times and re.search(rule.pattern, request.line):
                    rule.after -= 1
                    if rule.after < 0:
                        rule.hits += 1
                        if rule.then:
                            self.spoil(*rule.then)
                        return rule.fault
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def relay(self):
        body = self.receive(int(self.headers.get("Content-Length", 0)))
        request = Request(f"{self.command} {self.path}", len(body), {k.lower(): v for k, v in self.headers.items()})
        match fault := self.server.fault_for(request):
            case None if reply := self.server.intercept(request):
                self.answer(*reply)
            case "timeout":
                self.refuse(400, "RequestTimeout")
            case "busy":
                self.refuse(503, "SlowDown")
            case "denied":
                # As S3 does when a signature does not match, it quotes the request.
                self.refuse(403, "SignatureDoesNotMatch", f"<Request>{self.headers}</Request>")
            case "page":
                self.answer(200, {}, b"<html><body>Please sign in</body></html>")
            case "reset":
                self.reset()
            case "stall":
                self.server.unstall.wait()
                self.reset()
            case _:
                status, headers, reply = self.forward(body)
                request.received = len(reply)
                if fault == "lost" or (fault == "cut" and not reply):
                    self.reset()
                else:
                    self.answer(status, headers, reply, cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def receive(self, size):
        if not self.server.rate:
            return self.rfile.read(size)
        # Or the kernel would take the whole body at once.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        body = bytearray()
        while piece := self.rfile.read(min(size - len(body), 1 << 14)):
            body += piece
            time.sleep(len(piece) / self.server.rate)
        return body

    def forward(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream.port)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            hop = ("connection", "transfer-encoding")
            return reply.status, {k: v for k, v in reply.getheaders() if k.lower() not in hop}, reply.read()
        finally:
            connection.close()

    def refuse(self, status, code, more=""):
        self.answer(*refusal(status, code, more))

    def answer(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


@contextmanager
def proxied(upstream, tls=None):
    with Proxy(upstream) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.unstall.set()
            proxy.shutdown()
