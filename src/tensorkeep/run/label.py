"""A save's step, tag and metrics, checked and in the form that a manifest has them in."""

import math
import numbers
import operator
import reprlib
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.format.manifest import Label


def as_step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"A step is a whole number, not {reprlib.repr(step)}. A name goes in tag=.")
    if not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"A step is a whole number from 0 to 2**63 - 1, not {number}")
    return number


def label(step: Any, tag: Any, metrics: Any) -> Label:
    if tag is not None and not (isinstance(tag, str) and tag):
        raise ValueError(f'A tag is text, such as "warmup-end", not {reprlib.repr(tag)}')
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f'metrics is a dict such as {{"loss": 0.25}}, not {reprlib.repr(metrics)}')
    checked = {_text(name): _number(name, value) for name, value in (metrics or {}).items()}
    return Label(None if step is None else as_step(step), tag and _text(tag), checked)


def _text(text: Any) -> str:
    if not isinstance(text, str):
        raise UnsupportedError(f"The name of a metric is text, not {text!r}")
    try:
        return str.encode(text).decode()
    except UnicodeEncodeError:
        raise UnsupportedError(f"{text!r} is not valid Unicode, so it cannot be a tag or a metric's name.") from None


def _number(name: str, value: Any) -> int | float | str:
    # Tensors and NumPy scalars of one element.
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise UnsupportedError(f"The metric {name!r} is {value!r}, not a number. Put other values in the state.")
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    try:
        return float(value) if math.isfinite(value) else str(float(value))
    except OverflowError:
        raise UnsupportedError(f"The metric {name!r} is too large for a float. Put it in the state.") from None
