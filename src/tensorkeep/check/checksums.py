"""Checksums of what this rank holds, by path."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tensorkeep.check.protocol import Checksums
from tensorkeep.compat import sharding
from tensorkeep.data import Resumable
from tensorkeep.devices import generators, memory
from tensorkeep.format import paths, tree, values
from tensorkeep.format.paths import Keys
from tensorkeep.state import survey
from tensorkeep.state.capture import capture
from tensorkeep.state.leaf_cache import LeafCache
from tensorkeep.state.leaves import Leaf, is_dense

# The checksums, and which of their paths are tensors.
Measurement = tuple[Checksums, list[str]]

# By an entry that marks a framework's state: the entries in which it notes how far its loops and loaders are.
_POSITIONS = {"accelerator": ["loaders"], "progress": ["loaders"], "pytorch-lightning_version": ["loops"]}
_PLAIN = (bool, int, float, str, type(None))


def of_value(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(values.encode(value, _tensor_as_number))


def _tensor_as_number(value: Any, _: Keys) -> Any:
    if isinstance(value, Leaf):
        return [memory.fingerprint(tensor) for _, tensor in value.shards]
    return of_tensor(value) if isinstance(value, torch.Tensor) else value


def of_tensor(tensor: torch.Tensor) -> int:
    """Zero for one whose bytes cannot be read."""
    part = sharding.local(tensor).detach()
    return memory.fingerprint(part) if is_readable(part) else 0


def is_readable(part: torch.Tensor) -> bool:
    return type(part) in sharding.PLAIN and not part.is_nested and is_dense(part) and bool(part.data_ptr())


def of_state(state: Mapping[Any, Any]) -> Measurement:
    """Of what a save would store, but for positions in the data.

    One position can be noted in several ways, such as before and after a replay. The steps that follow show if it is
    the same.
    """
    with generators.GeneratorSet(generators.global_generators()).preserved():
        snapshot = capture(state, "none", rng=False, cache=LeafCache())
    leaves = {leaf.name: leaf for leaf in snapshot.leaves}
    stored = values.decode(snapshot.values, leaves.__getitem__, "The state")
    skipped = {keys for keys, entry in survey.entries(state) if isinstance(entry, Resumable | DataLoader)}
    skipped |= {(name,) for mark, names in _POSITIONS.items() if mark in state for name in names}
    found = dict(_leaves(stored, (), skipped))
    return {path: of_value(leaf) for path, leaf in found.items()}, [p for p in found if isinstance(found[p], Leaf)]


def _leaves(node: Any, keys: Keys, skipped: set[Keys]) -> Iterator[tuple[str, Any]]:
    if keys in skipped:
        return
    if not node or (children := tree.children(node)) is None:
        yield paths.join(keys), node
        return
    for key, child in children:
        if isinstance(child, dict | list | tuple):
            yield from _leaves(child, (*keys, key), skipped)
        elif (*keys, key) not in skipped:
            yield paths.join((*keys, key)), child


def of_optimizer(optimizer: Optimizer, name: str) -> Measurement:
    """Of its settings, its parameters and its state for them, whether or not anybody saves those."""
    found: dict[str, Any] = {}
    for at, group in enumerate(optimizer.param_groups):
        found |= {f"{name}/param_groups/{at}/{key}": value for key, value in group.items()}
    for at, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        found[f"{name}/params/{at}"] = parameter
        found |= {f"{name}/state/{at}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    tensors = {path: of_tensor(value) for path, value in found.items() if isinstance(value, torch.Tensor)}
    return tensors | {path: of_value(value) for path, value in found.items() if type(value) in _PLAIN}, list(tensors)


def of_generators() -> Checksums:
    return {name: of_value(state) for name, state in generators.capture(accelerator=True).items()}


def of_batch(inputs: Any) -> int | None:
    """`None` if there is no tensor in it."""
    tensors = [of_tensor(leaf) for _, leaf in tree.leaves(inputs) if isinstance(leaf, torch.Tensor)]
    return of_value(tensors) if tensors else None
