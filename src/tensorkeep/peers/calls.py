"""Calls to a peer: made again while the connection is down or the reply arrives damaged."""

import functools
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import grpc
import msgspec

from tensorkeep.errors import CorruptError, StorageError
from tensorkeep.peers import protocol
from tensorkeep.peers.address import Address
from tensorkeep.runtime import interrupts
from tensorkeep.wire import ChannelCache, MSGPackSerializer, combine_from_streaming
from tensorkeep.wire.tensors import TensorMessage, verified_payload

Value = TypeVar("Value")

_OPTIONS = (
    ("grpc.max_receive_message_length", protocol.LARGEST_MESSAGE),
    # A proxy that is set for the web would be handed the token.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.http2.max_pings_without_data", 0),
)
# An address that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT = 2.0
# A node's helper that has gone does not come back.
_NODE_PATIENCE = 5.0
_MOST_DAMAGED = 3
# On a silent connection, each thread of a pull waits out a stream of its own before the call that can fail.
_STREAM_SHARE = 0.25
# A connection is pinged after this share of the timeout, and replaced if it stays silent for as long again.
_PING_SHARE = 0.25
# Without the last, gRPC waits a minute for the answer to a ping, whatever the keepalive's timeout says.
_PING_OPTIONS = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}
_KINDS = {status: kind for kind, status in protocol.STATUS.items()}


class UnknownCall(StorageError):
    """What answers has no call of that name."""


class _Stub:
    """The methods of one cached channel. Any thread may call them."""

    def __init__(self, channel: Any) -> None:
        # glibc keeps freed memory up to twice the largest block that it has seen freed. With less, it gives each
        # reply's memory back to the kernel, and the next reply faults it in again. This block is never touched.
        bytes(protocol.LARGEST_MESSAGE)
        self.method = functools.cache(lambda name: channel.unary_stream(protocol.SERVICE + name))


@functools.cache
def _credentials(trusted: bytes) -> Any:
    """Channels are cached by this object's identity."""
    return grpc.ssl_channel_credentials(trusted or None)


class PeerClient:
    """Calls to one peer, from any thread. Every call can be repeated without harm."""

    def __init__(self, address: Address, *, retries: bool = True) -> None:
        self.address, self._retries = address, retries
        self._has_answered = False

    def value(self, method: str, *arguments: Any, kind: Any) -> Any:
        """A plain value of the type `kind`."""

        def read(replies: Iterable[bytes]) -> Any:
            return msgspec.convert(MSGPackSerializer.loads(bytes(payload(replies))), kind)

        return self.call(method, arguments, protocol.LARGEST_MESSAGE * 16, read)

    def call(
        self,
        method: str,
        arguments: tuple[Any, ...],
        limit: int,
        read: Callable[[Iterable[bytes]], Value],
    ) -> Value:
        """`read` gets replies of about `limit` bytes at most, and raises `CorruptError` if they are damaged."""
        started, damaged, pause, was_cut = time.monotonic(), 0, 0.02, False
        while True:
            replies = self._start(method, arguments, self.address.timeout)
            try:
                value = read(self._capped(replies, limit))
            except grpc.RpcError as error:
                # The time that it took to find a connection dead is not held against the next one.
                if error.code() == grpc.StatusCode.UNAVAILABLE and not was_cut:
                    started, was_cut = time.monotonic(), True
                may_pass = self._retries and error.code() in _PASSING
                if not may_pass or time.monotonic() - started > self._patience():
                    raise self._explain(error.code(), error.details()) from None
            except (CorruptError, msgspec.ValidationError) as error:
                # The stored bytes may be sound, so this must not send a restore to an older checkpoint.
                if (damaged := damaged + 1) == _MOST_DAMAGED:
                    raise StorageError(f"The replies of {self.address.url} keep arriving damaged: {error}") from None
            else:
                return value
            finally:
                replies.cancel()
            interrupts.sleep(pause := min(2 * pause, 0.5))

    def stream(self, method: str, *arguments: Any) -> Generator[bytes, None, None]:
        """The replies of one try, unchecked. They just end if it fails, or once it has had its share of the timeout."""
        replies = self._start(method, arguments, self.address.timeout * _STREAM_SHARE)
        try:
            yield from replies
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise self._explain(error.code(), error.details()) from None
        finally:
            replies.cancel()

    def _start(self, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        token = self.address.token
        metadata = [(protocol.TOKEN_KEY, os.fsencode(token))] if token else []
        return self._stub().method(method)(MSGPackSerializer.dumps(arguments), timeout=timeout, metadata=metadata)

    def _patience(self) -> float:
        if self.address.node:
            return _NODE_PATIENCE
        return self.address.timeout if self._has_answered else min(self.address.timeout, _FIRST_CONTACT)

    def _stub(self) -> _Stub:
        trusted = self.address.trusted
        credentials = None if trusted is None else _credentials(trusted)
        # With the scheme, a host called "unix" is a host.
        target = f"dns:///{self.address.target}"
        wait = int(1000 * min(self.address.timeout * _PING_SHARE, 3600)) + 1
        pings = [(name, wait) for name in _PING_OPTIONS]
        return ChannelCache.get_stub(target, _Stub, options=(*_OPTIONS, *pings), channel_credentials=credentials)

    def _capped(self, replies: Iterable[bytes], limit: int) -> Iterator[bytes]:
        left = limit + limit // 1024 + protocol.PART
        for reply in replies:
            self._has_answered = True
            if (left := left - len(reply)) < 0:
                raise StorageError(f"{self.address.url} sends more than was asked for.")
            yield reply

    def _explain(self, status: grpc.StatusCode, details: str) -> Exception:
        url, node = self.address.url, self.address.node
        if status == grpc.StatusCode.UNIMPLEMENTED:
            return UnknownCall(f"{url} is not a tensorkeep peer, or is one of another version.")
        if node and status in _PASSING:
            return StorageError(
                f"The node of {node} does not answer at {self.address.target}: {details}. With replicas, every node "
                "must be up, and able to reach the others on any port."
            )
        if node:
            return _KINDS.get(status, StorageError)(f"On the node of {node}: {details}")
        if status == grpc.StatusCode.UNAUTHENTICATED:
            problem = "refuses this token" if self.address.token else "needs a token"
            return StorageError(f"{url} {problem}. Set TENSORKEEP_TOKEN to the one that it was started with.")
        if status in _PASSING and self._has_answered:
            return StorageError(
                f"The connection to {url} was lost, and has not come back in {self.address.timeout:g} s: {details}"
            )
        if status in _PASSING:
            return StorageError(
                f"Cannot reach {url}: {details}. Check that it is being served, and that both ends use TLS or neither."
            )
        return _KINDS.get(status, StorageError)(f"At {url}: {details}")


def payload(replies: Iterable[bytes]) -> memoryview:
    return verified_payload(combine_from_streaming(map(TensorMessage.from_bytes, replies)))
