"""The listening end: who is let in, and how a call becomes a method of a service."""

import hmac
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import msgspec

from tensorkeep.errors import CheckpointError, CorruptError, StorageError
from tensorkeep.peers import protocol
from tensorkeep.ranks.hosts import is_loopback
from tensorkeep.wire import MSGPackSerializer

# Its arguments are checked against its annotations.
Method = Callable[..., Iterable[bytes]]

# Each holds the memory for its reads. More calls than this wait for their turn.
_THREADS = 32
_GRACE_SECONDS = 1
_OPTIONS = (
    ("grpc.max_receive_message_length", protocol.LARGEST_MESSAGE),
    # Or a second server would share the port in silence, and get half of the calls.
    ("grpc.so_reuseport", 0),
    # Readers ping while they wait for a slow disk.
    ("grpc.http2.max_ping_strikes", 0),
)


def plain(value: Any) -> Iterable[bytes]:
    """The replies for a plain value."""
    return protocol.byte_parts(memoryview(MSGPackSerializer.dumps(value)))


class Server:
    """Listens from when it is made, and runs `methods` on a pool of threads.

    `tls` is a private key and its certificate chain, as PEM.
    """

    def __init__(
        self,
        methods: Mapping[str, Method],
        host: str,
        port: int,
        token: str | None,
        tls: tuple[bytes, bytes] | None = None,
    ) -> None:
        if not token and not is_loopback(host):
            raise ValueError(
                f"{host} is not a loopback address, so others could read the checkpoints. Set TENSORKEEP_TOKEN to a "
                "secret, here and for every reader."
            )
        self._pool = ThreadPoolExecutor(_THREADS, "tensorkeep-serve")
        self._server = grpc.server(self._pool, [_Router(methods, token)], options=_OPTIONS)
        bind = protocol.authority(host, port)
        try:
            if tls:
                port = self._server.add_secure_port(bind, grpc.ssl_server_credentials([tls]))
            else:
                port = self._server.add_insecure_port(bind)
        except RuntimeError:
            raise StorageError(
                f"Cannot listen on {bind}. The port may be in use, or the address not this machine's"
                + (", or the key not the certificate's." if tls else ".")
            ) from None
        self.target = protocol.authority(host, port)
        self._server.start()

    def stop(self) -> None:
        self._server.stop(_GRACE_SECONDS).wait()
        self._pool.shutdown()


class _Router(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Checks a call's token and finds its method, on gRPC's thread."""

    def __init__(self, methods: Mapping[str, Method], token: str | None) -> None:
        self._token = os.fsencode(token) if token else None
        self._handlers = {
            protocol.SERVICE + name: grpc.unary_stream_rpc_method_handler(_answering(method))
            for name, method in methods.items()
        }
        # As a streaming call it runs at once, so a stranger cannot hold a thread by withholding the request.
        self._refusal = grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        )

    def service(self, call: Any) -> Any:
        shown = dict(call.invocation_metadata).get(protocol.TOKEN_KEY, b"")
        if self._token and not hmac.compare_digest(shown, self._token):
            return self._refusal
        return self._handlers.get(call.method)


def _answering(method: Method) -> Callable[[bytes, Any], Iterator[bytes]]:
    annotations = tuple(parameter.annotation for parameter in inspect.signature(method).parameters.values())
    kinds = tuple[annotations]  # type: ignore[valid-type]

    def arguments(request: bytes) -> tuple[Any, ...]:
        try:
            return tuple(msgspec.convert(MSGPackSerializer.loads(request), kinds))
        except CorruptError as error:
            raise ValueError(str(error)) from None

    def answer(request: bytes, context: Any) -> Iterator[bytes]:
        try:
            yield from method(*arguments(request))
        except CheckpointError as error:
            statuses = (status for kind, status in protocol.STATUS.items() if isinstance(error, kind))
            context.abort(next(statuses, grpc.StatusCode.ABORTED), _details(error))
        except (ValueError, LookupError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the request is not valid: {_details(error)}")

    return answer


def _details(error: Exception) -> str:
    """They travel in a header, which gRPC limits."""
    return str(error).encode(errors="replace")[:2000].decode(errors="ignore")
