"""What is fuzzed. Each target takes the seed checkpoints and an empty folder."""

import dataclasses
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc
import msgspec
import numpy as np
import torch
import xxhash
from msgspec import msgpack

import tensorkeep as tk
from fuzz import forgery, live
from fuzz.seeds import ramp
from tensorkeep import wire
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.format import compression, index, manifest, tree
from tensorkeep.format.codecs import CODECS
from tensorkeep.peers import protocol
from tensorkeep.peers.served import RootServer
from tensorkeep.run.history import Record, read_manifest
from tensorkeep.session.schemes import place_at
from tensorkeep.wire.tensors import TensorMessage

# What a newer tensorkeep or torch may have written is unsupported, not damaged.
_STORED = (tk.CorruptError, tk.UnsupportedError)


class Malformed(Exception):
    """The input does not have the form in which its target takes it apart."""


class _Refused(Exception):
    """A server or a live object has answered with an error of its own."""


@dataclasses.dataclass(frozen=True)
class Target:
    seeds: list[bytes]
    run: Callable[[bytes], object]
    # The documented ones. Any other exception is a finding.
    errors: tuple[type[Exception], ...]
    syntax: ModuleType = msgpack

    def accepts(self, data: bytes) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                self.run(data)
        except (Malformed, *self.errors) as error:
            # Torch's failure to allocate is a RuntimeError, which a parser may have taken for damage.
            if "allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            return False
        return True


def _parts(data: bytes, kind: Any) -> Any:
    try:
        return msgpack.decode(data, type=kind)
    except (ValueError, RecursionError):
        raise Malformed from None


def _use(value: Any) -> None:
    """A value that was accepted must not blow up in the hands of whoever asked for it."""
    for _, leaf in tree.leaves(value):
        match leaf:
            case np.random.Generator() | np.random.RandomState() | random.Random():
                leaf.random()
            case torch.Generator():
                torch.rand(1, generator=leaf)


@contextmanager
def manifests(saved: list[Path], scratch: Path) -> Iterator[Target]:
    def run(data: bytes) -> None:
        found = manifest.decode(forgery.resealed_manifest(data), "the manifest")
        # Ranks are told of it in MessagePack, and policies look at it.
        record = msgpack.decode(msgpack.encode(Record(None, found)), type=Record)
        for policy in (tk.MultipleOf(2), *(tk.Best(metric, "min") for metric in found.numbers())):
            policy.select([record])
        assert manifest.decode(manifest.encode(found), "the copy").indexes == found.indexes

    yield Target([(folder / manifest.NAME).read_bytes() for folder in saved], run, _STORED, msgspec.json)


@contextmanager
def indexes(saved: list[Path], scratch: Path) -> Iterator[Target]:
    def run(data: bytes) -> None:
        found = index.decode(data, manifest.seal(data), 2, "the index")
        for number, file in enumerate(found.files):
            end = 0
            for piece in found.pieces(number):
                assert piece.start == end, "a byte has no checksum, or two"
                end = piece.stop
            assert end == file.size, "a byte has no checksum"

    seeds = [file.read_bytes() for folder in saved for file in sorted(folder.glob("*.index"))]
    yield Target(seeds, run, (tk.CorruptError,))


@contextmanager
def checkpoints(saved: list[Path], scratch: Path) -> Iterator[Target]:
    """Indexes and data files with the right checksums, on through verifying, listing and loading."""

    def run(data: bytes) -> None:
        forgery.write(_parts(data, forgery.Ranks), scratch)
        store = place_at(scratch, None).store
        with suppress(*_STORED):
            NativeSource(store, read_manifest(store)).verify(lambda _: None)
        with suppress(*_STORED):
            tk.open(scratch).keys()
        _use(tk.load(scratch))

    yield Target([msgpack.encode(forgery.read(folder)) for folder in saved], run, _STORED)


@contextmanager
def restores(saved: list[Path], scratch: Path) -> Iterator[Target]:
    """Forged checkpoints into live objects, which are then used. Wrong values may raise there, but not crash."""

    def run(data: bytes) -> None:
        name, is_strict, has_run, ranks = _parts(data, tuple[str, bool, bool, forgery.Ranks])
        if name not in live.STATES:
            raise Malformed
        forgery.write(ranks, folder)
        state = live.STATES[name]()
        if has_run:
            live.use(state)
        try:
            tk.restore(state, folder, strict=is_strict)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            # Only an object knows what its state looks like, and a restore hands on what it raises.
            if any(frame.name == "load_state_dict" for frame in traceback.extract_tb(error.__traceback__)):
                raise _Refused from error
            raise
        with suppress(Exception):
            live.use(state)

    (folder := scratch / "forged").mkdir()
    seeds = []
    with warnings.catch_warnings(action="ignore"):
        for name, make in live.STATES.items():
            live.use(state := make())
            tk.save(state, scratch / name)
            seeds += [msgpack.encode((name, flag, flag, forgery.read(scratch / name))) for flag in (True, False)]
    yield Target(seeds, run, (*_STORED, tk.MismatchError, _Refused))


