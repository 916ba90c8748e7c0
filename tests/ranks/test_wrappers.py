"""Objects whose `state_dict()` has this rank's part of a model, and objects whose state is each rank's own."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tests.launch import launch, outcome
from tests.ranks import layouts
from tests.state.objects import AppState, Holder, Loader, Wrapper
from tests.training import assert_same


def other_stages(net):
    for name in ("first", "second") if dist.get_rank() == 0 else ("head",):
        delattr(net, name)
    return layouts.adamw(net)


LAYOUTS = layouts.pipeline, other_stages, layouts.fsdp2, layouts.tensor_parallel, layouts.plain


def whole(state, folder):
    """By way of the modules and optimizers themselves, which `test_layouts` checks."""
    found = tk.load(tk.save(state, folder / "whole"))
    return dict(found["model"]), found["optim"]["state"]


def wrappers_restore_across_layouts_and_are_handed_their_own_part(folder):
    for before, after in itertools.product(LAYOUTS, repeat=2):
        first, second = layouts.build(before, 0), layouts.build(after, 1)
        saved = tk.save({"model": Wrapper(first["model"])}, folder / "wrapped")
        restored = tk.restore({"model": (wrapper := Wrapper(second["model"]))}, saved)
        assert (restored.missing, restored.unexpected, restored.inexact) == ([], [], [])
        assert sorted(wrapper.handed) == sorted(second["model"].state_dict())
        assert_same(whole(second, folder), whole(first, folder))


def app_states_restore_across_layouts(folder):
    for flat, before in itertools.product((False, True), LAYOUTS[:3]):
        first = layouts.train(layouts.build(before, 0), 2)
        expected, paths = whole(first, folder), [tk.save({"app": AppState(**first, flat=flat)}, folder / "app")]
        # DCP mixes up the parameter groups of stages, unless they are flat.
        if flat or before is layouts.fsdp2:
            paths.append(folder / f"dcp-{flat}-{before.__name__}")
            dcp.save({"app": AppState(**first, flat=flat)}, checkpoint_id=paths[1])
        for path, after in itertools.product(paths, LAYOUTS[:3]):
            second = layouts.build(after, 1)
            second["optim"].param_groups[0]["lr"] = 0.5
            assert tk.restore({"app": AppState(**second, flat=flat)}, path).inexact == []
            assert_same(whole(second, folder), expected)
            assert second["optim"].param_groups[0]["lr"] == 0.01


def a_layer_more_or_less_is_a_mismatch_on_all_ranks(folder):
    def without_head(net):
        del net.head
        return net

    for layout in (layouts.fsdp2, other_stages):
        full, less = (layouts.build(layout, 0)["model"] for _ in range(2))
        less = without_head(less) if hasattr(less, "head") else less
        with pytest.raises(tk.MismatchError, match=r"model/head.weight +not stored"):
            tk.restore({"model": Wrapper(full)}, tk.save({"model": Wrapper(less)}, folder / "less"))
    tk.save({"model": Wrapper(layouts.build(layouts.pipeline, 0)["model"])}, folder / "full")
    for layout in (layouts.fsdp2, layouts.plain):
        with pytest.raises(tk.MismatchError, match=r"model/head.weight +stored, not wanted"):
            tk.restore({"model": Wrapper(without_head(layouts.build(layout, 0)["model"]))}, folder / "full")


def an_optimizer_without_names_does_not_follow_its_layers(folder):
    def make(name, mark):
        torch.manual_seed(dist.get_rank())
        optim = torch.optim.Adam((model := torch.nn.ModuleDict({name: torch.nn.Linear(2, 2)})).parameters())
        model[name](torch.randn(2)).square().sum().backward()
        optim.step()
        return {"model": Wrapper(model), "optim": mark(optim)}

    for mark in (tk.PerRank, lambda optim: Holder(optim.state_dict())):
        saved = tk.save(make("ab"[dist.get_rank()], mark), folder / "raw")
        assert tk.restore(make("ab"[dist.get_rank()], mark), saved).inexact == []
        with pytest.raises(tk.MismatchError, match=r"optim +goes by position"):
            tk.restore(make("ba"[dist.get_rank()], mark), saved)
        tk.restore(make("ba"[dist.get_rank()], mark), saved, skip="optim")


def keys_that_name_a_rank_follow_the_mesh(folder):
    rank = dist.get_rank()
    saved = tk.save({"loader": Loader(rank, 10 + rank), "seen": {f"rank{rank}": 20 + rank}}, folder / "loaders")
    positions = {"dp_rank_0": {"position": 10}, "dp_rank_1": {"position": 11}, "batch_size": 4}
    assert tk.load(saved) == {"loader": positions, "seen": {"rank0": 20, "rank1": 21}}
    assert tk.open(saved)["loader"] == positions
    for place in (rank, 1 - rank, 0):
        state = {"loader": Loader(place), "seen": {f"rank{place}": 0}}
        assert tk.restore(state, saved).inexact == []
        assert (state["loader"].position, state["seen"]) == (10 + place, {f"rank{place}": 20 + place})
    with pytest.warns(match="a key that names a rank"):
        tk.restore({"loader": (alone := Loader(1))}, saved, group="self")
    assert alone.position == 11
    with pytest.raises(tk.MismatchError, match=r"loader/dp_rank_1 +not stored"):
        tk.restore({"loader": Loader(rank)}, tk.save({"loader": Loader(0, 5)}, folder / "one-loader"))


def state_that_differs_by_rank_is_never_mixed(folder):
    rank = dist.get_rank()
    mine, theirs = ("cat", "dog")[rank], ("dog", "cat")[rank]
    for value in (rank, torch.tensor([rank])):
        saved = tk.save({"it": (used := Holder({mine: value}))}, folder / "own")
        used.state[theirs] = value
        for holder in (used, Holder({})):
            assert tk.restore({"it": holder}, saved).inexact == []
            assert_same(holder.state, {mine: value})
    tk.save({"it": Holder({f"file_{rank}": 3, mine: 1})}, folder / "own")
    tk.restore({"it": (fresh := Holder({"file_0": 0, "cat": 0, "dog": 0}))}, folder / "own")
    assert fresh.state == {f"file_{rank}": 3, mine: 1}
    tk.save({"it": tk.PerRank(Holder({mine: torch.ones(1)}))}, folder / "own")
    tk.restore({"it": tk.PerRank(marked := Holder({theirs: torch.ones(1)}))}, folder / "own")
    assert list(marked.state) == [mine]


CASES = [
    wrappers_restore_across_layouts_and_are_handed_their_own_part,
    app_states_restore_across_layouts,
    a_layer_more_or_less_is_a_mismatch_on_all_ranks,
    an_optimizer_without_names_does_not_follow_its_layers,
    keys_that_name_a_rank_follow_the_mesh,
    state_that_differs_by_rank_is_never_mixed,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, CASES, tmp_path_factory.mktemp("wrappers"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_real_ranks(results, case):
    outcome(results[case])
