"""A checkpoint as one document, and back with every checksum made right, so that mutations get past them."""

import itertools
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec.structs import replace

from tensorkeep.format import index, manifest
from tensorkeep.format.index import CHECKSUM_SIZE, Index, Shard

_ATTEMPT = "0123456789abcdef"
_CHECKSUM = re.compile(rb'("checksum": ?")[^"]*')

# For each rank: its index, and the bytes of its data files. Without any, the folder would be no checkpoint of ours.
Ranks = Annotated[list[tuple[Any, list[bytes]]], msgspec.Meta(min_length=1)]


def read(folder: Path) -> Ranks:
    described = manifest.decode((folder / manifest.NAME).read_bytes(), str(folder))
    ranks = []
    for rank in range(len(described.indexes)):
        data = (folder / manifest.index_name(described.attempt, rank)).read_bytes()
        names = msgspec.msgpack.decode(data, type=Index).names(described.attempt, rank)
        ranks.append((msgspec.msgpack.decode(data), [(folder / name).read_bytes() for name in names]))
    return ranks


def write(ranks: Ranks, folder: Path) -> None:
    """Into `folder`, in the place of the last one."""
    for file in folder.iterdir():
        file.unlink()
    seals = []
    for rank, (document, files) in enumerate(ranks):
        data = msgspec.msgpack.encode(document)
        # What is no index goes to the parser as it is.
        with suppress(msgspec.DecodeError):
            found = _resealed(msgspec.msgpack.decode(data, type=Index), files)
            data = index.encode(found)
            for name, content in zip(found.names(_ATTEMPT, rank), files, strict=False):
                (folder / name).write_bytes(content)
        (folder / manifest.index_name(_ATTEMPT, rank)).write_bytes(data)
        seals.append(manifest.seal(data))
    described = manifest.Manifest(attempt=_ATTEMPT, sequence=0, created=0, step=0, tag=None, metrics={}, indexes=seals)
    (folder / manifest.NAME).write_bytes(manifest.encode(described))


def _resealed(found: Index, contents: list[bytes]) -> Index:
    files = [
        replace(file, header=manifest.seal(content[: file.header.size]))
        for file, content in zip(found.files, contents, strict=False)
    ]
    shards = [_with_checksums(s, contents[s.file]) if s.file < len(contents) else s for s in found.shards]
    return replace(found, files=files + found.files[len(files) :], shards=shards)


def _with_checksums(shard: Shard, content: bytes) -> Shard:
    if shard.packing:
        bounds = shard.packing.bounds
        checksums = _checksums(content, itertools.pairwise(bounds))
        return replace(shard, checksums=bytes(len(checksums)), packing=replace(shard.packing, checksums=checksums))
    if shard.stop > len(content):
        return replace(shard, checksums=bytes(CHECKSUM_SIZE))
    return replace(shard, checksums=_checksums(content, index.chunks(shard.start, shard.stop, shard.chunk)))


def _checksums(content: bytes, chunks: Any) -> bytes:
    return b"".join(xxhash.xxh3_128_digest(content[start:stop]) for start, stop in chunks)


def resealed_manifest(text: bytes) -> bytes:
    blank = _CHECKSUM.sub(rb"\g<1>" + b"0" * 32, text, 1)
    return _CHECKSUM.sub(rb"\g<1>" + manifest.seal(blank).checksum.encode(), blank, 1)
