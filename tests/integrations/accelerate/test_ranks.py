import warnings
from itertools import chain
from unittest import mock

import accelerate
import pytest
from accelerate.data_loader import DataLoaderShard
from safetensors.torch import load_file
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import AdamW

import tensorkeep as tk
from tensorkeep.integrations.accelerate import _participants
from tests.integrations.accelerate.script import SKIPS, Script, fsdp2, gathered, save_each_step
from tests.launch import launch, outcome
from tests.training import assert_same, frozen, make_state

# Four steps an epoch, of which the last is padded.
SET_UPS = {
    "sharded": {"length": 27},
    "split": {"length": 15, "loading": {"split_batches": True}},
    "seedable": {"length": 27, "loading": {"use_seedable_sampler": True}},
    "torch synchronised": {"length": 27, "rng_types": ["torch", "generator"]},
    "dispatched": {"length": 27, "data": "stream"},
    "iterable shards": {"length": 27, "data": "stream", "loading": {"dispatch_batches": False}},
}
RESIZED = {"sharded": {}, "seedable": {"use_seedable_sampler": True}, "dispatched": {"dispatch_batches": True}}


def has_only_imported(folder):
    return DataLoaderShard.__iter__.__code__.co_filename


def resumes_bit_for_bit(folder):
    for name, options in SET_UPS.items():
        whole = Script(**options).train(9, save_each_step(folder / name))
        assert_same(whole.values(), Script(kind=accelerate.Accelerator, **options).train(9).values())
        for stop, style in [(2, "plain"), (3, "method"), (4, "plain"), (6, "function")]:
            script = Script(seed=1, **options)
            script.accelerator.load_state(folder / name / str(stop))
            script.train(9, first=SKIPS[style](script, stop % 4))
            assert script.seen == whole.seen[stop:], (name, stop)
            assert_same(script.values(), whole.values())


def prunes_in_the_background_and_runs_hooks(folder):
    first = Script(folder / "project", project={"total_limit": 2})
    first.accelerator.register_save_state_pre_hook(lambda *_: None)
    first.train(4, lambda script: script.accelerator.save_state(blocking=False))
    wanted = first.values()
    first.train(5).accelerator.load_state()
    assert_same(first.values(), wanted)
    return sorted(path.name for path in (folder / "project/checkpoints").iterdir())


def saves_on_the_main_process_alone(folder):
    def save(script):
        if script.accelerator.is_main_process:
            script.accelerator.save_state(folder / "alone", blocking=False)

    with (
        mock.patch.object(_participants, "_FIRST_WAIT", 0.2),
        warnings.catch_warnings(record=True, action="always") as told,
    ):
        first = Script(length=40).train(2, save)
        first.accelerator.load_state(folder / "alone")
        second = Script(seed=1, length=40)
        second.accelerator.load_state(folder / "alone")
    assert_same(second.values(), first.values())
    assert second.train(5).seen == Script(length=40).train(5).seen[2:]
    first.train(5)
    # A save by all ranks is told from those, and has each rank's generators.
    first.accelerator.wait_for_everyone()
    with mock.patch.object(_participants, "_LATER_WAIT", 60):
        first.accelerator.save_state(folder / "alone")
    wanted = first.train(7).values()
    second.accelerator.load_state(folder / "alone")
    assert_same(second.train(7).values(), wanted)
    return sum("saves alone" in str(warning.message) for warning in told)


