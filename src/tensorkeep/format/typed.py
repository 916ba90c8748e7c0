"""Data that is stored with the name of its class, and the table of the classes that can be made again.

The name is only ever looked up in that table, so a file cannot cause an import.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensorkeep.errors import CorruptError
from tensorkeep.format import omega, tree

# The one key of a `Typed` whose data is no dict.
VALUE = "value"


class Typed(dict[Any, Any]):
    """The data of an instance. To paths, patterns and merging it is a dict like any other. It is never changed."""

    def __init__(self, name: str, about: dict[str, Any], items: dict[Any, Any]) -> None:
        super().__init__(items)
        self.name, self.about = name, about
        # How many leaves it had when it was read. With fewer, a selection has left some out.
        self.size = 0

    @property
    def is_boxed(self) -> bool:
        return bool(self.about.get("boxed")) and self.keys() == {VALUE}

    @property
    def data(self) -> Any:
        return self[VALUE] if self.is_boxed else dict(self)


class Registration(NamedTuple):
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


registered: dict[type, Registration] = {}
_by_name: dict[str, Registration] = {}


def name_of(kind: type) -> str:
    # A spawned process has the script under another name.
    return f"{'__main__' if kind.__module__ == '__mp_main__' else kind.__module__}.{kind.__qualname__}"


def register(kind: type, registration: Registration) -> None:
    registered[kind] = _by_name[name_of(kind)] = registration


def is_registered(node: Typed) -> bool:
    return bool(node.about.get("registered")) and node.name in _by_name


def take_apart(value: object) -> Typed | None:
    """For an instance of a registered class, or an OmegaConf config."""
    if registration := registered.get(type(value)):
        return _box(name_of(type(value)), registration.to_state(value), {"registered": True})
    return _box(omega.NAME, *omega.take_apart(value)) if omega.is_config(value) else None


def _box(name: str, data: Any, about: dict[str, Any]) -> Typed:
    return Typed(name, about, data) if type(data) is dict else Typed(name, about | {"boxed": True}, {VALUE: data})


def read(name: str, about: dict[str, Any], items: dict[Any, Any]) -> Typed:
    if type(name) is not str or type(about) is not dict:
        raise ValueError("an object without a name or a description")
    if not all(type(names) is list for names in (about.get("undeclared", []), about.get("given", []))):
        raise ValueError("an object whose attributes are not listed")
    node = Typed(name, about, items)
    node.size = _size(node)
    return node


def _size(node: Typed) -> int:
    return sum(leaf is not node for _, leaf in tree.leaves(node))


def can_revive(node: Typed) -> bool:
    if node.about.get("registered"):
        return node.name in _by_name and _size(node) >= node.size
    return node.name == name_of(SimpleNamespace) or (node.name == omega.NAME and omega.library() is not None)


def revive(node: Any) -> Any:
    """`node` with an instance for each `Typed` whose class is known here, and plain data for the others."""
    return _replace(node, _instance)


def plain(node: Any) -> Any:
    """`node` with the data alone of each `Typed`."""
    return _replace(node, lambda _, data: data)


def _instance(node: Typed, data: Any) -> Any:
    if not can_revive(node):
        return data
    if node.about.get("registered"):
        return _by_name[node.name].from_state(data)
    try:
        return omega.make(data, node.about) if node.name == omega.NAME else SimpleNamespace(**data)
    except Exception as error:
        # OmegaConf has errors of many kinds.
        raise CorruptError(f"a stored {node.name} value is not valid: {error}") from None


def _replace(node: Any, make: Callable[[Typed, Any], Any]) -> Any:
    if (items := tree.children(node)) is None:
        return node
    changed = {key: new for key, item in items if (new := _replace(item, make)) is not item}
    rebuilt = tree.like(node, (dict(tree.children(node) or ()) | changed).items()) if changed else node
    return make(node, rebuilt.data) if type(node) is Typed else rebuilt
