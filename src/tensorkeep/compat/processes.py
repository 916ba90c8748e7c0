"""Which `multiprocessing.Process` an object is given to, which no public call tells.

Arguments reach a forked child with no pickling, so nothing tells an object that it is one.
"""

import contextlib
import functools
import itertools
import multiprocessing
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import context, process, util
from typing import Any, TypeVar

T = TypeVar("T")

# A process may be given a whole data set, and looking through it must not hold up the fork.
_DEPTH, _BREADTH = 4, 1000


def unstarted() -> Iterator[process.BaseProcess]:
    """The processes that have been made and have no id yet. One that is about to fork is among them."""
    # A copy, since another thread may make a process meanwhile.
    for reference in list(process._dangling.data):  # type: ignore[attr-defined]
        # A process that is closed refuses to say.
        with contextlib.suppress(ValueError):
            if (found := reference()) is not None and found.pid is None:
                yield found


def being_spawned() -> object | None:
    """While the arguments of a child are pickled for spawn, an object that will have the child's `pid`."""
    return context.get_spawning_popen()


def on_start(hook: Callable[[process.BaseProcess], None]) -> Callable[[process.BaseProcess], None]:
    """Call `hook` with its own `Process` in each child that multiprocessing forks, before the child's target."""
    util.register_after_fork(hook, lambda hook: hook(multiprocessing.current_process()))
    return hook


def given_to(child: process.BaseProcess, kind: type[T]) -> Iterator[T]:
    """The objects of `kind` among a `Process`'s arguments and attributes, and in its target's closure."""
    level = list(vars(child).values())
    for _ in range(_DEPTH):
        yield from (value for value in level if type(value) is kind)
        level = [inner for value in level for inner in itertools.islice(_inside(value), _BREADTH)]


def _inside(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if kind in (dict, list, set) or issubclass(kind, tuple):
        items: Iterable[Any] = value.values() if kind is dict else value
        return items
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    contents = []
    if kind is types.FunctionType:
        for cell in value.__closure__ or ():
            # A variable that has no value yet.
            with contextlib.suppress(ValueError):
                contents.append(cell.cell_contents)
    return contents
