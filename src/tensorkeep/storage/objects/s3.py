"""Uploads to S3 over connections of our own.

obstore cannot send one part again after `400 RequestTimeout`, and cannot tell a slow upload from a stalled one.
It still says where an object is, and does everything else.
"""

import hashlib
import hmac
import html
import http.client
import inspect
import re
import socket
import ssl
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any
from urllib.error import HTTPError
from urllib.parse import SplitResult, parse_qs, quote, urlencode, urlsplit

import obstore
from obstore.exceptions import GenericError, UnauthenticatedError

from tensorkeep.runtime import threads
from tensorkeep.storage.objects import aws
from tensorkeep.storage.objects.settings import Settings

Body = Sequence[bytes | memoryview]

# Settings that change what an upload sends or the way that it takes. With one of them, obstore uploads.
_FOR_OBSTORE = re.compile(
    r"^sse_|encryption|^checksum_alg|express|payer|unsigned|skip_signature|proxy|default_(headers|content)|http2|agent"
)
_STALL, _CONNECT = 60.0, 5.0
_LONGEST_REPLY = 1 << 20
# Linux tells how far a connection has got. Elsewhere progress shows only in the sends that return.
_PIECE = 1 << 23 if sys.platform == "linux" else 1 << 16
# `tcpi_bytes_acked` and `tcpi_bytes_received` in Linux's `struct tcp_info`.
_COUNTERS = slice(120, 136)
_RENEW_BEFORE = timedelta(minutes=5)


