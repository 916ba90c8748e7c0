import gc
from itertools import chain

import accelerate
import pytest
import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.integrations.accelerate.script import SKIPS, Noisy, Script, save_each_step
from tests.training import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tensorkeep")

SET_UPS = {
    "shuffled": {},
    "own generator": {"data": "generator"},
    "batch sampler": {"data": "batch sampler", "length": 17},
    "iterable": {"data": "stream"},
    "iterable, not dispatched": {"data": "stream", "loading": {"dispatch_batches": False}},
    "dispatched": {"loading": {"dispatch_batches": True}},
    "seedable": {"loading": {"use_seedable_sampler": True}},
    "stateful": {"loading": {"use_stateful_dataloader": True}},
    "workers": {"data": "workers"},
    "persistent": {"data": "persistent"},
}


def resumed(folder, **options):
    script = Script(seed=1, **options)
    script.accelerator.load_state(folder)
    return script


@pytest.mark.parametrize("name", [name for name in SET_UPS if name != "stateful"])
def test_training_has_the_bits_that_it_has_under_accelerate(name):
    theirs = Script(kind=accelerate.Accelerator, **SET_UPS[name]).train(9)
    assert_same(Script(**SET_UPS[name]).train(9).values(), theirs.values())


@pytest.mark.parametrize("name", SET_UPS)
def test_a_stop_at_any_step_resumes_bit_for_bit_with_or_without_skipping(root, name):
    options = SET_UPS[name]
    whole = Script(**options).train(10, save_each_step(root))
    # Four steps an epoch: a stop on its first batch, on its last, and in between.
    stops = [(4, "plain"), (6, "function"), (1, "plain"), (3, "method"), (7, "plain"), (8, "method")]
    for stop, style in stops[:2] if name in ("workers", "persistent") else stops:
        script = resumed(root / str(stop), **options)
        script.train(10, first=SKIPS[style](script, stop % 4))
        assert script.seen == whole.seen[stop:], (stop, style)
        assert_same(script.values(), whole.values())


def test_a_resume_loads_no_skipped_sample_and_a_second_one_is_exact_too(root):
    whole = Script(length=40).train(12, save_each_step(root / "first"))
    second = resumed(root / "first/5", length=40)
    second.accelerator.save_state(root / "at once")
    second.train(7, save_each_step(root / "second"), first=SKIPS["method"](second, 5))
    assert set(second.loader.dataset.loaded).isdisjoint(chain(*whole.seen[:5]))
    for folder in (root / "at once", root / "second/7"):
        assert_same(resumed(folder, length=40).train(12).values(), whole.values())


def test_the_last_batch_of_an_accumulated_epoch_is_still_known_after_a_resume(root):
    options = {"length": 20, "gradient_accumulation_steps": 2}
    with pytest.warns(UserWarning, match="half accumulated"):
        whole = Script(**options).train(10, save_each_step(root))
    for stop in (2, 4, 5, 7):
        assert_same(resumed(root / str(stop), **options).train(10).values(), whole.values())


@pytest.mark.parametrize("count", [1, 3])
def test_a_script_that_skips_another_number_gets_the_saved_epoch_from_there(root, count):
    whole = Script().train(4, save_each_step(root))
    script = resumed(root / "2")
    rest = script.accelerator.skip_first_batches(script.loader, count)
    assert [batch["index"].tolist() for batch in rest] == whole.seen[count:]
    assert len(list(script.loader)) == 4


def test_after_the_last_batch_a_script_that_names_that_epoch_gets_nothing_more(root):
    whole = Script().train(8, save_each_step(root))
    by_skipping, by_epoch = resumed(root / "4"), resumed(root / "4")
    by_epoch.loader.set_epoch(0)
    assert list(by_epoch.loader) == []
    assert_same(by_epoch.train(8).values(), whole.values())
    by_skipping.accelerator.load_state(root / "4")
    assert list(by_skipping.accelerator.skip_first_batches(by_skipping.loader, 4)) == []
    assert_same(by_skipping.train(8).values(), whole.values())


def test_a_script_that_cuts_epochs_short_goes_on_with_the_epoch_that_it_sets(root):
    def epoch(script, number):
        script.loader.set_epoch(number)
        return script.train(2 * number + 2)

    whole = epoch(Script(), 0)
    whole.accelerator.save_state(root)
    wanted = epoch(whole, 1).values()
    assert_same(epoch(resumed(root), 1).values(), wanted)


def test_a_save_in_a_pass_that_skips_without_a_load_resumes_bit_for_bit(root):
    whole = Script(length=24)
    whole.train(7, save_each_step(root), first=SKIPS["function"](whole, 2))
    assert len(whole.seen[3]) == 4 and len(set(chain(*whole.seen[:4]))) == 16
    for stop in (1, 4):
        assert_same(resumed(root / str(stop), length=24).train(7).values(), whole.values())


