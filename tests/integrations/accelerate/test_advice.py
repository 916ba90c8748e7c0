"""Each test provokes a message, does as it says, and checks the values."""

import pytest
from torch import nn

import tensorkeep as tk
from tensorkeep.integrations.accelerate import Accelerator
from tests.integrations.accelerate.script import SKIPS, Counter, Script, save_each_step
from tests.training import assert_same, frozen

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


@pytest.mark.parametrize("resumes", [False, True])
def test_a_project_with_checkpoints_is_resumed_or_counted_on(root, resumes):
    with pytest.raises(tk.NotFoundError, match=r"Call load_state\(\) only to resume"):
        Script(root).accelerator.load_state()
    (old := Script(root).train(1)).accelerator.save_state()
    with pytest.raises(ValueError, match=r"Call load_state\(\) to go on .* ProjectConfiguration\(iteration=1\)"):
        Script(root, seed=1).accelerator.save_state()
    new = Script(root, seed=1, project={} if resumes else {"iteration": 1})
    if resumes:
        new.accelerator.load_state()
    new.accelerator.save_state()
    for number, script in enumerate([old, old if resumes else new]):
        assert_same(tk.load(root / f"checkpoints/checkpoint_{number}")["model"], script.values()["model"])


def test_a_save_once_gradients_are_synced_resumes_exactly(root):
    old, new = Script(gradient_accumulation_steps=2).train(1), Script(seed=1, gradient_accumulation_steps=2)
    with pytest.warns(tk.CheckpointWarning, match="save when `sync_gradients` is true"):
        old.accelerator.save_state(root)
    assert old.train(2).accelerator.sync_gradients
    old.accelerator.save_state(root)
    new.accelerator.load_state(root)
    assert_same(new.values(), old.values())


def test_an_object_with_both_methods_is_registered_and_loaded(root):
    old, new = Script().train(1), Script(seed=1)
    with pytest.raises(ValueError, match="needs `state_dict` and `load_state_dict`"):
        old.accelerator.register_for_checkpointing(vars(old.counter))
    for script in (old, new):
        script.accelerator.register_for_checkpointing(script.counter)
    old.accelerator.save_state(root)
    new.accelerator.load_state(root)
    assert new.counter.steps == old.counter.steps == 1


def test_the_same_registered_objects_load(root):
    old, new, extra = Script().train(1), Script(seed=1), Counter()
    old.accelerator.register_for_checkpointing(old.counter)
    old.accelerator.save_state(root)
    with pytest.raises(RuntimeError, match="Pass the same objects to register_for_checkpointing"):
        new.accelerator.load_state(root)
    new.accelerator.register_for_checkpointing(extra)
    new.accelerator.load_state(root)
    assert_same((new.values(), extra.steps), (old.values(), 1))


def test_restore_reads_what_save_state_has_not_written(root):
    tk.save(old := {"model": Script().model}, root)
    with pytest.raises(tk.MismatchError, match=r"Read it with tk.restore\(\)"):
        (new := Script(seed=1)).accelerator.load_state(root)
    tk.restore({"model": new.model}, root)
    assert_same(frozen({"model": new.model}), frozen(old))


def test_restore_takes_the_skip_that_load_state_lacks(root):
    (old := Script()).accelerator.save_state(root)
    new = Script(seed=1)
    for parameter, wider in zip(new.model[2].parameters(), nn.Linear(8, 3).parameters(), strict=True):
        parameter.data = wider.data
    with pytest.raises(tk.MismatchError, match=r'(?s)skip="model/2.\*".*skip and rename are for tk.restore'):
        new.accelerator.load_state(root)
    tk.restore({"model": new.model}, root, skip="model/2.*")
    assert_same(new.model[0].state_dict(), old.model[0].state_dict())


@pytest.mark.parametrize("skip", ["plain", "method"])
def test_a_loop_that_skipped_twice_goes_on_exactly_without_its_continue(root, skip):
    whole, new = Script().train(4, save_each_step(root)), Script(seed=1)
    new.accelerator.load_state(root / "2")
    with pytest.warns(tk.CheckpointWarning, match=r"Remove that, or use skip_first_batches\(\)"):
        for _ in new.loader:
            continue
    new.accelerator.load_state(root / "2")
    assert_same(new.train(4, first=SKIPS[skip](new, 2)).values(), whole.values())


def test_a_load_before_prepare_warns_and_one_after_it_loads(root):
    (old := Script().train(1)).accelerator.save_state(root)
    (early := Accelerator(cpu=True)).register_for_checkpointing(Counter())
    with pytest.warns(tk.CheckpointWarning, match=r"model, optimizer.* loaders .* Call load_state\(\) after prepare"):
        early.load_state(root)
    (new := Script(seed=1)).accelerator.load_state(root)
    assert_same(new.values(), old.values())
