"""Objects whose `state_dict()` has this rank's part of a model, and objects whose state is each rank's own."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

import tensorkeep as tk
from tensorkeep.format import tree
from tests.launch import launch, outcome
from tests.ranks import layouts
from tests.state.objects import AppState, Holder, Loader, Updater, Wrapper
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


class Nested(Wrapper):
    """Its state has each model's tensors wherever `nest` puts them."""

    def __init__(self, nest, *models):
        self.nest, self.models = nest, models

    def state_dict(self):
        return self.nest([dict(model.state_dict()) for model in self.models])

    def load_state_dict(self, state):
        super().load_state_dict({place[-1]: leaf for place, leaf in tree.leaves(state) if torch.is_tensor(leaf)})


class Pair(AppState):
    def state_dict(self):
        return tuple(super().state_dict().values())

    def load_state_dict(self, state):
        super().load_state_dict(dict(zip(("model", "optim"), state, strict=True)))


def by_layer(states):
    layers = {name: {k: t for k, t in states[0].items() if k.startswith(name)} for name in ("first", "second", "head")}
    return {name: tensors or None for name, tensors in layers.items()}


def stages_in_lists_and_tuples_and_beside_none_are_joined(folder):
    first = layouts.train(layouts.build(layouts.pipeline, 0), 2)
    expected = whole(first, folder)
    for nest, after in itertools.product((lambda s: {"parts": s}, tuple, by_layer), (other_stages, layouts.fsdp2)):
        saved, second = tk.save({"it": Nested(nest, first["model"])}, folder / "nested"), layouts.build(after, 1)
        assert {place[-1] for place, _ in tree.leaves(tk.load(saved))} == expected[0].keys()
        assert tk.restore({"it": Nested(nest, second["model"])}, saved).inexact == []
        assert_same(whole(second, folder)[0], expected[0])
    tk.restore({"app": Pair(**second)}, tk.save({"app": Pair(**first)}, folder / "pair"))
    assert_same(whole(second, folder), expected)


def stages_that_cannot_be_matched_by_name_are_a_mismatch(folder):
    first, second = (layouts.build(layout, 0)["model"] for layout in (layouts.pipeline, layouts.fsdp2))
    for nest, chunks in ((list, [first, torch.nn.Identity()]), (lambda states: dict(enumerate(states)), [first])):
        saved = tk.save({"it": Nested(nest, *chunks)}, folder / "unnamed")
        assert tk.restore({"it": Nested(nest, *chunks)}, saved).missing == []
        with pytest.raises(tk.MismatchError, match=r"it/0/\w+.up.weight +not stored"):
            tk.restore({"it": Nested(nest, second)}, saved)


def a_sharded_model_is_filled_where_it_is_unless_the_state_has_it_twice(folder):
    def addresses(node):
        return {leaf.to_local().data_ptr() for _, leaf in tree.leaves(node) if isinstance(leaf, DTensor)} - {0}

    first, second = (layouts.train(layouts.build(layouts.fsdp2, seed), 1) for seed in (0, 1))
    app = AppState(**second)
    before = addresses(app.state_dict())
    with mock.patch.object(app, "load_state_dict", wraps=app.load_state_dict) as load:
        tk.restore({"app": app}, tk.save({"app": AppState(**first)}, folder / "in-place"))
    assert addresses(load.call_args.args[0]) == before == addresses(app.state_dict()) != set()
    assert_same(whole(second, folder), expected := whole(first, folder))

    other = layouts.build(layouts.fsdp2, 2)
    saved = tk.save({"average": Wrapper(other["model"]), "model": first["model"]}, folder / "average")
    for model, only in itertools.product((second["model"], Wrapper(second["model"])), (None, "average")):
        # Until its first update it shows the model's tensors.
        average = Holder(second["model"].state_dict())
        average.model = second["model"]
        tk.restore({"average": average, "model": model}, saved, only=only)
        assert_same(whole(second, folder), expected)
        assert_same(dict(tk.load(tk.save({"it": average}, folder / "it"))["it"]), whole(other, folder)[0])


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


def a_key_that_has_moved_to_another_rank_is_not_passed_over(folder):
    mine, theirs = ("books", "code")[dist.get_rank()], ("code", "books")[dist.get_rank()]
    saved = tk.save({"it": Updater({mine: 5})}, folder / "moved")
    with pytest.raises(tk.MismatchError, match=r"it/(books|code) +not stored"):
        tk.restore({"it": Updater({theirs: 0})}, saved)
    tk.restore({"it": (both := Updater({mine: 0, theirs: 0}))}, saved)
    assert both.state == {mine: 5, theirs: 0}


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
    stages_in_lists_and_tuples_and_beside_none_are_joined,
    stages_that_cannot_be_matched_by_name_are_a_mismatch,
    a_sharded_model_is_filled_where_it_is_unless_the_state_has_it_twice,
    a_layer_more_or_less_is_a_mismatch_on_all_ranks,
    an_optimizer_without_names_does_not_follow_its_layers,
    keys_that_name_a_rank_follow_the_mesh,
    a_key_that_has_moved_to_another_rank_is_not_passed_over,
    state_that_differs_by_rank_is_never_mixed,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, CASES, tmp_path_factory.mktemp("wrappers"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_real_ranks(results, case):
    outcome(results[case])
