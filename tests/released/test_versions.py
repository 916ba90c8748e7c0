"""A run goes on under another Python and torch. `python -m tests.released.test_versions` stores this one's sample."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.released import samples
from tests.training import assert_same

FOLDER = Path(__file__).parent / "version-2"
# Torch changes the keys in their states from one version to the next.
RECIPES = {
    "AdamW": (partial(optim.AdamW, weight_decay=0.5), partial(lr.CosineAnnealingLR, T_max=9)),
    "Adam": (partial(optim.Adam, weight_decay=0.5), partial(lr.OneCycleLR, max_lr=0.2, total_steps=9)),
    "SGD": (partial(optim.SGD, momentum=0.5), partial(lr.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2)),
    "RMSprop": (optim.RMSprop, partial(lr.CosineAnnealingWarmRestarts, T_0=2)),
    "Adagrad": (optim.Adagrad, partial(lr.ReduceLROnPlateau, patience=1)),
    "NAdam": (optim.NAdam, partial(lr.LambdaLR, lr_lambda=lambda step: 0.9**step)),
    "RAdam": (optim.RAdam, partial(lr.MultiStepLR, milestones=[2, 5])),
    "Adafactor": (optim.Adafactor, lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.9)], [4])),
    "ASGD": (optim.ASGD, lambda o: lr.ChainedScheduler([lr.LinearLR(o), SWALR(o, 0.01)])),
    "Adamax": (optim.Adamax, lambda o: lr.ChainedScheduler([lr.StepLR(o, 2), lr.PolynomialLR(o), lr.ConstantLR(o)])),
}


def run():
    torch.manual_seed(0)
    state = {"data": tk.resumable(DataLoader(range(8), shuffle=True)), "scaler": torch.amp.GradScaler("cpu")}
    for name, (optimizer, scheduler) in RECIPES.items():
        model = nn.Linear(2, 1)
        made = optimizer(model.parameters(), lr=0.1)
        state[name] = {"model": model, "optim": made, "scheduler": scheduler(made)}
    return state


def step(state, batch):
    seen = {"batch": batch}
    for name in RECIPES:
        model, optimizer, scheduler = state[name].values()
        optimizer.zero_grad()
        model(batch * torch.rand(2) / 8).square().sum().backward()
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
        seen[name] = model.weight.detach().clone(), optimizer.param_groups[0]["lr"]
    return seen


@pytest.mark.parametrize("version", ["2.6", "2.10", "2.13"])
def test_a_run_of_another_version_resumes(version):
    calm = run()
    steps = [step(calm, batch) for batch in calm["data"]]
    resumed = run() | {"values": {}}
    with tk.Checkpointer(FOLDER / f"torch-{version}", resumed) as ckpt:
        assert ckpt.restore().step == 3
    assert_same(resumed["values"], samples.values())
    # Kernels may round otherwise.
    torch.testing.assert_close([step(resumed, batch) for batch in resumed["data"]], steps[3:])


if __name__ == "__main__":
    state = run() | {"values": samples.values()}
    with tk.Checkpointer(FOLDER / "torch-{}.{}".format(*torch.__version__.split(".")), state) as ckpt:
        for _, batch in zip(range(3), state["data"], strict=False):
            step(state, batch)
        ckpt.save(3)
