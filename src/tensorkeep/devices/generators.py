"""The global random generators, those of the device among them, and sets of generators."""

import random
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tensorkeep import devices
from tensorkeep.devices.device import Device
from tensorkeep.errors import CorruptError
from tensorkeep.format.generators import Generator as Generator
from tensorkeep.format.generators import byte_tensor, numpy_state
from tensorkeep.format.generators import set_state as set_state
from tensorkeep.format.generators import state_of as state_of

# Torch numbers devices with a signed byte.
_MOST_DEVICES = 128


def global_generators() -> dict[str, Generator]:
    """The objects behind `random.random()`, `np.random.rand()` and `torch.rand()`."""
    python: Any = random.random
    numpy: Any = np.random.rand
    return {"python": python.__self__, "numpy": numpy.__self__, "torch": torch.default_generator}


def capture(*, accelerator: bool = False, holding: Sequence[Device] = ()) -> dict[str, Any]:
    """The global generators' states. With `accelerator`, also those `of_devices`."""
    states = {name: state_of(generator) for name, generator in global_generators().items()}
    return states | of_devices(holding) if accelerator else states


def of_devices(holding: Sequence[Device]) -> dict[str, bytes]:
    """The current device goes by its type, such as `cuda`. Those `holding` tensors go by name, such as `cuda:1`."""
    current = devices.accelerator()
    found = ((device, device.get_rng_state()) for device in ((current, *holding) if current else ()))
    return {str(device.device): state.numpy().tobytes() for device, state in found if state is not None}


def indexed(states: Mapping[str, Any], kind: str) -> dict[str, torch.device]:
    """The names in `states` of the devices of one type that held tensors, in order."""
    names = (f"{kind}:{index}" for index in range(_MOST_DEVICES))
    return {name: torch.device(name) for name in names if name in states}


def check(states: Mapping[str, Any], where: str) -> None:
    """Raise unless `states` has the form that `capture` gives. The global generators stay as they are."""
    try:
        set_state(random.Random(0), states["python"])
        set_state(torch.Generator(), states["torch"])
        numpy_state(states["numpy"])
    except (ValueError, TypeError, LookupError, RuntimeError, struct.error) as error:
        raise CorruptError(f"{where} is damaged: a generator's state is not valid: {error!r}") from None


def apply(states: Mapping[str, Any], *, accelerator: bool = False, holding: Sequence[Device] = ()) -> None:
    """Put back what `capture` gave. A device's state is passed over where there is no such device.

    `holding` are the devices that the tensors are on now. If they are as many as then, the generators follow them.
    """
    for name, generator in global_generators().items():
        set_state(generator, states[name])
    if accelerator and (current := devices.accelerator()) and (kind := current.device.type) in states:
        current.set_rng_state(byte_tensor(states[kind]))
        stored = indexed(states, kind)
        targets = holding if len(holding) == len(stored) else map(devices.of, stored.values())
        for name, device in zip(stored, targets, strict=True):
            device.set_rng_state(byte_tensor(states[name]))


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
