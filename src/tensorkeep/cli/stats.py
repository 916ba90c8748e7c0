"""What the elements of stored tensors come to, for `show --stats` and `history`. It needs torch."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from tensorkeep.engine.read import pieces
from tensorkeep.engine.read.source import Source
from tensorkeep.format import boxes, dtypes
from tensorkeep.format.tree import Stored

_BATCH = 1 << 23
# Outside these, squares may have overflowed or vanished.
_SMALLEST, _LARGEST = 1e-140, 1e140


@dataclass(frozen=True)
class Stats:
    """Of the finite elements, but for `nan` and `inf`, which count the others. A complex number is two elements."""

    count: int = 0
    nan: int = 0
    inf: int = 0
    norm: float = 0.0
    mean: float = 0.0
    std: float = 0.0
    min: float = math.inf
    max: float = -math.inf

    def __add__(self, other: "Stats") -> "Stats":
        count = self.count + other.count
        ours, theirs = self.count / (count or 1), other.count / (count or 1)
        between = math.sqrt(ours * theirs)
        return Stats(
            count,
            self.nan + other.nan,
            self.inf + other.inf,
            math.hypot(self.norm, other.norm),
            ours * self.mean + theirs * other.mean,
            math.hypot(ours**0.5 * self.std, theirs**0.5 * other.std, between * self.mean - between * other.mean),
            min(self.min, other.min),
            max(self.max, other.max),
        )

    def figures(self) -> dict[str, float | None]:
        """By name. They are `None` if no element is finite."""
        return {name: getattr(self, name) if self.count else None for name in FIGURES}

    def faults(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in (("NaN", self.nan), ("inf", self.inf)) if count)


FIGURES = ("min", "max", "mean", "std", "norm")


def has_numbers(stored: Stored) -> bool:
    name = dtypes.NAMES[stored.dtype]
    return pieces.is_float(stored.dtype) or name in dtypes.SAFETENSORS


class Meter:
    """Measures tensors in the same few megabytes. With `norms_only` it leaves out the mean, spread and range."""

    def __init__(self, *, norms_only: bool = False) -> None:
        self._buffer, self._norms_only = pieces.Buffer(), norms_only
        self._wide = torch.empty(4 * pieces.SLICE, dtype=torch.float64)

    def measure(self, source: Source, tensors: Iterable[Stored], advance: Callable[[int], None]) -> dict[Stored, Stats]:
        found = dict.fromkeys(tensors, Stats())
        for batch in pieces.batches([(stored, boxes.whole(stored.shape)) for stored in found], _BATCH):
            for (stored, _), flat in zip(batch, self._buffer.read(source, batch), strict=True):
                for part in pieces.reals(flat).split(len(self._wide)):
                    found[stored] += self._of(self._wide[: len(part)].copy_(part))
                advance(flat.nbytes)
        return found

    def _of(self, values: torch.Tensor) -> Stats:
        nan, inf, scale = 0, 0, 1.0
        if not _SMALLEST < (norm := math.sqrt(values.dot(values))) < _LARGEST:
            nan, inf = int(values.isnan().count_nonzero()), int(values.isinf().count_nonzero())
            if nan + inf == len(values):
                return Stats(0, nan, inf)
            values = values[values.isfinite()] if nan or inf else values
            # A power of two, which changes no digit.
            scale = math.ldexp(0.5, math.frexp(values.abs().max())[1])
            values = values / scale
            norm = math.sqrt(values.dot(values))
        if self._norms_only:
            return Stats(len(values), nan, inf, norm * scale)
        mean, (low, high) = values.mean(), values.aminmax()
        std = math.sqrt(values.sub_(mean).dot(values) / len(values))
        return Stats(len(values), nan, inf, *(float(figure) * scale for figure in (norm, mean, std, low, high)))
