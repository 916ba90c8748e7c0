"""Our round trip beside that of `torch.save` and `load_state_dict`. They end equal, or we have said so."""

import enum
import io
import random
import warnings
from collections import Counter, deque

import numpy as np
import torch

import tensorkeep as tk
from tensorkeep.format import paths
from tests.state.nets import lists
from tests.state.random_states import MAKERS, build
from tests.state.stored import Holder
from tests.training import bits


def is_object(value):
    return hasattr(value, "load_state_dict") and not isinstance(value, torch.Tensor)


def items(value):
    """The keys and items of a container, an object or a record, without the help of the code under test."""
    if isinstance(value, torch.Tensor | enum.Enum | random.Random | torch.Size):
        return None
    if isinstance(value, torch.optim.Optimizer):
        # Its parameters have come to their state in any order.
        state = value.state_dict()
        return items(state | {"state": dict(sorted(state["state"].items()))})
    if is_object(value):
        return items(value.state_dict())
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        return items(OmegaConf.to_container(value))
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if hasattr(value, "__attrs_attrs__"):
        return [(field.name, getattr(value, field.name)) for field in value.__attrs_attrs__]
    return list(vars(value).items()) if hasattr(value, "__dict__") else None


def walk(value, keys=()):
    yield keys, value
    for key, item in items(value) or ():
        yield from walk(item, (*keys, key))


def exactly(value):
    """All that can be told of one value, short of its items."""
    match value:
        case torch.Tensor() if torch.nn.parameter.is_lazy(value):
            return "lazy"
        case torch.Tensor() if hasattr(value, "__tensor_flatten__"):
            return type(value), [exactly(getattr(value, name)) for name in value.__tensor_flatten__()[0]]
        case torch.Tensor():
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            is_by_column = dense.dim() == 2 and min(dense.shape) > 1 and dense.stride() == (1, len(dense))
            return (
                type(value),
                value.dtype,
                value.shape,
                value.layout,
                value.requires_grad,
                is_by_column,
                bits(dense).hex(),
            )
        case np.ndarray():
            return value.dtype, value.shape, value.tobytes().hex()
        case torch.Generator():
            return bits(value.get_state())
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return exactly(value.get_state()[1]), value.get_state()[2:]
        case set() | frozenset():
            return type(value), sorted(map(repr, value))
    if (found := items(value)) is None:
        return type(value), repr(value)
    # A dict with text keys is a record, in which the order is the script's.
    names = [repr(key) for key, _ in found]
    is_ordered = isinstance(value, Counter) or any(type(key) is not str for key, _ in found)
    return type(value), names if is_ordered else sorted(names), getattr(value, "maxlen", None)


def contents(state):
    return {keys: exactly(value) for keys, value in walk(state)}


def differences(ours, theirs):
    pairs = ((keys, ours.get(keys), theirs.get(keys)) for keys in ours | theirs)
    return {paths.join(keys): (one, other) for keys, one, other in pairs if one != other}


def through_torch(saved, live):
    """The contents that a script gets if it pickles its values, and each object's `state_dict()` in its stead."""

    def without_objects(value, keys):
        if not any(is_object(item) for _, item in walk(value)):
            return [(keys, False, value)]
        if is_object(value) and not isinstance(value, Holder):
            return [(keys, True, value.state_dict())]
        return [part for key, item in items(value) for part in without_objects(item, (*keys, key))]

    torch.save(without_objects(saved, ()), file := io.BytesIO())
    file.seek(0)
    places, loaded = dict(walk(live)), []
    for keys, is_state, value in torch.load(file, weights_only=False):
        if is_state and hasattr(places[keys], "torch_cannot_load"):
            continue
        if is_state:
            places[keys].load_state_dict(value)
        loaded.append((keys, places[keys] if is_state else value))
    # Where torch has no answer, what was saved counts.
    found = contents(saved)
    for keys, value in loaded:
        found = {place: item for place, item in found.items() if place[: len(keys)] != keys}
        found |= {place: exactly(item) for place, item in walk(value, keys)}
    return found


def go_on(state):
    """Train each model a step further. Returns the contents of those models."""
    models = {keys: value for keys, value in walk(state) if hasattr(value, "go_on")}
    for model in models.values():
        model.go_on()
    return {place: exactly(item) for keys, model in models.items() for place, item in walk(model, keys)}


def untold(differing, restored, absent):
    """The paths that no list of the restore accounts for. One that it lists may make the keys of its parent differ."""
    told = [path for listed in lists(restored).values() for path in listed]
    told += absent
    above = {path.rpartition("/")[0] for path in told}
    below = tuple(f"{path}/" for path in told)
    return {p: both for p, both in differing.items() if p not in above and not f"{p}/".startswith(below)}


def compare(folder, seed, drift, makers=MAKERS):
    """Returns "equal", "told" or "refused", and fails on anything else."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        saved, ours, theirs = (build(seed, run, drift, makers) for run in (1, 2, 2))
        wanted, before = contents(saved), contents(ours)
        # With no live object to take it, a stored one is its `state_dict()`.
        absent = [paths.join(keys) for keys, value in walk(saved) if is_object(value) and keys not in before]
        tk.save(saved, folder)
        assert not differences(contents(saved), wanted), "the save has changed the state"
        try:
            restored = tk.restore(ours, folder)
        except tk.MismatchError:
            if not drift:
                raise
            assert not differences(contents(ours), before), "refused, but not untouched"
            return "refused"
        said = [str(warning.message) for warning in warned if warning.category is tk.CheckpointWarning]
        assert said or not restored.inexact
        differing = differences(contents(ours), wanted)
        assert not (found := untold(differing, restored, absent)), f"differs from what was saved, in silence: {found}"
        if drift:
            # Torch has no answer where the live objects differ from the saved ones, or a silently wrong one.
            return "told" if differing else "equal"
        assert not said and not lists(restored), f"a false alarm: {said} {lists(restored)}"
        assert not (found := differences(contents(ours), through_torch(saved, theirs))), f"differs from torch: {found}"
        assert not (found := differences(go_on(ours), go_on(theirs))), f"training goes on otherwise: {found}"
    return "equal"
