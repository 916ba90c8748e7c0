"""Random streams for ranks that the saved run did not have."""

import random
from typing import Any

import numpy as np
import torch
import xxhash

from tensorkeep.compat import accelerators
from tensorkeep.devices import generators


def derive(states: dict[str, Any], rank: int) -> dict[str, Any]:
    """Generator states like `states`, the same at every restore, and unlike those of any other rank."""
    seed = xxhash.xxh3_64_intdigest(repr(sorted(states.items())).encode(), seed=rank) >> 1
    bits = type(np.random.get_bit_generator())(seed)  # type: ignore[attr-defined]
    fresh: dict[str, generators.Generator] = {
        "python": random.Random(seed),
        "numpy": np.random.RandomState(bits),
        "torch": torch.Generator().manual_seed(seed),
    }
    device = accelerators.available()
    if device is not None and device.type in states:
        for offset, name in enumerate([device.type, *generators.indexed(states, device.type)]):
            fresh[name] = torch.Generator(device).manual_seed(seed + offset)
    return {name: generators.state_of(generator) for name, generator in fresh.items()}