def keeps_a_partitioned_optimizer(folder):
    accelerator, model = Script().accelerator, make_state()["model"]
    optimizer = ZeroRedundancyOptimizer(model.parameters(), AdamW)
    wrapped = accelerator.prepare_optimizer(optimizer, device_placement=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 1
    wrapped.step()
    tk.save({"model": model, "optim": wrapped}, folder / "zero")
    wanted = frozen({"own": optimizer.optim})
    wrapped.step()
    tk.restore({"model": model, "optim": wrapped}, folder / "zero")
    assert_same(frozen({"own": optimizer.optim})["own"]["state"], wanted["own"]["state"])


def goes_on_from_one_rank(folder):
    seen = {}
    for name, loading in RESIZED.items():
        script = Script(seed=1, length=40, loading=loading)
        with warnings.catch_warnings(action="ignore"):
            script.accelerator.load_state(folder / f"one {name}")
        script.train(5, save_each_step(folder / f"two {name}"), first=SKIPS["method"](script, 2))
        again = Script(seed=2, length=40, loading=loading)
        again.accelerator.load_state(folder / f"two {name}" / "3")
        assert_same(again.train(5).values(), script.values())
        seen[name] = script.seen, script.values()
    return seen


def stops_in_its_own_epoch(folder):
    seen = {}
    for name, loading in RESIZED.items():
        script = Script(length=40, loading=loading).train(7)
        script.accelerator.save_state(folder / f"own {name}")
        seen[name] = script.seen[5:]
    return seen


def resumes_under_fsdp2(folder):
    with fsdp2():
        whole = Script(length=27).train(6, save_each_step(folder / "fsdp"))
        resumed = Script(seed=1, length=27)
        resumed.accelerator.load_state(folder / "fsdp/2")
        resumed.train(6)
        assert resumed.seen == whole.seen[2:]
        assert_same(gathered(resumed), gathered(whole))
        return gathered(whole)[0]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("ranks"), {}
    for name, loading in RESIZED.items():
        script = Script(length=40, loading=loading).train(2)
        script.accelerator.save_state(folder / f"one {name}")
        seen[name] = script.seen
    cases = [
        has_only_imported,
        resumes_bit_for_bit,
        prunes_in_the_background_and_runs_hooks,
        saves_on_the_main_process_alone,
        keeps_a_partitioned_optimizer,
        goes_on_from_one_rank,
        stops_in_its_own_epoch,
        resumes_under_fsdp2,
    ]
    return folder, seen, launch(2, cases, folder)


def rest_of_epoch(folder, name, until):
    script = Script(seed=3, length=40, loading=RESIZED[name])
    with pytest.warns(UserWarning, match="cannot continue bit for bit"):
        script.accelerator.load_state(folder)
    loaded = script.values()
    for batch in script.loader:
        script.step(batch)
    assert script.counter.steps == until
    return loaded, script.seen


def test_importing_the_integration_leaves_accelerates_classes_alone(ranks):
    assert outcome(ranks[2]["has_only_imported"]) == [accelerate.data_loader.__file__] * 2


def test_two_ranks_train_as_under_accelerate_and_resume_bit_for_bit(ranks):
    outcome(ranks[2]["resumes_bit_for_bit"])


def test_two_ranks_save_in_the_background_and_prune(ranks):
    assert outcome(ranks[2]["prunes_in_the_background_and_runs_hooks"]) == [["checkpoint_2", "checkpoint_3"]] * 2


def test_a_script_that_saves_on_the_main_process_alone_works_and_is_told_once(ranks):
    assert outcome(ranks[2]["saves_on_the_main_process_alone"]) == [1, 0]


def test_a_partitioned_optimizer_is_seen_through_the_wrapper(ranks):
    outcome(ranks[2]["keeps_a_partitioned_optimizer"])


def test_fsdp2_resumes_bit_for_bit_and_each_rank_writes_its_shards(ranks):
    folder, _, results = ranks
    weights, saved = outcome(results["resumes_under_fsdp2"])[0], folder / "fsdp/6"
    assert_same(dict(tk.load(saved)["model"]), dict(weights))
    files = [load_file(file) for file in saved.glob("*.safetensors")]
    assert [t.shape for file in files for name, t in file.items() if name.startswith("model/0.weight")] == [(4, 4)] * 2


@pytest.mark.parametrize("name", RESIZED)
def test_an_epoch_is_covered_once_from_one_rank_to_two_and_back(ranks, name):
    folder, before, results = ranks
    (zero, values), (one, _) = (rank[name] for rank in outcome(results["goes_on_from_one_rank"]))
    loaded, after = rest_of_epoch(folder / f"two {name}" / "5", name, until=7)
    assert_same(loaded, values)
    assert sorted(chain(*before[name], *zero, *one, *after)) == list(range(40))


@pytest.mark.parametrize("name", RESIZED)
def test_an_epoch_that_two_ranks_began_is_finished_by_one(ranks, name):
    folder, _, results = ranks
    zero, one = (rank[name] for rank in outcome(results["stops_in_its_own_epoch"]))
    _, after = rest_of_epoch(folder / f"own {name}", name, until=13)
    assert sorted(chain(*zero, *one, *after)) == list(range(40))
