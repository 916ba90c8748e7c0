"""Save hooks get each model's `state_dict()`, and what they leave of it is what is stored."""

from typing import Any

from torch import nn

from tensorkeep.compat import modules
from tensorkeep.state import wrappers
from tensorkeep.state.modules import with_state_dict


def as_left_by_hooks(offered: list[tuple[nn.Module, Any]], weights: list[Any]) -> list[Any]:
    """What to store of each model, given that hooks may drop, change or replace its `state_dict()`."""
    owners = {id(values): model for model, values in offered}
    stored = []
    for index, values in enumerate(weights):
        model = owners.get(id(values), offered[index][0] if len(weights) == len(offered) else None)
        stored.append(values if model is None else _stand_in(model, values))
    return stored


def _stand_in(model: nn.Module, values: Any) -> nn.Module:
    plain = _with_plain_keys(model, values)
    if versions := modules.versions(values):
        modules.set_versions(plain, _with_plain_keys(model, versions))
    return with_state_dict(model, plain)


def _with_plain_keys(model: nn.Module, items: Any) -> Any:
    return type(items)((wrappers.plain_key(model, key), item) for key, item in items.items())
