"""Live states to restore into. Each is small, so that a mutation has a fair chance to hit any one field."""

import dataclasses
import enum
import random
from collections import Counter, deque, namedtuple
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import tensorkeep as tk
from fuzz.seeds import ramp
from tests.state.subclasses import scaled

State = dict[str, Any]

Phase = enum.Enum("Phase", "WARM MAIN")
Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase

    def __post_init__(self) -> None:
        self.seen = ramp(2)


def use(state: State) -> None:
    """Go on as a script would."""
    if "optim" in state:
        state["model"](ramp(2, 3)).sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()
    if "sched" in state:
        state["sched"].step()
    if "loader" in state:
        next(iter(state["loader"]))
    for generator in state.get("generators", ()):
        torch.rand(1, generator=generator) if isinstance(generator, torch.Generator) else generator.random()


def fused() -> State:
    """A fused step trusts the sizes of its moments."""
    model = nn.Linear(3, 40)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}


def scheduled() -> State:
    model = nn.Linear(3, 2)
    optim = torch.optim.SGD([{"params": [p]} for p in model.parameters()], momentum=0.9)
    inner = [lr_scheduler.LambdaLR(optim, lambda step: 1 / (step + 1)), lr_scheduler.MultiStepLR(optim, [3])]
    return {"model": model, "optim": optim, "sched": lr_scheduler.SequentialLR(optim, inner, [2])}


def modules() -> State:
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    return {"tied": tied, "norm": nn.BatchNorm1d(2)}


def tensors() -> State:
    base, array = ramp(3, 3), np.arange(4.0)
    return {"views": [base, base[1:], base.T, array, array[::2]], "sparse": base.to_sparse(), "subclass": scaled(0)}


def records() -> State:
    tk.register_type(Fraction, Fraction.as_integer_ratio, lambda _: Fraction(1, 3))
    return {
        "progress": Progress(1, Phase.MAIN),
        "namespace": SimpleNamespace(pair=Pair(1, ramp(2)), members={Phase.WARM}),
        "ratio": Fraction(1, 3),
        "config": tk.Config({"lr": 0.1, "sizes": [1, ramp(2)]}),
    }


def containers() -> State:
    shared = {"loss": 0.5}
    return {"best": shared, "last": shared, "recent": deque([ramp(2)], 2), "counts": Counter("ab"), "later": None}


def generators() -> State:
    return {"generators": [torch.Generator(), random.Random(0), np.random.default_rng(0)]}


def loader() -> State:
    return {"loader": tk.resumable(DataLoader(range(10), batch_size=2, shuffle=True))}  # type: ignore[arg-type]


STATES = {make.__name__: make for make in (fused, scheduled, modules, tensors, records, containers, generators, loader)}
