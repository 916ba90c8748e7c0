"""A root under any order of saves, prunes, damage and restores is what a model of the rules says.

The model is a list of what was saved. It shares no code with tensorkeep, which is driven through its public names.
"""

import contextlib
import io
import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tensorkeep as tk
from tensorkeep.cli import app
from tests.training import assert_same, flip, frozen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS = st.integers(0, 6)
TAGS = st.sampled_from(["a", "b"])
MODES = st.sampled_from(["min", "max"])
POLICIES = st.lists(
    st.tuples(st.just("last"), st.integers(1, 3))
    | st.tuples(st.just("best"), MODES, st.integers(1, 2))
    | st.tuples(st.just("multiple"), st.integers(2, 3)),
    min_size=1,
    max_size=2,
    unique_by=lambda policy: policy[0],
)
# Few values, so that there are ties.
LOSSES = st.sampled_from([1.0, 2.0, 3.0, math.nan, None])
# The step, the tag, the loss, whether a parameter is NaN, and whether the frozen weight has changed.
SAVES = st.lists(
    st.tuples(
        st.none() | STEPS,
        st.sampled_from([None] * 6 + ["a", "b"]),
        LOSSES,
        st.sampled_from([False, False, True]),
        st.sampled_from([False] * 5 + [True]),
    ),
    min_size=1,
    max_size=4,
)


@dataclass(eq=False)
class Saved:
    step: int
    tag: str | None
    loss: float | None
    has_nan: bool
    state: dict[str, Any]
    # Checkpoints that share the file of the frozen weight have one and the same object here.
    frozen_file: object
    is_damaged: bool = False
    # Damaged in a way that a listing shows.
    is_incomplete: bool = False


def ranked(saves, mode):
    """Best first. Of equals the earlier, and any without NaN in its parameters before any with."""
    scored = [saved for saved in saves if saved.loss is not None and not math.isnan(saved.loss)]
    return sorted(scored, key=lambda saved: (saved.has_nan, saved.loss if mode == "min" else -saved.loss))


def staying(saves, policies, known_damaged=()):
    """An incomplete checkpoint takes no place from a whole one, but is not deleted for being incomplete."""
    unfit = [saved for saved in saves if saved in known_damaged or saved.is_incomplete]
    kept = selected(saves, policies, known_damaged) + selected(saves, policies, unfit)
    return [saved for saved in saves if saved in kept]


def selected(saves, policies, known_damaged):
    """A checkpoint that is known to be damaged takes no place from a whole one."""
    whole = [saved for saved in saves if saved not in known_damaged]
    kept = saves[-1:] + whole[-1:] + [saved for saved in whole if not saved.has_nan][-1:]
    for policy in policies:
        match policy:
            case "last", count:
                kept += whole[-count:]
            case "best", mode, count:
                kept += ranked(whole, mode)[:count]
            case "multiple", steps:
                kept += [saved for saved in whole if saved.step % steps == 0]
    return [saved for saved in saves if saved.tag or saved in kept]


def as_policy(kind, *rest):
    return tk.Best("loss", *rest) if kind == "best" else {"last": tk.Last, "multiple": tk.MultipleOf}[kind](*rest)


def as_flag(kind, *rest):
    return {"last": "--keep={}", "best": "--best=loss:{}:{}", "multiple": "--multiple-of={}"}[kind].format(*rest)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return app(list(map(str, arguments)), standalone_mode=False) or 0


