"""The `codecs` option: which tensors go through a lossy codec, and what becomes of one chunk of them."""

import math
from collections.abc import Mapping

import torch

from tensorkeep.devices import memory
from tensorkeep.errors import MismatchError
from tensorkeep.format import codecs, dtypes, paths, tree, values
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.index import Catalog
from tensorkeep.format.paths import Pattern
from tensorkeep.runtime import log

_TENSOR = object()


def check(wishes: object) -> None:
    if not isinstance(wishes, Mapping):
        raise TypeError(f'codecs is a dict from pattern to codec, such as {{"model/*": "float16"}}, not {wishes!r}')
    for pattern, codec in wishes.items():
        Pattern(pattern)
        codecs.check(codec)


def applies(codec: str, shape: Shape, dtype: torch.dtype) -> bool:
    """Scalars are spared: Adam's `step` is one, and float16 would stop it counting at 2048."""
    return bool(shape) and codecs.is_lossy(codec, shape, dtype)


def assign(wishes: Mapping[str, str], catalog: Catalog, encoded: bytes) -> dict[str, str]:
    """The codec of each tensor that loses by one. The first pattern that covers a tensor counts."""
    patterns = [Pattern(text) for text in wishes]
    unused, chosen = dict.fromkeys(patterns), {}
    for tensor in catalog.tensors if patterns else ():
        found = [pattern for pattern in patterns if pattern.covers(tensor.name)]
        for pattern in found:
            unused.pop(pattern, None)
        if found and applies(codec := wishes[found[0].text], tensor.shape, dtypes.named(tensor.dtype)):
            chosen[tensor.name] = codec
    if unused:
        _check_unused(list(unused), encoded)
    return chosen


def _check_unused(patterns: list[Pattern], encoded: bytes) -> None:
    """A pattern may be meant for the state of an optimizer that has yet to take its first step."""
    leaves = tree.leaves(values.decode(encoded, lambda _: _TENSOR, "the state"))
    empty = [paths.join(keys) + "/" for keys, leaf in leaves if keys[-1:] == ("state",) and leaf == {}]

    def may_reach(pattern: Pattern, below: str) -> bool:
        start, star, _ = pattern.text.partition("*")
        return pattern.covers(below) or start.startswith(below) or bool(star and below.startswith(start))

    if unused := [repr(p.text) for p in patterns if not any(may_reach(p, below) for below in empty)]:
        raise MismatchError(
            f"In codecs, {log.some(unused)} matches no tensor. A path looks like model/fc.weight, and tied "
            "tensors go by the first of their paths."
        )


def shapes(codec: str, box: Box, first: int, count: int) -> list[Shape]:
    """`count` elements of a shard from `first` on, as the tensors that are encoded one by one."""
    if codec != "meanstd_float16":
        return [(count,)]
    width = box.size[-1]
    head = min(-first % width, count)
    rows, tail = divmod(count - head, width)
    return [shape for shape in ((head,), (rows, width), (tail,)) if math.prod(shape)]


def size(codec: str, dtype: torch.dtype, cuts: list[Shape]) -> int:
    return sum(codecs.nbytes(codecs.layout(codec, shape, dtype)) for shape in cuts)


def encode(chunk: memoryview, codec: str, dtype: torch.dtype, cuts: list[Shape], name: str) -> tuple[bytes, int, int]:
    """The chunk's parts end to end, how many of its values they wipe out, and how many they could have."""
    pieces, lost, counted = list[memoryview](), 0, 0
    for flat, shape in zip(memory.as_tensor(chunk, dtype).split(list(map(math.prod, cuts))), cuts, strict=True):
        tensor = flat.view(shape)
        parts = codecs.approximate(tensor, codec, name)
        wiped, nonzero = codecs.count_lost(tensor, codecs.decode(codec, parts, dtype))
        lost, counted = lost + wiped, counted + nonzero
        pieces += codecs.payload_of(parts)
    return b"".join(pieces), lost, counted


def decode(data: memoryview, codec: str, dtype: torch.dtype, cuts: list[Shape], into: memoryview) -> None:
    for shape in cuts:
        layout = codecs.layout(codec, shape, dtype)
        (decoded,) = codecs.payload_of({"values": codecs.decode(codec, codecs.parts_of(data, layout), dtype)})
        into[: len(decoded)] = decoded
        data, into = data[codecs.nbytes(layout) :], into[len(decoded) :]
