"""Wrappers that other code puts around modules and optimizers, known by type and without importing them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import nn

from tensorkeep.compat import modules, optimizers

# Nobody gives a child one of these names. A child called `module` is common enough.
_TELLING_NAMES = frozenset(name for name in modules.WRAPPERS.values() if name.startswith("_"))
PARALLEL = "module."
# The keys of a parameter group that are no settings.
MEMBERS = ("params", "param_names")


@dataclass(frozen=True)
class PerRank:
    """Marks a module, optimizer or tensor that differs by rank on purpose, so that each rank's is stored.

    Without it, a parameter that is not sharded counts as a replica, and only one copy is written. On the same number
    of ranks, each rank gets its own value back. On another number, every rank gets rank 0's, and `Restored.inexact`
    lists the paths.

    Args:
        obj: What this rank holds. It may be anything that a state can hold, and is restored as it would be there.

    Raises:
        UnsupportedError: From a save, if `obj` has a tensor that is sharded over the ranks, such as a `DTensor`.

    Examples:
        >>> expert = torch.nn.Linear(8, 8)  # another one on each rank
        >>> tk.save({"expert": tk.PerRank(expert)}, "checkpoint")
        >>> tk.restore({"expert": tk.PerRank(expert)}, "checkpoint")
    """

    obj: Any


@lru_cache(maxsize=1024)
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


def is_a(value: object, *names: str) -> bool:
    kind: type = type(value)
    return not _lineage(kind).isdisjoint(names)


@lru_cache(maxsize=1024)
def _inner_name(kind: type) -> str | None:
    return next((inner for name, inner in modules.WRAPPERS.items() if name in _lineage(kind)), None)


def inner_name(module: object) -> str | None:
    """The name under which a wrapper holds its module; `None` for anything else."""
    kind: type = type(module)
    return _inner_name(kind)


def unwrap(module: nn.Module) -> nn.Module:
    while name := inner_name(module):
        module = getattr(module, name)
    return module


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module below `module`, wrappers too, with the prefix that it would have without wrappers."""
    yield prefix, module
    inner = inner_name(module)
    for name, child in modules.children(module).items():
        # Fabric's wrapper holds its module twice.
        if child is not None and inner in (None, name):
            yield from walk(child, prefix if inner else f"{prefix}{name}.")


def plain_key(module: Any, key: str) -> str:
    """`key` of the module's `state_dict()` without the wrappers' names. Some leave theirs out already."""
    kept = []
    for part in key.split("."):
        while (inner := inner_name(module)) and inner != part:
            module = getattr(module, inner)
        if not inner:
            kept.append(part)
        module = modules.children(module).get(part)
    return ".".join(kept)


def plain_name(name: str) -> str:
    """A dotted name without the parts that are surely wrappers', where there is no module to look at."""
    return ".".join(part for part in name.split(".") if part not in _TELLING_NAMES)


def bare(value: object) -> Any:
    """The optimizer or scheduler behind a framework's stand-in. Anything else as it is."""
    kind: type = type(value)
    names = _lineage(kind).intersection(optimizers.STAND_INS)
    return bare(getattr(value, optimizers.STAND_INS[min(names)])) if names else value


def is_torchs(value: object) -> bool:
    """Whether an optimizer or scheduler is of one of torch's own classes, whose habits are known."""
    return type(bare(value)).__module__.startswith("torch.optim.")


def has_state(moments: object) -> bool:
    """Whether what an optimizer holds for a parameter is more than the empty dict that a look at it makes."""
    return not isinstance(moments, dict) or bool(moments)


def is_partitioned(optimizer: object) -> bool:
    return is_a(bare(optimizer), *optimizers.PARTITIONED)


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))
