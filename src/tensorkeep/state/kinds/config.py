"""`Config`: a value that is stored like any other. A restore only compares it."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.compat import sharding
from tensorkeep.format import paths, tree, typed, values
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.state import leaves, visits, wrappers
from tensorkeep.state.allocate import CPU
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.selection import HOLE

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


@dataclass(frozen=True)
class Config:
    """Marks settings that a checkpoint records, and that a restore never overwrites.

    A restore compares them instead. `Restored.changed` lists the paths at which the stored ones differ, and one
    warning shows both values. A setting that only one side has is a change too, and no error. Pass a setting's path as
    `skip` if it is expected to differ.

    Args:
        value: The settings, such as a dict, a dataclass, an `argparse.Namespace` or an OmegaConf config.

    Examples:
        >>> tk.save({"config": tk.Config({"lr": 0.1, "seed": 0})}, "checkpoint")
        >>> tk.restore({"config": tk.Config({"lr": 0.1, "seed": 0})}, "checkpoint").changed
    """

    value: Any


class ConfigKind(Kind):
    is_optional = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, Config)

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        return False

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        return value.value

    def check(self, value: Any, keys: Keys) -> Any:
        return value.value

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        matching.self_checked.append(paths.join(keys))
        if stored is HOLE and matching.is_excluded(keys):
            matching.absent(keys)
            return lambda: live
        matching.report.matched += stored is not HOLE
        now, tensors = _as_stored(live.value, keys)
        report, compared = matching.report, []
        for place, old, new in _pairs(matching.own_value(stored, keys), now, keys):
            if old is HOLE and matching.is_excluded(place):
                continue
            if old is HOLE or new is HOLE or not _same_form(old, new):
                report.changed[paths.join(place)] = f"{_text(old)} -> {_text(new)}"
                continue
            for one, other in zip(tree.handles(old), tree.handles(new), strict=True):
                compared.append((paths.join(place), matching.allocator.tensor(one, CPU), tensors[other.name]))

        def finish() -> Any:
            report.changed |= {path: "other values" for path, old, new in compared if not _same_bits(old, new)}
            return live

        return finish


def _as_stored(value: Any, keys: Keys) -> tuple[Any, dict[str, torch.Tensor]]:
    """The tree that a save would make of `value`, and its tensors by name."""
    tensors: dict[str, torch.Tensor] = {}

    def visit(item: Any, _: Keys) -> Any:
        if isinstance(item, torch.Tensor) and leaves.is_dense(item):
            tensors[name := str(len(tensors))] = item
            return values.Ref(name)
        if isinstance(item, Config | wrappers.PerRank):
            return item.value if isinstance(item, Config) else item.obj
        return item.state_dict() if wrappers.is_stateful(item) and type(item) not in typed.registered else item

    def handle(name: str) -> Stored:
        return Stored(name, tensors[name].dtype, tuple(tensors[name].shape))

    # Under its path, so that a refusal names that.
    encoded = values.encode({(path := paths.dotted(keys)): value}, visit)
    return values.decode(encoded, handle, path)[path], tensors


def _pairs(old: Any, new: Any, keys: Keys) -> Iterator[tuple[Keys, Any, Any]]:
    """The two trees side by side, as far down as they have the same form."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**new, **old}:
            yield from _pairs(old.get(key, HOLE), new.get(key, HOLE), (*keys, key))
    elif type(old) is type(new) and tree.children(old) and tree.children(new) and len(old) == len(new):
        for at, (one, other) in enumerate(zip(old, new, strict=True)):
            yield from _pairs(one, other, (*keys, at))
    else:
        yield keys, old, new


def _same_form(old: Any, new: Any) -> bool:
    is_leaf = tree.children(old) is None and tree.children(new) is None
    return is_leaf and visits.form(old) == visits.form(new)


def _same_bits(old: torch.Tensor, new: torch.Tensor) -> bool:
    # No rank has all of a sharded tensor to compare.
    if sharding.is_dtensor(new):
        return True
    live = new.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return torch.equal(old.reshape(-1).view(torch.uint8), live.reshape(-1).view(torch.uint8))


def _text(node: Any) -> str:
    if node is HOLE:
        return "nothing"
    return "a tensor" if tree.handles(node) else paths.text(typed.plain(node), reprlib.repr)