@cache
def _tls(certificates: str | bytes | None, trusts_any: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if certificates:
        # A bundle may have comments that are not ASCII.
        pem = certificates.encode() if isinstance(certificates, str) else certificates
        context.load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    if trusts_any:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _tls_of(settings: Settings) -> ssl.SSLContext:
    return _tls(settings.client.get("root_certificate"), settings.client.get("allow_invalid_certificates") is True)


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def region_at(url: str, settings: Settings) -> str | None:
    """Where the bucket is, which S3 tells anybody in a header that obstore does not pass on."""
    split = urlsplit(url)
    request = urllib.request.Request(f"{split.scheme}://{_host(split)}{split.path}", method="HEAD")
    with suppress(OSError, http.client.HTTPException):
        try:
            reply = urllib.request.urlopen(request, timeout=_CONNECT, context=_tls_of(settings))
        except HTTPError as refusal:
            reply = refusal
        with closing(reply):
            region: str | None = reply.headers["x-amz-bucket-region"]
            return region
    return None


class Signer:
    """Signature Version 4 with one bucket's credentials, which it keeps until they are due. Any thread may sign."""

    def __init__(self, provider: Callable[[], dict[str, Any]]) -> None:
        self._provider = provider
        self._keys: dict[str, Any] | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Signer | None":
        """`None` where only obstore can upload."""
        provider = aws.keys_of(settings.config, settings.credential_provider)
        names = [name for name, value in (aws.effective(settings.config) | settings.client).items() if value]
        is_async = any(map(inspect.iscoroutinefunction, (provider, type(provider).__call__)))
        return None if not provider or is_async or any(map(_FOR_OBSTORE.search, names)) else cls(provider)

    def headers(self, method: str, url: SplitResult, region: str, digest: str) -> dict[str, str]:
        now, keys = datetime.now(UTC), self._keys
        if keys is None or (keys.get("expires_at") and keys["expires_at"] < now + _RENEW_BEFORE):
            try:
                keys = self._keys = self._provider()
            except Exception as error:
                raise UnauthenticatedError(str(error)) from None
        stamp = f"{now:%Y%m%dT%H%M%SZ}"
        headers = {"host": _host(url), "x-amz-content-sha256": digest, "x-amz-date": stamp}
        if keys.get("token"):
            headers["x-amz-security-token"] = keys["token"]
        names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
        request = "\n".join([method, url.path, url.query, *lines, "", names, digest])
        scope = f"{stamp[:8]}/{region}/s3/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = f"AWS4{keys['secret_access_key']}".encode()
        for step in (*scope.split("/"), text):
            signature = hmac.digest(signature, step.encode(), "sha256")
        proof = f"Credential={keys['access_key_id']}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
        return headers | {"authorization": f"AWS4-HMAC-SHA256 {proof}"}


class Connection:
    """Requests for one object, from one thread at a time. They fail as obstore's do, and are not retried here."""

    def __init__(
        self, client: Callable[[], Any], key: str, signer: Signer, settings: Settings, is_wanted: Callable[[], bool]
    ) -> None:
        self._client, self._key, self._signer = client, key, signer
        self._settings, self._is_wanted = settings, is_wanted
        self._stall = settings.seconds("read_timeout", _STALL)
        self._http: http.client.HTTPConnection | None = None
        self._pieces = 0

    def another(self, is_wanted: Callable[[], bool]) -> "Connection":
        return Connection(self._client, self._key, self._signer, self._settings, is_wanted)

    def is_possible(self) -> bool:
        """Not through a proxy, nor where Python lacks a certificate that the system, and so obstore, may have."""
        url = self._locate()[0]
        if urllib.request.getproxies().keys() & {url.scheme, "all"} and not urllib.request.proxy_bypass(_host(url)):
            return False
        try:
            self._connect(url)
        except OSError as error:
            self.close()
            return not isinstance(error, ssl.SSLCertVerificationError)
        return True

    def send(self, method: str, query: dict[str, str], body: Body = ()) -> tuple[str, str]:
        """The reply's ETag and text."""
        url, region = self._locate()
        url = url._replace(query=urlencode(sorted(query.items()), quote_via=quote))
        digest = hashlib.sha256()
        for piece in body:
            digest.update(piece)
        headers = self._signer.headers(method, url, region, digest.hexdigest())
        try:
            reply, text = self._exchange(method, url, headers | {"content-length": str(sum(map(len, body)))}, body)
        except (OSError, http.client.HTTPException) as error:
            self.close()
            raise GenericError(f"the connection to {url.scheme}://{_host(url)} failed: {error!r}") from None
        # S3 can fail to join the parts after it has answered 200.
        if reply.status >= 300 or "<Error>" in text:
            self.close()
            status = reply.status if reply.status >= 300 else 500
            raise GenericError(f"{url.scheme}://{_host(url)}{url.path} status code: {status} {text}")
        return reply.headers.get("ETag", ""), text

    def close(self) -> None:
        if self._http:
            self._http.close()
        self._http = None

    def _locate(self) -> tuple[SplitResult, str]:
        """The object's URL and region, after all of obstore's options and variables."""
        url = urlsplit(obstore.sign(self._client(), "PUT", self._key, timedelta(minutes=1)))
        return url, parse_qs(url.query)["X-Amz-Credential"][0].split("/")[-3]

    def _connect(self, url: SplitResult) -> http.client.HTTPConnection:
        if self._http is None or self._http.sock is None:
            timeout = self._settings.seconds("connect_timeout", _CONNECT)
            if url.scheme == "https":
                self._http = http.client.HTTPSConnection(_host(url), timeout=timeout, context=_tls_of(self._settings))
            else:
                self._http = http.client.HTTPConnection(_host(url), timeout=timeout)
            self._http.connect()
            # A send that blocks takes the interpreter's lock once, and not each time that there is room.
            self._http.sock.settimeout(None)
        return self._http

    def _exchange(
        self, method: str, url: SplitResult, headers: dict[str, str], body: Body
    ) -> tuple[http.client.HTTPResponse, str]:
        connection = self._connect(url)
        with self._watched(connection.sock):
            # A server may refuse, and hang up, before it has the whole body.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, f"{url.path}?{url.query}".rstrip("?"), self._counted(body), headers)
            with connection.getresponse() as reply:
                text = reply.read(_LONGEST_REPLY)
                if reply.length:
                    raise http.client.IncompleteRead(b"", reply.length)
                return reply, text.decode(errors="replace")

    def _counted(self, body: Body) -> Iterator[memoryview]:
        for data in body:
            for start in range(0, len(data), _PIECE):
                self._pieces += 1
                yield memoryview(data)[start : start + _PIECE]

    @contextmanager
    def _watched(self, connected: socket.socket) -> Iterator[None]:
        """Cut the connection when nothing has moved for too long, or the upload is given up."""
        done, stalled = threading.Event(), threading.Event()
        limit = self._settings.seconds("timeout", float("inf"))

        def progress() -> object:
            if sys.platform == "linux":
                return self._pieces, connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)[_COUNTERS]
            return self._pieces

        def watch() -> None:
            started = moved = time.monotonic()
            last = None
            with suppress(OSError):
                while not done.wait(min(self._stall / 8, limit / 8, 0.5)):
                    now = time.monotonic()
                    if (position := progress()) != last:
                        last, moved = position, now
                    elif now - moved > self._stall:
                        stalled.set()
                    if now - started > limit:
                        stalled.set()
                    if stalled.is_set() or not self._is_wanted():
                        # An `SSLSocket`'s own method would drop its state under the thread that sends.
                        socket.socket.shutdown(connected, socket.SHUT_RDWR)
                        return

        threads.thread("stall", watch, daemon=True).start()
        try:
            yield
        except (OSError, http.client.HTTPException):
            if not stalled.is_set():
                raise
            # A proxy may have taken the whole body, and be passing it on slowly.
            self._stall *= 2
            raise TimeoutError("the upload stalled, or ran past its timeout") from None
        finally:
            done.set()

    def start_upload(self) -> str:
        if not (found := re.search("<UploadId>(.+?)</UploadId>", self.send("POST", {"uploads": ""})[1])):
            raise GenericError("the reply names no upload")
        return html.unescape(found[1])

    def send_part(self, upload: str, number: int, body: Body) -> str:
        if not (tag := self.send("PUT", {"partNumber": str(number), "uploadId": upload}, body)[0]):
            raise GenericError("the reply to a part has no ETag")
        return tag

    def put(self, data: bytes) -> None:
        if not self.send("PUT", {}, [data])[0]:
            raise GenericError("the reply to an upload has no ETag")

    def complete_upload(self, upload: str, tags: dict[int, str]) -> None:
        parts = "".join(
            f"<Part><ETag>{html.escape(tag)}</ETag><PartNumber>{number}</PartNumber></Part>"
            for number, tag in sorted(tags.items())
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        if "</CompleteMultipartUploadResult>" not in self.send("POST", {"uploadId": upload}, [body])[1]:
            raise GenericError("the reply to the end of an upload is cut short")

    def abort_upload(self, upload: str) -> None:
        self.send("DELETE", {"uploadId": upload})
