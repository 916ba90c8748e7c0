"""The warning for a metric that `maybe_save` drops though `Best` would have kept it."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorkeep.format.manifest import Label
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.history import Record
from tensorkeep.run.keep import Best, Policy
from tensorkeep.runtime import log


class DroppedMetrics:
    """Looks at the metrics of the calls that do not save, until it has warned. The training thread uses it."""

    def __init__(self, rules: Sequence[Policy] | None, known: Callable[[], Sequence[Record]], ranks: Ranks) -> None:
        self._rules = [rule for rule in rules or () if isinstance(rule, Best)]
        self._known, self._ranks, self._last = known, ranks, Label()
        # For each rule: its sign, and the scores that it keeps, of which the lowest and best is first.
        self._kept: list[tuple[Best, int, list[float]]] | None = None

    def restart(self, last: Label | None = None) -> None:
        """After a restore, or at a save, whose checkpoint counts before it is committed."""
        self._last, self._kept = last or Label(), None

    def check(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._kept is None:
            self._kept = [self._rank(rule) for rule in self._rules]
        for rule, sign, scores in self._kept:
            if not isinstance(metrics, dict | Mapping) or (value := metrics.get(rule.metric)) is None:
                continue
            if (number := _at_hand(value)) is None:
                return self._warn(step, rule, f"{rule.metric}, which {rule} may have kept")
            # The worst infinity is what scripts pass until their first validation.
            if math.isnan(score := sign * number) or score == math.inf or score in scores:
                continue
            if len(scores) < rule.n or score < scores[-1]:
                return self._warn(step, rule, f"{rule.metric}={number:g}, which {rule} would have kept")

    def _rank(self, rule: Best) -> tuple[Best, int, list[float]]:
        healthy = [record for record in self._known() if not record.manifest.nan]
        values = [float(record.manifest.metrics[rule.metric]) for record in rule.select(healthy)]
        if not math.isnan(last := float(self._last.metrics.get(rule.metric, "nan"))) and last not in values:
            values.append(last)
        sign = 1 if rule.mode == "min" else -1
        return rule, sign, sorted(sign * value for value in values)[: rule.n]

    def _warn(self, step: int, rule: Best, what: str) -> None:
        self._rules, self._kept = [], None
        # Only the leader knows the root, and only its metrics are stored.
        if self._ranks.rank == 0:
            log.warn(
                f"No save was due at step {step}, so maybe_save() has dropped {what}. Call "
                f"save(step, metrics=...) whenever you have a new {rule.metric}, and maybe_save(step) at other steps."
            )


def _at_hand(value: Any) -> float | None:
    """`None` where reading it would wait for a device or for other ranks. NaN for what is no number."""
    if isinstance(value, float):
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        value = value.item() if value.numel() == 1 else None
    elif isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    try:
        return float(value) if isinstance(value, float | numbers.Real) else math.nan
    except OverflowError:
        return math.nan
