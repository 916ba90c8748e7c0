"""Random generators as plain values: Python's, NumPy's and torch's, global or somebody's own."""

import ctypes
import random
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorkeep.errors import CorruptError

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

# A Mersenne Twister's 624 words and its place among them.
_TWISTER = struct.Struct("<625I")
_WORD = np.dtype(np.uint32).str


def global_generators() -> dict[str, Generator]:
    """The objects behind `random.random()`, `np.random.rand()` and `torch.rand()`."""
    python: Any = random.random
    numpy: Any = np.random.rand
    return {"python": python.__self__, "numpy": numpy.__self__, "torch": torch.default_generator}


def capture(*, accelerator: bool = False) -> dict[str, Any]:
    """The global generators' states; with `accelerator`, the current device's too if it is in use."""
    states = {name: state_of(generator) for name, generator in global_generators().items()}
    if accelerator and (device := torch.accelerator.current_accelerator()) is not None:
        module = torch.get_device_module(device)
        # Asking an idle device would create its context. MPS has none to create.
        if getattr(module, "is_initialized", module.is_available)():
            states[device.type] = module.get_rng_state().numpy().tobytes()
    return states


def check(states: Mapping[str, Any], where: str) -> None:
    """Raise unless `states` has the form that `capture` gives. The global generators stay as they are."""
    try:
        set_state(random.Random(0), states["python"])
        set_state(torch.Generator(), states["torch"])
        _unpack_arrays(states["numpy"])
    except (ValueError, TypeError, LookupError, RuntimeError, struct.error) as error:
        raise CorruptError(f"{where} is damaged: a generator's state is not valid: {error!r}") from None


def apply(states: Mapping[str, Any], *, accelerator: bool = False) -> None:
    """Put back what `capture` gave. A device's state is passed over where there is no such device."""
    for name, generator in global_generators().items():
        set_state(generator, states[name])
    device = torch.accelerator.current_accelerator() if accelerator else None
    if device is not None and device.type in states and torch.accelerator.is_available():
        torch.get_device_module(device).set_rng_state(_byte_tensor(states[device.type]))


def state_of(generator: Generator) -> Any:
    """One generator's state, its cached Gaussian included. Equal states compare equal."""
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)
    if isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return version, _TWISTER.pack(*words), gaussian
    if isinstance(generator, np.random.RandomState):
        return _pack_arrays(generator.get_state(legacy=False))
    return _pack_arrays(generator.bit_generator.state)


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_byte_tensor(state))
    elif isinstance(generator, random.Random):
        version, words, gaussian = state
        generator.setstate((version, _TWISTER.unpack(words), gaussian))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_unpack_arrays(state))
    else:
        generator.bit_generator.state = _unpack_arrays(state)


class GeneratorSet:
    """Named generators whose states are read often, as for every batch."""

    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = dict(generators)
        self._known: dict[str, tuple[bytes, Any]] = {}

    def read(self) -> dict[str, Any]:
        return {name: self._state(name, generator) for name, generator in self._generators.items()}

    def write(self, states: Mapping[str, Any]) -> None:
        """Set those generators that `states` names."""
        for name in states.keys() & self._generators.keys():
            set_state(self._generators[name], states[name])

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever the block draws."""
        states = self.read()
        try:
            yield
        finally:
            self.write(states)

    def _state(self, name: str, generator: Any) -> Any:
        # Asked for its state, a Mersenne Twister takes 15 to 40 µs. A look at its memory takes one.
        if type(generator) is random.Random and (offset := _python_twister_offset()) >= 0:
            memory = ctypes.string_at(id(generator) + offset, _TWISTER.size)
            return generator.VERSION, memory[4:] + memory[:4], vars(generator)["gauss_next"]
        bits = generator._bit_generator if type(generator) is np.random.RandomState else None
        if type(bits) is not np.random.MT19937:
            return state_of(generator)
        # NumPy keeps the cached Gaussian in the object, and the words apart from it.
        words = ctypes.string_at(bits.ctypes.state_address, _TWISTER.size)
        twister = {"key": (_WORD, words[:-4]), "pos": int.from_bytes(words[-4:], sys.byteorder)}
        memory = _memory_of(generator)
        if name not in self._known or self._known[name][0] != memory:
            self._known[name] = memory, state_of(generator)
        return {**self._known[name][1], "state": twister}


@cache
def _python_twister_offset() -> int:
    """Where a `random.Random` holds its place and then its words; negative if it is built otherwise."""
    probe = random.Random(0)
    words = state_of(probe)[1]
    offset = _memory_of(probe).find(words[-4:] + words[:-4])
    return offset if offset < 0 else object.__basicsize__ + offset


def _memory_of(generator: object) -> bytes:
    """The object's own bytes, after the header that holds its count of references."""
    header = object.__basicsize__
    return ctypes.string_at(id(generator) + header, type(generator).__basicsize__ - header)


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _pack_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _pack_arrays(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _unpack_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        # NumPy reads memory at these two, and checks neither.
        if not (0 <= state.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
            raise ValueError("its position is outside its words")
        return {key: _unpack_arrays(value) for key, value in state.items()}
    return np.frombuffer(state[1], dtype=state[0]) if isinstance(state, tuple) else state
