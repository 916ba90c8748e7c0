"""An S3 endpoint on loopback at which each request waits for its turn, and a bucket in memory to answer it."""

import hashlib
import http.client
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

Reply = tuple[int, dict[str, str], bytes]
# Takes the method, the path, the headers and the body.
Backend = Callable[[str, str, Message, bytes], Reply]


class _Object(NamedTuple):
    data: bytes
    tag: str
    time: float


def _error(status: int, code: str) -> Reply:
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


class MemoryBucket:
    """What tensorkeep uses of S3 for small files. The endpoint hands it one request at a time."""

    def __init__(self) -> None:
        self.objects: dict[str, _Object] = {}

    def __call__(self, method: str, path: str, headers: Message, body: bytes) -> Reply:
        url = urlsplit(path)
        key, query = unquote(url.path).lstrip("/").partition("/")[2], dict(parse_qsl(url.query, keep_blank_values=True))
        if "list-type" in query:
            return self._list(query.get("prefix", ""), query.get("delimiter"))
        if method == "POST" and "delete" in query:
            keys = re.findall(r"<Key>(.*?)</Key>", body.decode())
            self.objects = {key: found for key, found in self.objects.items() if key not in keys}
            deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
            return 200, {}, f"<DeleteResult>{deleted}</DeleteResult>".encode()
        found = self.objects.get(key)
        if method == "DELETE":
            self.objects.pop(key, None)
            return 204, {}, b""
        if method == "POST" or query or headers["x-amz-copy-source"]:
            return _error(501, "NotImplemented")
        if not found and (method != "PUT" or headers["If-Match"]):
            return _error(404, "NoSuchKey")
        if found and (headers["If-None-Match"] == "*" or headers["If-Match"] not in (None, found.tag)):
            return _error(412, "PreconditionFailed")
        if method == "PUT":
            self.objects[key] = _Object(body, tag := f'"{hashlib.md5(body).hexdigest()}"', time.time())
            return 200, {"ETag": tag}, b""
        about = {"ETag": found.tag, "Last-Modified": formatdate(found.time, usegmt=True)}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or ""):
            start, data = int(wanted[1]), found.data[int(wanted[1]) : int(wanted[2]) + 1]
            return 206, about | {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{len(found.data)}"}, data
        return 200, about, found.data

    def _list(self, prefix: str, delimiter: str | None) -> Reply:
        entries = {}
        for key, found in sorted(item for item in self.objects.items() if item[0].startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition(delimiter or "\0")
            modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(found.time))
            entries[name + slash] = (
                f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
                if slash
                else f"<Contents><Key>{key}</Key><Size>{len(found.data)}</Size><ETag>{found.tag}</ETag>"
                f"<LastModified>{modified}</LastModified></Contents>"
            )
        listed = "".join(sorted(entries.values()))
        return 200, {}, f"<ListBucketResult><IsTruncated>false</IsTruncated>{listed}</ListBucketResult>".encode()


def forward_to(port: int) -> Backend:
    """A real server on loopback. The request goes as it came, so its signature holds."""

    def forward(method: str, path: str, headers: Message, body: bytes) -> Reply:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            passed = {name: value for name, value in reply.getheaders() if name.lower() != "transfer-encoding"}
            return reply.status, passed, reply.read()

    return forward


@contextmanager
def endpoint(backend: Backend, wait_for_turn: Callable[[str], bool], one_at_a_time: threading.Lock) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            deleted = re.findall(r"<Key>.*?([^/]*)</Key>", body.decode()) if self.command == "POST" else []
            if not wait_for_turn(" ".join([self.command, unquote(self.path), *deleted])):
                self.close_connection = True
                return
            with one_at_a_time:
                status, headers, data = backend(self.command, self.path, self.headers, body)
            self.send_response_only(status)
            for name, value in ({"Content-Length": str(len(data))} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # A node that is killed leaves its connections broken.
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