class Root(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.ckpt = None
        # The listed checkpoints in the order of their commits, and the steps of those whose manifest is damaged.
        self.saves, self.unreadable = [], set()
        self.draws = torch.Generator().manual_seed(0)

    def teardown(self):
        if self.ckpt:
            self.ckpt.close()
        shutil.rmtree(self.root)

    def folder(self, saved):
        return self.root / f"checkpoint_{saved.step}"

    def frozen_file(self, saved):
        return max(self.folder(saved).glob("*.safetensors"), key=lambda file: file.stat().st_size)

    def scramble(self, tensor):
        tensor.data.copy_(torch.rand(tensor.shape, generator=self.draws))

    @initialize(policies=POLICIES | st.none(), saves=SAVES)
    def begin(self, policies, saves):
        self.open(policies)
        self.train_and_save(saves)

    def open(self, policies):
        """As a new process would, with other values in everything."""
        model = torch.nn.ParameterDict({"w": torch.empty(5), "frozen": torch.empty(20_000)})
        model["frozen"].requires_grad_(False)
        for parameter in model.values():
            self.scramble(parameter)
        self.state = {"model": model, "optim": torch.optim.SGD([model["w"]], 0.1, momentum=0.9), "history": []}
        self.policies = policies
        self.start()
        self.restore_newest()

    def start(self, **options):
        keep = self.policies and [as_policy(*policy) for policy in self.policies]
        self.ckpt, self.known_damaged = tk.Checkpointer(self.root, self.state, keep=keep, **options), []

    @rule(policies=POLICIES | st.none())
    def reopen(self, policies):
        self.ckpt.close()
        self.open(policies)

    def train(self, nan, thaw):
        weight = self.state["model"]["w"]
        self.scramble(weight)
        weight.grad = torch.rand(5, generator=self.draws)
        self.state["optim"].step()
        weight.grad = None
        self.state["history"].append(torch.rand(()).item())
        if nan:
            weight.data[3] = math.nan
        if thaw:
            self.scramble(self.state["model"]["frozen"])

    def snapshot(self):
        return frozen(self.state) | {"rng": torch.get_rng_state()}

    @rule(saves=SAVES)
    def train_and_save(self, saves):
        for step, tag, loss, nan, thaw in saves:
            self.train(nan, thaw)
            self.save(step, tag, loss, nan)

    def save(self, step, tag, loss, nan):
        state = self.snapshot()
        made = self.ckpt.save(step, tag=tag, metrics=None if loss is None else {"loss": loss}).result()
        if step is None:
            step = max([saved.step for saved in self.saves] + list(self.unreadable), default=-1) + 1
        assert made.step == step
        tag = tag or next((saved.tag for saved in self.saves if saved.step == step), None)
        loss = next((saved.loss for saved in self.saves if saved.step == step), None) if loss is None else loss
        new = Saved(step, tag, loss, nan, state, object())
        # Sharing is promised while the file is sound and the weight is the same. Where else it happens is left open.
        last = self.saves[-1] if self.saves else None
        others = [saved for saved in self.saves if saved.step != step]
        self.saves = staying([*others, new], self.policies, self.known_damaged) if self.policies else [*others, new]
        self.unreadable.discard(step)
        self.the_root_holds_what_the_model_does()
        assert_same(made["model/frozen"], state["model"]["frozen"])
        for saved in self.saves[:-1]:
            if self.frozen_file(saved).samefile(self.frozen_file(new)):
                new.frozen_file = saved.frozen_file
        if last in self.saves and not last.is_damaged:
            is_unchanged = torch.equal(last.state["model"]["frozen"], state["model"]["frozen"])
            assert (new.frozen_file is last.frozen_file) == is_unchanged

    @precondition(lambda self: self.saves)
    @rule(policies=POLICIES, is_dry=st.sampled_from([False, False, False, True]))
    def prune_by_command(self, policies, is_dry):
        policies = [policy for policy in policies if policy[0] != "best" or ranked(self.saves, "min")] or [("last", 1)]
        self.ckpt.close()
        assert command("prune", self.root, *(as_flag(*policy) for policy in policies), *["--dry-run"] * is_dry) == 0
        if not is_dry:
            # To the command, an incomplete one may be still arriving.
            self.saves = [s for s in self.saves if s.is_incomplete or s in staying(self.saves, policies)]
        self.open(self.policies)

    @precondition(lambda self: any(not saved.is_damaged for saved in self.saves))
    @rule(
        age=st.sampled_from([0, 0, 1, 2]),
        what=st.sampled_from(["frozen", "trained", "index", "manifest"]),
        how=st.sampled_from(["flip", "cut", "delete"]),
        is_noticed=st.sampled_from([True, False]),
        goes_on=st.sampled_from([True, True, False]),
    )
    def suffer_damage(self, age, what, how, is_noticed, goes_on):
        self.damage(age, what, how)
        # A running writer does not read again the manifests that it knows. A restore does.
        if is_noticed or what == "manifest":
            self.restore_newest()
        if goes_on:
            self.train_and_save([(None, None, 2.0, False, False)])

    def damage(self, age, what, how):
        victim = [saved for saved in self.saves if not saved.is_damaged][: -age - 2 : -1][-1]
        folder, shared = self.folder(victim), self.frozen_file(victim)
        (file,) = {
            "trained": set(folder.glob("*.safetensors")) - {shared},
            "frozen": [shared],
            "index": folder.glob("*.index"),
            "manifest": [folder / "manifest.json"],
        }[what]
        if how == "flip":
            flip(file)
        # The frozen weight's file is told by its size, so it is cut and not deleted.
        elif how == "cut" or what == "frozen":
            file.write_bytes(file.read_bytes()[:-1])
        else:
            file.unlink()
        for saved in self.saves:
            if saved is victim or (what == "frozen" and saved.frozen_file is victim.frozen_file):
                saved.is_damaged, saved.is_incomplete = True, saved.is_incomplete or how != "flip"
        if (what, how) == ("manifest", "delete"):
            shutil.rmtree(folder)
        else:
            assert command("verify", folder) == 1
        if what == "manifest":
            self.saves.remove(victim)
            self.unreadable |= {victim.step} if folder.exists() else set()

    def expect(self, which, outcome):
        """`outcome` is a checkpoint, an error, or `None` for a fresh start."""
        self.train(nan=False, thaw=False)
        if isinstance(outcome, type):
            with pytest.raises(outcome):
                self.ckpt.restore(which)
            return
        restored = self.ckpt.restore(which)
        assert (bool(restored), restored.step) == ((True, outcome.step) if outcome else (False, 0))
        if outcome:
            assert_same(self.snapshot(), outcome.state)

    @rule()
    def restore_newest(self):
        whole = [saved for saved in self.saves if not saved.is_damaged]
        good = [saved for saved in whole if not saved.has_nan] or whole
        if not good and (self.saves or self.unreadable):
            self.expect(None, tk.CorruptError)
            self.ckpt.close()
            self.start(start_over=True)
            return
        self.expect(None, good[-1] if good else None)
        if good:
            # It has tried those that it would rather have had.
            order = sorted(self.saves, key=lambda saved: not saved.has_nan)
            self.known_damaged += order[order.index(good[-1]) + 1 :]

    def expect_named(self, which, found, is_in_doubt):
        """One that is asked for by name is never swapped for another."""
        if is_in_doubt or (found and found.is_damaged):
            self.expect(which, tk.CorruptError)
        else:
            self.expect(which, found or tk.NotFoundError)

    @rule(step=STEPS)
    def restore_step(self, step):
        self.expect_named(step, next((s for s in self.saves if s.step == step), None), step in self.unreadable)

    @precondition(lambda self: any(saved.tag for saved in self.saves))
    @rule(tag=TAGS)
    def restore_tag(self, tag):
        found = next((saved for saved in reversed(self.saves) if saved.tag == tag), None)
        self.expect_named(tag, found, any(not found or step > found.step for step in self.unreadable))

    @precondition(lambda self: self.saves)
    @rule(mode=MODES)
    def restore_best(self, mode):
        self.expect_named(tk.Best("loss", mode), next(iter(ranked(self.saves, mode)), None), bool(self.unreadable))

    @precondition(lambda self: any(not saved.is_damaged for saved in self.saves[:-1]))
    @rule(loss=LOSSES)
    def roll_back_and_go_on(self, loss):
        oldest = next(saved for saved in self.saves if not saved.is_damaged)
        self.expect(oldest.step, oldest)
        self.train(nan=False, thaw=False)
        self.save(oldest.step + 1, None, loss, nan=False)

    @invariant()
    def the_root_holds_what_the_model_does(self):
        listed = [(found.step, found.tag, repr(found.metrics.get("loss"))) for found in tk.checkpoints(self.root)]
        assert listed == [(saved.step, saved.tag, repr(saved.loss)) for saved in self.saves]
        committed = {int(file.parent.name.removeprefix("checkpoint_")) for file in self.root.glob("*/manifest.json")}
        assert committed == {saved.step for saved in self.saves} | self.unreadable


Root.TestCase.settings = settings(
    max_examples=70,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # Shrinking a failure replays thousands of saves.
    phases=[Phase.generate],
)
TestRoot = Root.TestCase
