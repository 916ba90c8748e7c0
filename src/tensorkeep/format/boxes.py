"""Box arithmetic: which part of a global tensor a shard is, and which ranks hold which part."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import msgspec
import xxhash

Shape = tuple[int, ...]


def is_shape(shape: Sequence[int]) -> bool:
    """Whether torch can count the elements and strides of such a tensor, even an empty one, in its 64 bits."""
    counts = itertools.accumulate(shape, operator.mul)
    strides = itertools.accumulate((max(length, 1) for length in shape[:0:-1]), operator.mul)
    return (
        all(0 <= length < 2**63 for length in shape)
        and all(n < 2**64 for n in counts)
        and all(n < 2**63 for n in strides)
    )


class Box(msgspec.Struct, frozen=True, array_like=True, gc=False):
    offset: Shape
    size: Shape

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box | None":
        """The elements that both boxes have, if there are any."""
        if self == other:
            return self if all(self.size) else None
        offset, size = [], []
        for a, m, b, n in zip(self.offset, self.size, other.offset, other.size, strict=True):
            start, stop = max(a, b), min(a + m, b + n)
            if stop <= start:
                return None
            offset.append(start)
            size.append(stop - start)
        return Box(tuple(offset), tuple(size))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The slices that take this box out of a tensor that holds `outer`."""
        places = zip(self.offset, self.size, outer.offset, strict=True)
        return tuple(slice(at - base, at - base + n) for at, n, base in places)

    def span(self, outer: "Box") -> tuple[int, int]:
        """From this box's first element to past its last, counted row by row through `outer`."""
        first = last = 0
        for at, n, base, length in zip(self.offset, self.size, outer.offset, outer.size, strict=True):
            first = first * length + at - base
            last = last * length + at - base + n - 1
        return first, last + 1

    def runs(self, start: int, stop: int) -> Iterator["Box"]:
        """Elements `start` to `stop` of this box, counted row by row, as a few boxes in that order."""
        while start < stop:
            offset, size = list(self.offset), list(self.size)
            step, rest = self.volume, start
            for dim, length in enumerate(self.size):
                step //= length
                position, rest = divmod(rest, step)
                offset[dim] += position
                size[dim] = 1
                if rest == 0 and step <= stop - start:
                    size[dim] = min(length - position, (stop - start) // step)
                    break
            run = Box(tuple(offset), tuple(size))
            yield run
            start += run.volume


# Many tensors have one shape, and need only one box.
@functools.lru_cache(maxsize=1024)
def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def tile(parts: Sequence[Box], box: Box) -> bool:
    """Whether `parts` cover each element of `box` once, in time that is linear in their number.

    Volumes alone can add up although parts overlap. A true tiling adds up however each axis is stretched, and any other
    fails to once the coordinates are replaced by their hashes.
    """

    def volume(one: Box) -> int:
        edges = enumerate(zip(one.offset, one.size, strict=True))
        scramble = xxhash.xxh3_64_intdigest
        return math.prod(scramble(b"%d" % (at + n), dim) - scramble(b"%d" % at, dim) for dim, (at, n) in edges)

    return list(parts) == [box] or sum(map(volume, parts)) == volume(box)


class Mesh(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """Ranks arranged in a grid, row by row."""

    shape: Shape
    ranks: tuple[int, ...]


def cut(box: Box, dim: int, parts: int, part: int) -> Box:
    """One part of `box` as `torch.chunk` cuts it: the last parts may be short or empty."""
    step = -(-box.size[dim] // parts)
    start, stop = min(part * step, box.size[dim]), min((part + 1) * step, box.size[dim])
    return Box(
        (*box.offset[:dim], box.offset[dim] + start, *box.offset[dim + 1 :]),
        (*box.size[:dim], stop - start, *box.size[dim + 1 :]),
    )


def holders(shape: Shape, mesh: Mesh, dims: Sequence[int], wanted: Box) -> list[int]:
    """The ranks with a part of `wanted`, when each axis of `mesh` in turn cuts its entry of `dims`."""
    found = [(0, whole(shape))] if wanted.volume else []
    for parts, dim in zip(mesh.shape, dims, strict=True):
        finer = []
        for position, box in found:
            step = -(-box.size[dim] // parts)
            start = max(wanted.offset[dim] - box.offset[dim], 0)
            stop = min(wanted.offset[dim] + wanted.size[dim] - box.offset[dim], box.size[dim])
            for part in range(start // step, -(-stop // step)):
                finer.append((position * parts + part, cut(box, dim, parts, part)))
        found = finer
    return [mesh.ranks[position] for position, _ in found]
