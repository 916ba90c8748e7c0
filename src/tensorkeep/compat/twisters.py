"""A quick sign of whether a Mersenne Twister has moved: its memory, which is only ever compared with itself."""

import ctypes
import random
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

# 624 words, and the place among them.
_TWISTER_BYTES = 2500


def memory_reader(generator: object) -> Callable[[], object] | None:
    """A function whose result changes whenever `generator` does. None if this kind of generator has none."""
    return _reader(generator) if _follows_draws() else None


def _reader(generator: Any) -> Callable[[], object] | None:
    if type(generator) not in (random.Random, np.random.RandomState):
        return None
    # The header holds the count of references.
    header = object.__basicsize__
    own = _view(id(generator) + header, type(generator).__basicsize__ - header)
    if type(generator) is random.Random:
        return lambda: (own.raw, vars(generator)["gauss_next"])
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return None
    # NumPy keeps the cached Gaussian in the object, and the words apart from it.
    words = _view(bits.ctypes.state_address, _TWISTER_BYTES)
    return lambda: (own.raw, words.raw) if generator._bit_generator is bits else object()


def _view(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


@cache
def _follows_draws() -> bool:
    """Whether each of three Gaussians shows. The second is the cached one, and leaves the words alone."""
    if sys.implementation.name != "cpython":
        return False
    python, numpy = random.Random(0), np.random.RandomState(0)
    draws: dict[Any, Callable[[], object]] = {python: python.gauss, numpy: numpy.standard_normal}
    for generator, draw in draws.items():
        read, seen = _reader(generator), set()
        for _ in range(3):
            draw()
            seen.add(read and read())
        if len(seen) < 3:
            return False
    return True