@contextmanager
def values(saved: list[Path], scratch: Path) -> Iterator[Target]:
    def run(data: bytes) -> None:
        value = wire.MSGPackSerializer.loads(data)
        try:
            wire.MSGPackSerializer.loads(wire.MSGPackSerializer.dumps(value))
        except _STORED as error:
            raise AssertionError("what was read cannot be sent on") from error

    seeds = []
    for state in map(tk.load, saved):
        for value in state.values():
            with suppress(tk.UnsupportedError):
                seeds.append(wire.MSGPackSerializer.dumps(value))
    yield Target(seeds, run, _STORED)


@contextmanager
def tensors(saved: list[Path], scratch: Path) -> Iterator[Target]:
    """Tensor messages, and through them the lossy codecs."""

    def run(data: bytes) -> None:
        message = TensorMessage.from_bytes(data)
        about = msgpack.encode((message.size, message.dtype, message.compression))
        message.checksum = xxhash.xxh3_128_digest(about + message.buffer)
        tensor = wire.deserialize_torch_tensor(wire.combine_from_streaming(wire.split_for_streaming(message, 1000)))
        assert tensor.shape == message.size

    samples = [ramp(3, 200), ramp(700).bfloat16(), ramp(2, 2, 80).double(), ramp(), ramp(0, 2), ramp(4).long()]
    seeds = [
        wire.serialize_torch_tensor(tensor, kind).to_bytes() for tensor in samples for kind in wire.CompressionType
    ]
    yield Target(seeds, run, (tk.CorruptError,))


@contextmanager
def chunks(saved: list[Path], scratch: Path) -> Iterator[Target]:
    """Compressed chunks, each with the size that its index gives it."""

    def run(data: bytes) -> None:
        size, chunk = _parts(data, tuple[int, bytes])
        compression.decompress(chunk, memoryview(bytearray(size % (index.LARGEST_CHUNK + 1))))

    samples = [ramp(600), ramp(600).bfloat16(), ramp(2000).byte(), ramp(300).cdouble(), torch.zeros(1 << 17)]
    seeds = [
        msgpack.encode((tensor.nbytes, compression.compress(tensor.view(torch.uint8).numpy().data, tensor.dtype)))
        for tensor in samples
    ]
    yield Target(seeds, run, (tk.CorruptError,))


@contextmanager
def requests(saved: list[Path], scratch: Path) -> Iterator[Target]:
    """Calls to a server on the loopback address. Its replies are tensor messages and values."""

    def run(data: bytes) -> None:
        method, request = _parts(data, tuple[str, bytes])
        if method not in calls:
            raise Malformed
        try:
            list(calls[method](request))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNKNOWN:
                raise RuntimeError(error.details()) from None
            raise _Refused(error.details()) from None

    served = RootServer(place_at(saved[0].parent, None).store, "127.0.0.1", 0, lease=60)
    options = [("grpc.enable_http_proxy", 0)]
    with closing(served), grpc.insecure_channel(served.url.removeprefix("tk://"), options) as channel:
        examples = [("list", (None,)), *(call for folder in saved[:5] for call in _calls_for(folder))]
        calls = {method: channel.unary_stream(protocol.SERVICE + method) for method, _ in examples}
        seeds = [msgpack.encode((method, wire.MSGPackSerializer.dumps(arguments))) for method, arguments in examples]
        yield Target(seeds, run, (_Refused,))


def _calls_for(folder: Path) -> Iterator[tuple[str, tuple[Any, ...]]]:
    store = place_at(folder, None).store
    described = read_manifest(store)
    name = manifest.index_name(described.attempt, 0)
    yield "list", (folder.name,)
    yield "size", (folder.name, name)
    yield "get", (folder.name, manifest.NAME, 10_000)
    yield "read", (folder.name, name, 8, 100)
    yield "ranges", (folder.name, name, [(0, 8), (8, 100), (50, 0)])
    handles = [leaf for _, leaf in tree.leaves(NativeSource(store, described).tree()) if isinstance(leaf, tree.Stored)]
    for codec, stored in zip(CODECS, handles, strict=False):
        box = tuple(n // 2 for n in stored.shape), tuple(n - n // 2 for n in stored.shape)
        wish = stored.name, str(stored.dtype).removeprefix("torch."), stored.shape, stored.rank, *box
        yield "tensors", (folder.name, described.attempt, codec, [wish])


TARGETS = {
    target.__name__: target for target in (manifests, indexes, checkpoints, restores, values, tensors, chunks, requests)
}
