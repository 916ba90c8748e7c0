"""Which checkpoints stay."""

import math
import operator
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Protocol, runtime_checkable

from tensorkeep.run.history import Key, Record

_RENAMED = re.compile(r"checkpoint_0[0-9]")


@runtime_checkable
class Policy(Protocol):
    """A value that says which checkpoints to keep. A checkpoint stays if any policy selects it."""

    def select(self, history: Sequence[Record]) -> Sequence[Record]:
        """Those of `history`, which is oldest first, to keep. Leaving others out of it must not deselect one."""


def positive(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{what} must be a whole number of 1 or more, not {value!r}")
    return operator.index(value)


@dataclass(frozen=True)
class Last:
    """Keep the `n` most recently committed checkpoints. `keep=3` is short for `keep=tk.Last(3)`.

    The order is that of the commits, not of the steps.

    Args:
        n: How many to keep.

    Raises:
        ValueError: `n` is not a whole number of 1 or more.

    Examples:
        >>> ckpt = tk.Checkpointer("runs/a", state, keep=[tk.Last(3), tk.MultipleOf(10_000)])
    """

    n: int

    def __post_init__(self) -> None:
        positive(self.n, "The number of checkpoints to keep")

    def select(self, history: Sequence[Record]) -> Sequence[Record]:
        return history[-self.n :]


@dataclass(frozen=True)
class Best:
    """Keep the `n` checkpoints with the best value of a metric. Passed as `which`, it picks the best one.

    Of equals, the earlier wins. A checkpoint whose metric is missing or NaN is never selected, and one with NaN in
    its parameters ranks below all that have none.

    Args:
        metric: A name in the `metrics` that are passed to `save`.
        mode: `"min"` if lower is better, `"max"` if higher is.
        n: How many to keep.

    Raises:
        ValueError: `metric` is not text, `mode` is neither of the two, or `n` is not a whole number of 1 or more.

    Examples:
        >>> with tk.Checkpointer("runs/a", state, keep=[1, tk.Best("val_loss", "min")]) as ckpt:
        ...     ckpt.save(100, metrics={"val_loss": 0.25})
        ...     ckpt.restore(tk.Best("val_loss", "min"))
    """

    metric: str
    mode: Literal["min", "max"]
    n: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise ValueError(f'The metric of Best is a name, such as "val_loss", not {self.metric!r}')
        if self.mode not in ("min", "max"):
            raise ValueError(f'The mode of Best is "min" or "max", not {self.mode!r}')
        positive(self.n, "The number of best checkpoints")

    def select(self, history: Sequence[Record]) -> Sequence[Record]:
        sign = 1 if self.mode == "min" else -1
        scored = [(sign * float(r.manifest.metrics.get(self.metric, "nan")), r) for r in history]
        known = [item for item in scored if not math.isnan(item[0])]
        # A metric may date from just before the step that put NaN into the parameters.
        ranked = sorted(known, key=lambda item: (item[1].manifest.nan, item[0]))
        return [record for _, record in ranked[: self.n]]


@dataclass(frozen=True)
class MultipleOf:
    """Keep the checkpoints whose step is a multiple of `steps`. This does not cause a save at those steps.

    Args:
        steps: The interval. Step 0 is a multiple of any.

    Raises:
        ValueError: `steps` is not a whole number of 1 or more.

    Examples:
        >>> ckpt = tk.Checkpointer("runs/a", state, every=500, keep=[2, tk.MultipleOf(10_000)])
    """

    steps: int

    def __post_init__(self) -> None:
        positive(self.steps, "The steps of MultipleOf")

    def select(self, history: Sequence[Record]) -> Sequence[Record]:
        return [r for r in history if r.manifest.step is not None and r.manifest.step % self.steps == 0]


Keep = int | Policy | Iterable[int | Policy] | None


def policies(keep: Keep) -> list[Policy] | None:
    """`keep` as a list of policies; `None` for keeping everything."""
    if keep is None:
        return None
    items = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if not items:
        raise ValueError("keep is empty. Pass None to keep every checkpoint, or 1 for the newest alone.")
    return [_policy(item) for item in items]


def _policy(item: object) -> Policy:
    # A policy's class has a `select` too, and so has a count that is a tensor.
    if isinstance(item, Policy) and not isinstance(item, type) and not hasattr(item, "__index__"):
        return item
    return Last(positive(item, "keep"))


def lasting(history: Sequence[Record], rules: Sequence[Policy] | None, rejected: Container[Key]) -> Sequence[Record]:
    """What stays whatever is saved later: the tagged, the renamed and multiples, or all without rules."""
    if rules is None:
        return history
    selected = (record for rule in rules if isinstance(rule, MultipleOf) for record in rule.select(history))
    named = [r for r in history if r.manifest.tag is not None or _RENAMED.match(r.folder or "")]
    return named + [r for r in selected if r.key not in rejected]


def ranked(history: Sequence[Record], rules: Sequence[Policy] | None, rejected: Container[Key]) -> list[Record]:
    """What stays until another outranks it: the last and the best, then the newest without NaN, and the newest.

    Those in `rejected` are damaged, and must not take the place of a whole checkpoint.
    """
    whole = [record for record in history if record.key not in rejected] if rejected else history
    healthy = islice((record for record in reversed(whole) if not record.manifest.nan), 1)
    selected = [record for rule in rules or () if not isinstance(rule, MultipleOf) for record in rule.select(whole)]
    return list({record.folder: record for record in (*selected, *healthy, *whole[-1:], *history[-1:])}.values())


def expired(history: Sequence[Record], rules: Sequence[Policy] | None, rejected: Container[Key] = ()) -> list[Record]:
    """What no policy keeps. The newest, the newest without NaN, and tagged checkpoints always stay."""
    kept = {record.folder for record in (*lasting(history, rules, rejected), *ranked(history, rules, rejected))}
    return [record for record in history if record.folder not in kept]
