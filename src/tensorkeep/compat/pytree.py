"""Torch's walk through nested containers."""

from typing import Any

from torch.utils import _pytree


def tree_leaves(tree: object) -> list[Any]:
    """The values in nested lists, tuples, dicts and whatever else is registered with torch, in order."""
    return _pytree.tree_leaves(tree)
