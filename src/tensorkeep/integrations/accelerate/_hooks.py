"""Save hooks get each model's `state_dict()`, and what they leave of it is what is stored."""

from typing import Any

from torch import nn

from tensorkeep.state import wrappers


def as_left_by_hooks(offered: list[tuple[nn.Module, Any]], weights: list[Any]) -> list[Any]:
    """What to store of each model, given that hooks may drop, change or replace its `state_dict()`."""
    owners = {id(values): model for model, values in offered}
    stored = []
    for index, values in enumerate(weights):
        model = owners.get(id(values), offered[index][0] if len(weights) == len(offered) else None)
        stored.append(values if model is None else _stand_in(model, values))
    return stored


def _stand_in(model: nn.Module, values: Any) -> nn.Module:
    """A module with `values` for a `state_dict()`. It has the model's parameters, which name the optimizer's state."""
    plain = type(values)((wrappers.plain_key(model, key), value) for key, value in values.items())
    if metadata := getattr(values, "_metadata", None):
        plain._metadata = type(metadata)((wrappers.plain_key(model, key), item) for key, item in metadata.items())
    inner, stand_in = wrappers.unwrap(model), nn.Module()
    vars(stand_in).update(_modules=inner._modules, _parameters=inner._parameters, state_dict=lambda: plain)
    return stand_in
