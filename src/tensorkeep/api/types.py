"""Classes of the user's own in a state."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from tensorkeep.format import typed, values

Instance = TypeVar("Instance")

_IN_PLACE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


def register_type(
    cls: type[Instance], to_state: Callable[[Instance], Any], from_state: Callable[[Any], Instance]
) -> None:
    """Let instances of a class be stored, without pickle.

    They come back from `tk.load` and a restore in each process that has made this call. A checkpoint names the class,
    but never causes an import. So another process gets the plain data, and its restore lists the path in `inexact`.

    A restore puts a new instance in the dict or list that held the old one, so read it from there. To have instances
    restored in place instead, give the class `state_dict` and `load_state_dict`. It then needs no registration.

    Args:
        cls: The class. Each subclass needs a call of its own. A later call for the same class replaces this one.
        to_state: Gives the data of an instance: plain values, tensors, or anything else that a state can hold.
        from_state: Makes an instance from that data.

    Raises:
        TypeError: `cls` is no class, or a function cannot be called.
        ValueError: `cls` is a built-in container or scalar, a tensor, a module or an optimizer.

    Examples:
        >>> from fractions import Fraction
        >>> tk.register_type(Fraction, lambda f: f.as_integer_ratio(), lambda pair: Fraction(*pair))
        >>> tk.save({"ratio": Fraction(1, 3)}, "checkpoint")
        >>> tk.load("checkpoint")["ratio"]
        Fraction(1, 3)
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not {cls!r}")
    if not callable(to_state) or not callable(from_state):
        raise TypeError(f"to_state and from_state are functions, not {to_state!r} and {from_state!r}")
    if values.is_built_in(cls) or cls is np.ndarray or issubclass(cls, (*_IN_PLACE, np.generic)):
        raise ValueError(f"{cls.__name__} has a way of its own to be stored, and cannot be registered.")
    typed.register(cls, typed.Registration(to_state, from_state))
