"""Each way to spoil an exact script is found, and is the only cause that is named."""

from pathlib import Path

import pytest

from tests.check.scripts import causes, check, printed, write

pytestmark = pytest.mark.usefixtures("forked")

RESTORE, SAVE = "step = ckpt.restore().step", "ckpt.maybe_save(step)"
UPDATE = "scaler.step(optim); scaler.update(); optim.zero_grad(); sched.step()"

# The changes, the first step that differs, and the cause.
OMISSIONS = {
    "a scheduler": ([('"sched": sched, ', "")], 10, ("scheduler", "sched")),
    "a scheduler whose turn is far off": (
        [('"sched": sched, ', ""), ("optim, 5,", "optim, 5000,")],
        None,
        ("scheduler", "sched"),
    ),
    "an optimizer": ([('"optim": optim, ', "")], 8, ("optimizer", "optim")),
    "the model": ([('"model": model, ', "")], 8, ("module", "model")),
    "a part of the model": ([('"model": model, ', '"model": model.layers[0], ')], 8, ("module", "model")),
    "an average of the weights": ([('"ema": ema, ', "")], None, ("module", "ema")),
    "a gradient scaler": ([('"scaler": scaler, ', "")], None, ("scaler", "scaler")),
    "a generator": ([('"noise": noise, ', "")], 8, ("generator", "noise")),
    "an object with a state": ([('"curriculum": curriculum, ', "")], 8, ("object", "curriculum")),
    "a wrapped loader": ([('"data": loader, ', "")], 8, ("loader", "loader")),
    "to wrap the loader": ([('"data": loader, ', ""), ("tk.resumable", "")], 8, ("loader", "loader")),
    "the global generators": ([("keep=2", "rng=False")], 8, ("rng", "torch")),
    "a counter": ([('state["seen"]', "seen"), (RESTORE, f"{RESTORE}; seen = 0")], 8, ("variable", "seen")),
    "a buffer": ([("torch.zeros(())", "torch.zeros(()), persistent=False")], 8, ("variable", "model.calls")),
    "the step": ([(RESTORE, "ckpt.restore(); step = 0")], 8, ("step",)),
    "to load a state": ([('self.level = state["level"]', "pass")], 8, ("unrestored", "curriculum")),
    "to seed before the restore": ([(RESTORE, f"{RESTORE}; torch.manual_seed(1)")], 8, ("draws", "torch")),
    "to go back to training mode": ([(SAVE, f"model.train(step < 3); {SAVE}")], 8, ("mode", "model")),
    "to wait for the step": ([(UPDATE, f"if step % 4 == 3: {UPDATE}")], 8, ("gradients",)),
    "to restore": ([(RESTORE, "step = 0"), ("keep=2", "start_over=True")], None, ("restore",)),
}


@pytest.mark.parametrize(("changes", "step", "cause"), OMISSIONS.values(), ids=OMISSIONS)
def test_it_names_what_a_script_forgot(changes, step, cause):
    write(*changes)
    result = check()
    assert (result["code"], result["verdict"], result["step"], causes(result)) == (1, "inexact", step, [cause]), result


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('"sched": sched.state_dict(), ', ("unrestored", "sched")),
        ("", ("scheduler", "sched")),
    ],
)
def test_it_knows_an_object_by_its_state_dict(lines, cause):
    load = 'saved = tk.load("last") if os.path.exists("last") else {"step": 0}; step = saved["step"]'
    load += '\n        if step: model.load_state_dict(saved["m"]); optim.load_state_dict(saved["o"])'
    save = f'tk.save({{"m": model.state_dict(), "o": optim.state_dict(), "step": step, {lines}}}, "last")'
    write(('"model": model, "optim": optim, "sched": sched, ', ""), (RESTORE, f"ckpt.restore(); {load}"))
    write((SAVE, f"{save}; {SAVE}"), script=Path("train.py").read_text())
    assert causes(check()) == [cause]


def test_the_report_has_the_step_the_paths_and_the_cause():
    write(('"sched": sched, ', ""))
    assert printed("--", "python", "train.py") == (
        1,
        "Not exact. After a stop at step 7, the run differs at step 10.\n"
        "  optim/param_groups/0/lr\n"
        "Likely cause: The scheduler `sched` (StepLR) is not in the state. Add it.\n",
    )


def test_the_report_has_what_the_restore_listed_as_inexact():
    write(("keep=2", 'codecs={"model/layers.0.weight": "float16"}'))
    code, output = printed("--", "python", "train.py")
    assert code == 1
    assert "The restore listed model/layers.0.weight as inexact: " in output
