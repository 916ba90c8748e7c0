"""DeepSpeed's flat partitions, put back together as one tensor for each parameter and moment."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorkeep.foreign import tensors
from tensorkeep.foreign.tensors import JoinedTensor, LazyTensor, View
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.tree import Tree

Shapes = dict[str, Shape]


@dataclass(frozen=True)
class Partition:
    """One rank's part of each flat group: the master weights, and the optimizer's state for them."""

    masters: list[View]
    states: list[Tree]


def _check_flat(flats: Sequence[View]) -> None:
    for flat in flats:
        if len(flat.shape) != 1 or flat.dtype != flats[0].dtype or (flat.count > 1 and flat.strides != (1,)):
            raise ValueError("a rank's partition is not flat")


def join_zero12(flats: Sequence[View], shapes: Shapes, gaps: Sequence[int] | None = None) -> dict[str, LazyTensor]:
    """ZeRO 1 and 2: parameters lie in a row, each followed by its gap, and the row is cut among the ranks."""
    _check_flat(flats)
    found: dict[str, LazyTensor] = {}
    start = end = 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        found[name] = JoinedTensor(flats[0].dtype, shape, partial(tensors.concatenated, flats, start, shape))
        end = start + math.prod(shape)
        start = end + gap
    if not end <= (total := sum(flat.count for flat in flats)) <= start + 64 * len(flats):
        raise ValueError(f"its ranks hold {total} elements of a group that has {end}")
    return found


def join_zero3(flats: Sequence[View], shapes: Shapes) -> dict[str, LazyTensor]:
    """ZeRO 3: each parameter is cut among the ranks on its own, and a rank's pieces lie in a row."""
    _check_flat(flats)
    found: dict[str, LazyTensor] = {}
    start = 0

    def pieces(box: Box, shape: Shape) -> tensors.Pieces:
        return tensors.concatenated([flat.cut(box) for flat in flats], 0, shape)

    for name, shape in shapes.items():
        share = _share(shape, len(flats))
        found[name] = JoinedTensor(flats[0].dtype, shape, partial(pieces, Box((start,), (share,)), shape))
        start += share
    if any(flat.count != start for flat in flats):
        raise ValueError(f"its ranks do not all hold {start} elements of the group with {next(iter(shapes))}")
    return found


def before_round_robin(names: list[str], ranks: int) -> list[str]:
    """The order that a group had before `round_robin_gradients` dealt it out like cards."""
    dealt = sorted(range(len(names)), key=lambda position: position % ranks)
    return [name for _, name in sorted(zip(dealt, names, strict=True))]


def _share(shape: Shape, ranks: int) -> int:
    return -(-math.prod(shape) // ranks)


def sub_groups(groups: Sequence[Shapes], partition: Partition, ranks: int) -> list[Shapes]:
    """The parameters of each of ZeRO 3's flat groups, which cut the optimizer's groups between parameters."""
    pending = [item for shapes in groups for item in shapes.items()][::-1]
    found: list[Shapes] = []
    for flat in partition.masters:
        room = flat.count
        found.append({})
        while pending and _share(pending[-1][1], ranks) <= room:
            name, shape = pending.pop()
            found[-1][name], room = shape, room - _share(shape, ranks)
    if pending:
        raise ValueError(f"its ranks hold nothing of {pending[-1][0]}")
    return found


def consolidate(
    partitions: Sequence[Partition], join: Callable[[list[View], int], dict[str, LazyTensor]]
) -> tuple[dict[str, LazyTensor], dict[str, Tree]]:
    """The weights and the optimizer's state, by name. `join` takes all ranks' parts of a numbered flat group."""
    weights: dict[str, LazyTensor] = {}
    state: dict[str, Tree] = {}
    for number, first in enumerate(partitions[0].states):
        weights |= (members := join([partition.masters[number] for partition in partitions], number))
        for key, value in first.items():
            if isinstance(value, View) and value.shape and key != "step":
                values: dict[str, Any] = join([partition.states[number][key] for partition in partitions], number)
            else:
                values = {name: _own(value) for name in members}
            for name, own in values.items():
                state.setdefault(name, {})[key] = own
    return weights, state


def _own(value: Any) -> Any:
    """A group has one step count. Were its parameters' tied, each would count the steps of all."""
    return JoinedTensor(value.dtype, value.shape, lambda: value.pieces) if isinstance(value, View) else value
