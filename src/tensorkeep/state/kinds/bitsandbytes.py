"""The layers of bitsandbytes, whose `state_dict()` has scales that their `load_state_dict` does not take back."""

from collections.abc import Iterator
from typing import Any

from tensorkeep.state import wrappers
from tensorkeep.state.modules import ModuleView

_FOUR_BITS = "bitsandbytes.nn.modules.Linear4bit"
_EIGHT_BITS = "bitsandbytes.nn.modules.Linear8bitLt"
# JSON in a tensor of bytes, whose length depends on the numbers in it.
_PACKED = ".quant_state.bitsandbytes__"


def _quant_states(view: ModuleView) -> Iterator[tuple[str, Any]]:
    for prefix, part in view.parts:
        if wrappers.is_a(part, _FOUR_BITS) and (state := getattr(part.weight, "quant_state", None)):
            yield f"{prefix}weight.", state


def scales(view: ModuleView) -> set[str]:
    """The keys that are kept from the module's loading code, which ignores them or fails after a forward pass."""
    found = {f"{prefix}SCB" for prefix, part in view.parts if wrappers.is_a(part, _EIGHT_BITS)}
    return found | {prefix + name for prefix, state in _quant_states(view) for name in state.as_dict(packed=True)}


def is_packed(key: str) -> bool:
    return _PACKED in key


def install(view: ModuleView, values: dict[str, Any]) -> None:
    """Give each 4-bit weight the quantisation that `values` describe. Its layer holds the same object."""
    for prefix, state in _quant_states(view):
        stats = {name: values.get(prefix + name, own) for name, own in state.as_dict(packed=True).items()}
        vars(state).update(vars(type(state).from_dict(stats, state.absmax.device)))
