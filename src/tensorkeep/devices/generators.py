"""The global random generators, those of the device among them, and sets of generators."""

import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tensorkeep import devices
from tensorkeep.errors import CorruptError
from tensorkeep.format.generators import Generator as Generator
from tensorkeep.format.generators import byte_tensor, numpy_state
from tensorkeep.format.generators import set_state as set_state
from tensorkeep.format.generators import state_of as state_of


def global_generators() -> dict[str, Generator]:
    """The objects behind `random.random()`, `np.random.rand()` and `torch.rand()`."""
    python: Any = random.random
    numpy: Any = np.random.rand
    return {"python": python.__self__, "numpy": numpy.__self__, "torch": torch.default_generator}


def capture(*, accelerator: bool = False) -> dict[str, Any]:
    """The global generators' states; with `accelerator`, the current device's too if it is in use."""
    states = {name: state_of(generator) for name, generator in global_generators().items()}
    if accelerator and (device := devices.accelerator()) and (state := device.get_rng_state()) is not None:
        states[device.device.type] = state.numpy().tobytes()
    return states


def check(states: Mapping[str, Any], where: str) -> None:
    """Raise unless `states` has the form that `capture` gives. The global generators stay as they are."""
    try:
        set_state(random.Random(0), states["python"])
        set_state(torch.Generator(), states["torch"])
        numpy_state(states["numpy"])
    except (ValueError, TypeError, LookupError, RuntimeError, struct.error) as error:
        raise CorruptError(f"{where} is damaged: a generator's state is not valid: {error!r}") from None


def apply(states: Mapping[str, Any], *, accelerator: bool = False) -> None:
    """Put back what `capture` gave. A device's state is passed over where there is no such device."""
    for name, generator in global_generators().items():
        set_state(generator, states[name])
    if accelerator and (device := devices.accelerator()) and device.device.type in states:
        device.set_rng_state(byte_tensor(states[device.device.type]))


class GeneratorSet:
    """Named generators that are read and set together, by the thread that draws from them."""

    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self._generators = dict(generators)

    def read(self) -> dict[str, Any]:
        return {name: state_of(generator) for name, generator in self._generators.items()}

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
