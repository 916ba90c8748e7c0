"""The state of a random generator as plain values: Python's, NumPy's or torch's."""

import random
import struct
from typing import Any

import numpy as np
import torch

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

# A Mersenne Twister's 624 words and its place among them.
_TWISTER = struct.Struct("<625I")


def state_of(generator: Generator, *, packed: bool = True) -> Any:
    """One generator's state, its cached Gaussian included. Equal states compare equal.

    Its words are `packed` into bytes, or else are numbers, which is how a generator in a state is stored.
    """
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return version, _TWISTER.pack(*words) if packed else words, gaussian
    is_legacy = isinstance(generator, np.random.RandomState)
    numpy: Any = generator
    return _without_arrays(numpy.get_state(legacy=False) if is_legacy else numpy.bit_generator.state, packed)


def set_state(generator: Generator, state: Any) -> None:
    """`state` is in either form that `state_of` gives."""
    if isinstance(generator, torch.Generator):
        generator.set_state(byte_tensor(state))
    elif isinstance(generator, random.Random):
        version, words, gaussian = state
        generator.setstate((version, words if isinstance(words, tuple) else _TWISTER.unpack(words), gaussian))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(numpy_state(state))
    else:
        generator.bit_generator.state = numpy_state(state)


def byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _without_arrays(state: Any, packed: bool) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value, packed) for key, value in state.items()}
    if not isinstance(state, np.ndarray):
        return state
    return (state.dtype.str, state.tobytes()) if packed else state.tolist()


def numpy_state(state: Any) -> Any:
    """`state` as NumPy takes it."""
    if isinstance(state, dict):
        # NumPy reads memory at these two, and checks neither.
        if not (0 <= state.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
            raise ValueError("its position is outside its words")
        return {key: numpy_state(value) for key, value in state.items()}
    return np.frombuffer(state[1], dtype=state[0]) if isinstance(state, tuple) else state
