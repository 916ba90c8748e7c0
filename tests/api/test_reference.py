"""`help()` is enough to use the library, and warnings lead to the line that caused them."""

import doctest
import inspect
import re
from functools import wraps

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.released.test_names import MODULES
from tests.roots import weights

# Users do not call the first four, and DCP's deprecated calls have DCP's arguments.
NO_ARGUMENTS = {"Checkpoint", "MPFuture", "CompressionType", "float", "load_state_dict", "save_state_dict"}
NO_EXAMPLE = {"float", "load_state_dict", "save_state_dict"}


def with_methods(thing):
    members = vars(thing).items() if inspect.isclass(thing) else ()
    return [thing, *(member for key, member in members if re.match("(?!_|select)", key) and inspect.isfunction(member))]


@pytest.mark.parametrize("name", [f"tensorkeep{suffix}" for suffix in MODULES])
def test_every_public_docstring_has_each_argument_and_an_example(name):
    module = pytest.importorskip(name)
    for thing in (getattr(module, key) for key in module.__all__):
        assert thing.__doc__, thing
        if inspect.isclass(thing) and issubclass(thing, BaseException):
            continue
        assert "Examples:" in thing.__doc__ or thing.__name__ in NO_EXAMPLE, thing
        for part in with_methods(thing):
            arguments = set() if part.__qualname__ in NO_ARGUMENTS else set(inspect.signature(part).parameters)
            assert arguments <= {"self", *re.findall(r"^ +\**(\w+): ", part.__doc__, re.MULTILINE)}, part


@pytest.mark.parametrize("name", tk.__all__)
@pytest.mark.filterwarnings("ignore")
def test_the_examples_run(name, tmp_path, monkeypatch):
    follow = tk.follow
    monkeypatch.setattr(tk, "follow", wraps(follow)(lambda root, timeout: follow(root, timeout=0.01)))
    for number, part in enumerate(with_methods(getattr(tk, name))):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        model = nn.ModuleDict({"head": nn.Linear(2, 2)})
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
        names = {"tk": tk, "torch": torch, "DataLoader": DataLoader, "dataset": range(4), "train_step": lambda *_: None}
        names |= state | {"state": state, "ema": nn.Linear(2, 2), "step": 2, "steps": 3, "evaluate": repr}
        tk.save(state, "final")
        for root in ("runs/gpt2", "runs/live"):
            with tk.Checkpointer(root, dict(state)) as ckpt:
                ckpt.save(1, metrics={"val_loss": 0.5})
        with tk.Checkpointer("runs/live", state, every=1, start_over=True) as names["ckpt"]:
            for example in doctest.DocTestParser().get_examples(part.__doc__):
                exec(example.source, names)


def test_a_warning_points_at_the_callers_line_also_from_the_background(root):
    with tk.Checkpointer(root, weights("nan")) as ckpt, pytest.warns(tk.CheckpointWarning) as caught:
        line = inspect.currentframe().f_lineno
        ckpt.maybe_save(1)
        ckpt.save(1)
        ckpt.restore()
    assert [(warning.filename, warning.lineno - line) for warning in caught] == [(__file__, n) for n in (1, 2, 3)]
