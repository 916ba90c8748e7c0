"""torchtitan on two ranks, with `tensorkeep.integrations.dcp` under the name `dcp`."""

import shutil
from functools import partial

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as torchs

import tensorkeep as tk
from tensorkeep.integrations import dcp
from tests.integrations.dcp import titan
from tests.launch import launch, outcome

pytestmark = [
    pytest.mark.skipif(not titan.FOLDER.exists(), reason="torchtitan is not installed: run .ci/install-torchtitan"),
    pytest.mark.timeout(3000),
]
LAYOUTS = list(titan.LAYOUTS)
MODES = {"fsdp": "async", "tensor": "disabled", "pipeline": "async"}
PAIRS = [(first, second) for first in LAYOUTS for second in LAYOUTS if first != second]


class Case:
    """A function with its first arguments, and a name for `launch`."""

    def __init__(self, function, *arguments):
        self.call, self.__name__ = partial(function, *arguments), "-".join([function.__name__, *arguments])

    def __call__(self, folder):
        return self.call(folder)


def run(folder, name, layout, module, killed_in=None, **options):
    built = titan.trainer(folder, name, layout, module, **options)
    return titan.train(built, killed_in), titan.bits(built)


def undisturbed(layout, folder):
    return run(folder, f"torchs-{layout}", layout, torchs)


def killed(layout, folder):
    run(folder, layout, layout, dcp, killed_in=4, async_mode=MODES[layout])


def resumed(layout, folder):
    return run(folder, layout, layout, dcp, seed=1, async_mode=MODES[layout])


def switched(layout, folder):
    if dist.get_rank() == 0:
        shutil.copytree(folder / f"torchs-{layout}/checkpoint/step-4", folder / "switched/checkpoint/step-4")
    dist.barrier()
    return run(folder, "switched", layout, dcp, seed=1)


def moved(saved, layout, folder):
    # torchtitan's loader refuses another number of data-parallel ranks.
    left_out = ["dataloader"] * ("fsdp" in (saved, layout))
    built = titan.trainer(folder, saved, layout, dcp, seed=2, exclude_from_loading=left_out)
    before = titan.bits(built)
    assert built.checkpointer.load()
    built.close()
    return before, titan.bits(built)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    titan.write_assets(made := tmp_path_factory.mktemp("torchtitan"))
    return made


@pytest.fixture(scope="module")
def before(folder):
    """For each layout: the results of a launch that ends with a kill, and the files that it has left."""
    found = {}
    for layout in LAYOUTS:
        results = launch(2, [Case(undisturbed, layout), Case(killed, layout)], folder, timeout=900)
        files = {step.name: {file.name for file in step.iterdir()} for step in folder.glob(f"{layout}/checkpoint/*")}
        found[layout] = outcome(results[f"undisturbed-{layout}"]), results[f"killed-{layout}"], files
    return found


@pytest.fixture(scope="module")
def after(before, folder):
    cases = [Case(resumed, layout) for layout in LAYOUTS] + [Case(moved, *pair) for pair in PAIRS]
    return launch(2, [*cases, Case(switched, "pipeline")], folder, timeout=1500)


def joined(ranks):
    """Pipeline stages each have a part of the names."""
    return {name: value for bits in ranks for name, value in bits.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_that_is_killed_is_no_checkpoint_to_torchtitan(before, layout):
    _, ended, files = before[layout]
    assert (False, "it did not finish this case") in ended
    assert {"manifest.json", ".metadata"} <= files["step-2"]
    assert any(name.endswith(".safetensors") for name in files["step-4"])
    assert ".metadata" not in files["step-4"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_killed_and_resumed_it_ends_with_the_bits_of_an_undisturbed_run_under_dcp(before, after, folder, layout):
    for (all_steps, expected), (steps, bits) in zip(
        before[layout][0], outcome(after[f"resumed-{layout}"]), strict=True
    ):
        assert (all_steps, steps) == ([1, 2, 3, 4, 5, 6], [3, 4, 5, 6])
        assert bits == expected
    assert list((folder / f"torchs-{layout}/checkpoint/step-6").glob("*.distcp"))
    assert tk.load(folder / layout / "checkpoint/step-4", only="train_state")["train_state"]["step"] == 4


@pytest.mark.parametrize(("saved", "layout"), PAIRS)
def test_it_restores_into_another_layout(before, after, saved, layout):
    fresh, loaded = map(joined, zip(*outcome(after[f"moved-{saved}-{layout}"]), strict=True))
    assert loaded == joined(bits for _, bits in before[saved][0])
    weights = [name for name in loaded if name.endswith(("weight", "exp_avg", "exp_avg_sq"))]
    assert len(weights) > 40 and all(fresh[name] != loaded[name] for name in weights)


def test_a_run_goes_on_from_a_checkpoint_of_dcps(before, after, folder):
    assert outcome(after["switched-pipeline"]) == [([5, 6], bits) for _, bits in before["pipeline"][0]]
    assert (folder / "switched/checkpoint/step-6/manifest.json").exists()
