"""The line of text that stands for an object in another tool's pickle. An import stores it as it is."""

from collections import deque

_START = "<not unpickled: "


def placeholder(name: str) -> str:
    return f"{_START}{name}>"


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_START)


def placeholders(leaf: object) -> list[str]:
    """Those that a leaf is or holds: a list of plain values is one leaf."""
    if isinstance(leaf, list | tuple | set | frozenset | deque):
        return [text for item in leaf for text in placeholders(item)]
    return [str(leaf)] if is_placeholder(leaf) else []
