"""Training goes on as soon as `save` returns, and none of it may reach the checkpoint. The peers' saves block."""

import itertools
from dataclasses import dataclass
from typing import Literal

import torch

import tensorkeep as tk
from torture.harness.contenders import Contender, Tensorkeep
from torture.harness.rows import Plan, Row
from torture.harness.state import State
from torture.patient import Training, treat

_TRIALS = 100


@dataclass(frozen=True)
class Race:
    # With a limit the copy waits for the disk, so that a step which did not wait is sure to overtake it.
    staging_limit: int | None
    overlap: Literal["optimizer", "all"]

    def __call__(self, training: Training) -> None:
        state = State()
        with tk.Checkpointer(training.root, state.entries(), keep=1, **vars(self)) as checkpointer:
            checkpointer.restore()
            step = training.advance(state)
            # A fused step leaves no trace in a tensor's version, so the fence is the only safeguard.
            state.optimizer.param_groups[0]["fused"] = True
            for parameter in state.optimizer.param_groups[0]["params"]:
                parameter.grad = torch.ones_like(parameter)
            saving = checkpointer.save(step)
            while not saving.done():
                state.optimizer.step()
        training.acknowledged = step


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    if Tensorkeep not in contenders:
        return []
    races = [Race(limit, overlap) for limit in (1 << 20, None) for overlap in ("optimizer", "all")]
    trials = treat(plan, Tensorkeep, itertools.islice(itertools.cycle(races), max(plan.count(_TRIALS), len(races))))
    return [Row.of("optimizer steps while a save is in flight", Tensorkeep.name, trials)]