def test_an_evaluation_that_stops_early_starts_from_its_beginning_after_a_resume(root):
    def run(script, until, then=None):
        held_out, firsts = script.accelerator.prepare(DataLoader(Noisy(8), batch_size=2)), []

        def evaluate(_):
            firsts.append(next(iter(held_out))["x"])
            if then:
                then(script)

        if not then:
            script.accelerator.load_state(root / "2")
        return script.train(until, evaluate).values(), firsts[-3:]

    wanted = run(Script(), 5, save_each_step(root))
    assert_same(run(Script(seed=1), 5), wanted)


@pytest.mark.parametrize("name", ["shuffled", "own generator", "iterable", "dispatched", "seedable"])
def test_a_look_at_the_first_batch_after_a_load_does_not_use_up_the_position(root, name):
    whole = Script(**SET_UPS[name]).train(7, save_each_step(root))
    for stop, style in [(2, "plain"), (1, "function"), (4, "plain")]:
        script = resumed(root / str(stop), **SET_UPS[name])
        for _ in range(2):
            next(iter(script.loader))
        script.train(7, first=SKIPS[style](script, stop % 4))
        assert script.seen == whole.seen[stop:], (stop, style)
        assert_same(script.values(), whole.values())


def test_a_load_inside_the_loop_rewinds_the_loop(root):
    whole, script = Script(length=24).train(6, save_each_step(root)), Script(length=24)
    for batch in script.loader:
        script.step(batch)
        if len(script.seen) == 4:
            script.accelerator.load_state(root / "2")
    assert script.seen == whole.seen[:4] + whole.seen[2:]
    assert_same(script.values(), whole.values())
    assert script.loader not in script.accelerator.gradient_state.dataloader_references


def test_another_batch_size_covers_the_rest_of_the_epoch_once(root):
    first = Script(length=20).train(2)
    first.accelerator.save_state(root)
    second = resumed(root, length=20, batch_size=5)
    second.accelerator.save_state(root)
    rest = second.train(5).seen
    assert_same(resumed(root, length=20, batch_size=5).train(5).values(), second.values())
    assert list(map(len, rest)) == [5, 5, 2]
    assert sorted(chain(*first.seen, *rest)) == list(range(20))


def test_with_another_batch_size_iterable_data_goes_on_by_count_and_says_so(root):
    Script(data="stream", length=20).train(2).accelerator.save_state(root)
    with pytest.warns(UserWarning, match="found by counting"):
        script = resumed(root, data="stream", length=20, batch_size=2)
    script.accelerator.save_state(root)
    assert len(list(script.loader)) == len(list(resumed(root, data="stream", length=20, batch_size=2).loader)) == 6


def test_other_data_starts_afresh_with_a_warning_and_a_new_loader_is_left_alone(root):
    first = Script().train(2)
    first.accelerator.save_state(root)
    script = Script(length=8)
    added = script.accelerator.prepare(DataLoader(torch.arange(3)))
    with pytest.warns(UserWarning, match="starts afresh.*14 samples"):
        script.accelerator.load_state(root)
    assert_same(script.values(), first.values())
    assert (len(list(script.loader)), len(list(added))) == (2, 3)


def test_a_loop_that_skips_by_itself_is_told_that_it_skips_twice(root):
    Script().train(2).accelerator.save_state(root)
    with pytest.warns(UserWarning, match="skips twice"):
        for _ in resumed(root).loader:
            continue


def test_a_stateful_loader_goes_on_from_a_folder_of_accelerates(root):
    options = SET_UPS["stateful"]
    Script(kind=accelerate.Accelerator, **options).train(1, save_each_step(root))
    script = resumed(root / "1", **options)
    assert [len(list(script.loader)) for _ in range(2)] == [3, 4]


@pytest.mark.parametrize("wrap", [lambda loader: loader, tk.resumable], ids=["as it is", "in resumable"])
def test_a_prepared_loader_is_an_entry_of_a_checkpointer(root, wrap):
    def checkpointer(script):
        script.loader = wrap(script.loader)
        names = ("model", "optimizer", "scheduler", "loader", "counter")
        return tk.Checkpointer(root, {name: getattr(script, name) for name in names})

    whole = Script()
    with checkpointer(whole) as saver:
        whole.train(7, lambda script: saver.save(script.counter.steps))
    script = Script(seed=1)
    checkpointer(script).restore(2)
    assert_same(script.train(7).values(), whole.values())


def test_accelerates_classes_are_as_it_made_them_once_the_prepared_loaders_are_gone():
    gc.collect()
    before = dict(vars(DataLoaderShard))
    assert not hasattr(DataLoaderShard.__iter__, "__wrapped__")
    script = Script().train(1)
    assert [name for name, value in vars(DataLoaderShard).items() if value is not before.get(name)] == ["__iter__"]
    # A stored position names the class of what `resumable` wraps.
    assert tk.resumable(script.loader).state_dict()["layout"]["kind"] == "a DataLoaderShard"
    del script
    gc.collect()
    assert dict(vars(DataLoaderShard)) == before
