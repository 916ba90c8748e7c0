"""gRPC channels and stubs, shared within a process."""

import asyncio
import heapq
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from tensorkeep.errors import require_extra
from tensorkeep.runtime import forks, threads
from tensorkeep.wire.expiration import HeapEntry, ValueWithExpiration

Stub = TypeVar("Stub")

# With gRPC's process-wide pool, a forked child would be handed its parent's connections.
_OPTIONS = {"grpc.use_local_subchannel_pool": 1}
# The sweeper sleeps no longer than this, so that it notices a shortened period.
_SWEEP_SECONDS = 1.0


@dataclass
class _Channel:
    """A gRPC channel and its stubs by type. Threads touch it under the cache's lock."""

    channel: Any
    stubs: dict[Callable[[Any], Any], Any] = field(default_factory=dict)


class _Cache:
    """One process's channels. Callers on any thread, and the thread that sweeps, touch it under `lock`.

    Times here are those of the last use. The period is added when they are read, as it may change.
    """

    def __init__(self) -> None:
        # Reentrant, since a stub's constructor may ask for another stub.
        self.lock = threading.RLock()
        self.channels: dict[Hashable, ValueWithExpiration[_Channel]] = {}
        # One entry a channel. A hit leaves it behind the time, and it catches up when it reaches the top.
        self.heap: list[HeapEntry[Hashable]] = []
        self.sweeping = False

    def use(self, key: Hashable, connect: Callable[[], Any]) -> _Channel:
        self.evict()
        known, now = self.channels.get(key), time.monotonic()
        channel = known.value if known else _Channel(connect())
        self.channels[key] = ValueWithExpiration(channel, now)
        if not known:
            heapq.heappush(self.heap, HeapEntry(now, key))
            self.evict()
        if not self.sweeping:
            threads.thread("channels", self.sweep, daemon=True).start()
            self.sweeping = True
        return channel

    def evict(self) -> None:
        # Channels are let go, never closed: one ends when its last stub and call have.
        cutoff = time.monotonic() - ChannelCache.EVICTION_PERIOD_SECONDS
        while self.heap:
            noted, key = self.heap[0]
            if (used := self.channels[key].expiration_time) != noted:
                heapq.heapreplace(self.heap, HeapEntry(used, key))
            elif used <= cutoff or len(self.channels) > ChannelCache.MAXIMUM_CHANNELS:
                del self.channels[heapq.heappop(self.heap).key]
            else:
                return

    def sweep(self) -> None:
        while True:
            time.sleep(min(ChannelCache.EVICTION_PERIOD_SECONDS, _SWEEP_SECONDS))
            with self.lock:
                self.evict()
                if not self.channels:
                    self.sweeping = False
                    return


_cache = forks.PerProcess(_Cache)


class ChannelCache:
    """Hands out gRPC stubs, and keeps the channels under them for the next caller.

    Any thread may use it, and a forked child starts with no channels. Eviction cuts no call: a channel
    disconnects once its last stub and call are gone. You may set the two attributes at any time.

    Attributes:
        MAXIMUM_CHANNELS: Past this count, the least recently used channel is evicted. By default 4096.
        EVICTION_PERIOD_SECONDS: A channel that `get_stub` has not been asked for in this long is evicted. By default
            600.

    Examples:
        >>> stub = ChannelCache.get_stub("localhost:50051", GreeterStub)
        >>> stub is ChannelCache.get_stub("localhost:50051", GreeterStub)
        True
    """

    MAXIMUM_CHANNELS: ClassVar[int] = 4096
    EVICTION_PERIOD_SECONDS: ClassVar[float] = 600.0

    @staticmethod
    def get_stub(
        target: str,
        stub_type: Callable[[Any], Stub],
        *,
        aio: bool = False,
        options: Iterable[tuple[str, Any]] = (),
        channel_credentials: Any = None,
    ) -> Stub:
        """Get a stub on the cached channel to a server, and connect if there is none.

        Calls share a channel if they have the same `target`, `aio`, `options` and credentials object. With `aio`, they
        must also run on the same event loop.

        Args:
            target: The server, as gRPC names it: `"host:port"`.
            stub_type: Any class that takes a gRPC channel.
            aio: Use a `grpc.aio` channel, on the running event loop.
            options: gRPC's channel options, as pairs of name and value.
            channel_credentials: A `grpc.ChannelCredentials`. Without one, the channel is not encrypted.

        Returns:
            `stub_type(channel)`. It is the same object for as long as its channel is cached.

        Raises:
            ImportError: The `peers` extra is not installed.
        """
        settings = tuple(sorted((_OPTIONS | dict(options)).items()))
        # An asyncio channel works only on the loop that it was made on.
        loop = None
        with suppress(RuntimeError):
            loop = asyncio.get_running_loop() if aio else None
        key = (target, aio, loop, settings, channel_credentials)
        cache = _cache.get()
        with cache.lock:
            channel = cache.use(key, lambda: _connect(target, aio, settings, channel_credentials))
            if stub_type not in channel.stubs:
                channel.stubs[stub_type] = stub_type(channel.channel)
            stub: Stub = channel.stubs[stub_type]
            return stub


def _connect(target: str, aio: bool, options: tuple[tuple[str, Any], ...], credentials: Any) -> Any:
    require_extra("peers", "A channel")
    import grpc

    api = grpc.aio if aio else grpc
    if credentials is None:
        return api.insecure_channel(target, options)
    return api.secure_channel(target, credentials, options)
