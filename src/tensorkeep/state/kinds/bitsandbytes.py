"""The layers of bitsandbytes, whose `state_dict()` has scales that their `load_state_dict` does not take back."""

import re
from collections.abc import Iterator
from typing import Any

from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import wrappers
from tensorkeep.state.modules import ModuleView

_FOUR_BITS = "bitsandbytes.nn.modules.Linear4bit"
_EIGHT_BITS = "bitsandbytes.nn.modules.Linear8bitLt"
# JSON in a tensor of bytes, whose length depends on the numbers in it.
_PACKED = ".quant_state.bitsandbytes__"
# A layer's prefix, and its weight or a scale of that.
_PART = re.compile(r"(|.*\.)(weight|SCB)(?:\..+)?")


def _quant_states(view: ModuleView) -> Iterator[tuple[str, Any]]:
    for prefix, part in view.parts:
        if wrappers.is_a(part, _FOUR_BITS) and (state := getattr(part.weight, "quant_state", None)):
            yield f"{prefix}weight.", state


def scales(view: ModuleView) -> set[str]:
    """The keys that are kept from the module's loading code, which ignores them or fails after a forward pass."""
    found = {f"{prefix}SCB" for prefix, part in view.parts if wrappers.is_a(part, _EIGHT_BITS)}
    return found | {prefix + name for prefix, state in _quant_states(view) for name in state.as_dict(packed=True)}


def check(view: ModuleView, stored: Tree, keys: Keys, problems: dict[str, str]) -> None:
    """A weight and its scales are restored together or not at all: either is wrong beside another's."""
    ends = {prefix: {"weight"} for prefix, part in view.parts if wrappers.is_a(part, _FOUR_BITS)}
    ends |= {prefix: {"weight", "SCB"} for prefix, part in view.parts if wrappers.is_a(part, _EIGHT_BITS)}
    groups: dict[str, list[str]] = {}
    for key in {**view.values, **stored}:
        if isinstance(key, str) and (found := _PART.fullmatch(key)) and found[2] in ends.get(found[1], ()):
            groups.setdefault(found[1], []).append(key)
    for group in groups.values():
        places = {key: paths.join((*keys, key)) for key in group}
        is_whole = all(key in stored and key in view.values and path not in problems for key, path in places.items())
        if not is_whole and any(key in stored for key in group):
            for path in places.values():
                problems.setdefault(path, "is part of a quantized weight that would not be restored whole")


def is_packed(key: str) -> bool:
    return _PACKED in key


def install(view: ModuleView, values: dict[str, Any]) -> None:
    """Give each 4-bit weight the quantisation that `values` describe. Its layer holds the same object."""
    for prefix, state in _quant_states(view):
        stats = {name: values.get(prefix + name, own) for name, own in state.as_dict(packed=True).items()}
        vars(state).update(vars(type(state).from_dict(stats, state.absmax.device)))
