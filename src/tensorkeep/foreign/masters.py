"""DeepSpeed's mixed precision without ZeRO, which saves master weights without the names of their parameters.

A 16-bit weight is its master, rounded. That shows which is whose.
"""

from collections.abc import Sequence

import torch

from tensorkeep.foreign import tensors, zero
from tensorkeep.foreign.regions import Cursor
from tensorkeep.foreign.tensors import LazyTensor, View
from tensorkeep.foreign.zero import Partition, Shapes
from tensorkeep.format.tree import Tree

# How many elements are compared at each end of a weight.
_SAMPLE = 256


class Unmatched(Exception):
    """A master is no weight's."""


def _ends(view: View, start: int, count: int, dtype: torch.dtype, cursor: Cursor) -> torch.Tensor:
    length = min(count, _SAMPLE)
    ends = torch.empty(2, length, dtype=dtype, device="cpu")
    for row, at in zip(ends, (start, start + count - length), strict=True):
        tensors.dense(view.region, view.start + at * view.dtype.itemsize, view.dtype, (length,)).read(row, cursor)
    return ends


def _owners(masters: Sequence[View], free: dict[str, View], is_flat: bool, cursor: Cursor) -> Shapes:
    """The weights of one group, which are taken out of `free`. Among equals, the module's order decides."""
    found: Shapes = {}
    order = list(free)
    for master in masters:
        at = 0
        while at < master.count:
            for position, name in enumerate(order):
                weight = free[name]
                if at + weight.count <= master.count and (is_flat or weight.shape == master.shape):
                    rounded = _ends(master, at, weight.count, weight.dtype, cursor)
                    if torch.equal(rounded, _ends(weight, 0, weight.count, weight.dtype, cursor)):
                        order = order[position + 1 :] + order[:position]
                        break
            else:
                raise Unmatched
            found[name], at = free.pop(name).shape, at + weight.count
    return found


def by_name(saved: Tree, cursor: Cursor) -> tuple[dict[str, LazyTensor], Tree]:
    """The master weights and the optimizer, from the model's file."""
    wrapper, buffers = saved["optimizer"], set(saved.get("buffer_names") or ())
    weights = {name: view for name, view in saved["module"].items() if isinstance(view, View) and view.count}
    first = {view: name for name, view in reversed(weights.items())}
    free = {name: view for name, view in weights.items() if first[view] == name and name not in buffers}
    inner, is_flat = wrapper["optimizer_state_dict"], "fp32_groups_flat" in wrapper
    listed = [[flat] for flat in wrapper["fp32_groups_flat"]] if is_flat else wrapper["fp32_groups"]
    groups = [_owners(masters, free, is_flat, cursor) for masters in listed]
    found: dict[str, LazyTensor]
    if is_flat:
        whole = Partition(wrapper["fp32_groups_flat"], [inner["state"].get(at, {}) for at in range(len(groups))])
        found, state = zero.consolidate([whole], lambda flats, at: zero.join_zero12(flats, groups[at]))
    else:
        names = [name for shapes in groups for name in shapes]
        found = dict(zip(names, (master for masters in listed for master in masters), strict=True))
        state = {names[position]: moments for position, moments in inner["state"].items()}
    named = [own | {"params": list(shapes)} for own, shapes in zip(inner["param_groups"], groups, strict=True)]
    return found, {"state": state, "param_groups": named}
