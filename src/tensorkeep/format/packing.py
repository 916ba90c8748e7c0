"""One chunk of a packed file: through its shard's lossy codec and compression, and back.

Chunks keep the positions that they would have in a plain file, so staging, checksums and the planning of
reads are the same for both kinds. Only the last step before the store, and the first after it, differ.
"""

import math

import torch

from tensorkeep.format import codecs, compression, dtypes
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.index import Shard

# Shorter chunks would save less than the time that it takes to try is worth.
_COMPRESS_FROM = 1 << 10


def encode(
    chunk: memoryview, offset: int, box: Box, dtype: torch.dtype, codec: str, name: str
) -> tuple[bytes, int, int]:
    """The codec's parts end to end, how many values they wipe out, and how many they could have.

    `chunk` begins at byte `offset` of the shard `box`.
    """
    cuts = _cuts(codec, box, offset // dtype.itemsize, len(chunk) // dtype.itemsize)
    pieces, lost, counted = list[memoryview](), 0, 0
    for flat, shape in zip(torch.frombuffer(chunk, dtype=dtype).split(list(map(math.prod, cuts))), cuts, strict=True):
        tensor = flat.view(shape)
        parts = codecs.approximate(tensor, codec, name)
        wiped, nonzero = codecs.count_lost(tensor, codecs.decode(codec, parts, dtype))
        lost, counted = lost + wiped, counted + nonzero
        pieces += codecs.payload_of(parts)
    return b"".join(pieces), lost, counted


def compress(data: bytes | memoryview, dtype: torch.dtype, codec: str | None) -> bytes | memoryview:
    """A chunk that has been through `codec`, if there is one, in fewer bytes if that is possible."""
    if len(data) < _COMPRESS_FROM:
        return data
    return compression.compress(data, codecs.CODECS[codec].dtype if codec else dtype) or data


def unpack(shard: Shard, start: int, data: memoryview, into: memoryview) -> None:
    """Fill `into` with the chunk whose plain bytes begin at `start`, from its packed bytes."""
    assert shard.packing is not None
    codec, dtype = shard.packing.codec, dtypes.named(shard.packing.dtype)
    if codec is None:
        if len(data) == len(into):
            into[:] = data
        else:
            compression.decompress(data, into)
        return
    cuts = _cuts(codec, shard.box, (start - shard.start) // dtype.itemsize, len(into) // dtype.itemsize)
    specs = [codecs.part_specs(codec, shape, dtype) for shape in cuts]
    if len(data) != (size := sum(map(codecs.nbytes, specs))):
        compressed, data = data, memoryview(bytearray(size))
        compression.decompress(compressed, data)
    for spec in specs:
        (decoded,) = codecs.payload_of({"values": codecs.decode(codec, codecs.parts_of(data, spec), dtype)})
        into[: len(decoded)] = decoded
        data, into = data[codecs.nbytes(spec) :], into[len(decoded) :]


def _cuts(codec: str, box: Box, first: int, count: int) -> list[Shape]:
    """`count` elements of a shard from `first` on, as the tensors that are encoded one by one."""
    if not codecs.CODECS[codec].by_rows:
        return [(count,)]
    width = box.size[-1]
    head = min(-first % width, count)
    rows, tail = divmod(count - head, width)
    return [shape for shape in ((head,), (rows, width), (tail,)) if math.prod(shape)]
