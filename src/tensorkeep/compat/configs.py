"""What OmegaConf and attrs do not tell in public."""

from collections.abc import Hashable
from typing import Any


def place_in_root(config: Any) -> tuple[Any, list[Hashable]]:
    """The outermost config around an OmegaConf node, and the keys that lead from there to the node."""
    keys: list[Hashable] = []
    while (parent := config._get_parent_container()) is not None:
        keys.insert(0, config._key())
        config = parent
    return config, keys


def is_frozen_attrs(kind: type) -> bool:
    return kind.__setattr__.__name__ == "_frozen_setattrs"
