"""Shards that are made by hand, on two ranks."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import tensorkeep as tk
from tests.launch import launch, outcome
from tests.ranks import layouts
from tests.state.objects import Holder
from tests.training import assert_same

WHOLE = torch.arange(30.0).view(10, 3).sin()


def box(dim, first):
    """Rank 0 has the `first` indices of `dim`, and rank 1 the rest."""
    start, stop = (0, first) if dist.get_rank() == 0 else (first, WHOLE.shape[dim])
    return (lambda whole: whole.narrow(dim, start, stop - start).clone()), (start * (dim == 0), start * (dim == 1))


class Experts(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.weight = nn.Parameter(part)


def beside_its_module(model, offset):
    return {"model": model, "boxes": [tk.Sharded(model.weight.data, WHOLE.shape, offset)]}


def in_a_dict(model, offset):
    return {"model": {"weight": tk.Sharded(model.weight, WHOLE.shape, offset)}}


def behind_an_object(model, offset):
    return {"model": Holder(in_a_dict(model, offset)["model"])}


def from_a_hook(model, offset):
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(in_a_dict(model, offset)["model"]))
    return {"model": model}


def step(model, optim, take):
    model.weight.grad = take(WHOLE.cos()) * model.weight.detach()
    optim.step()


def optimizer_state_is_resharded_with_its_parameter(folder):
    reference = Experts(WHOLE.clone())
    expected, history = torch.optim.Adam(reference.parameters()), []
    for _ in range(2):
        step(reference, expected, torch.clone)
        history.append((reference.weight.detach().clone(), expected.state[reference.weight]["exp_avg"].clone()))
    for form, cut in itertools.product(
        (beside_its_module, in_a_dict, behind_an_object, from_a_hook), ((1, 1), (0, 10))
    ):
        take, offset = box(0, 7)
        optim = torch.optim.Adam((model := Experts(take(WHOLE))).parameters())
        step(model, optim, take)
        saved = tk.save(form(model, offset) | {"optim": optim}, folder / "moments")
        loaded = tk.load(saved)
        assert_same((loaded["model"]["weight"], loaded["optim"]["state"]["model.weight"]["exp_avg"]), history[0])
        take, offset = box(*cut)
        optim = torch.optim.Adam((model := Experts(take(WHOLE * 0))).parameters())
        assert tk.restore(form(model, offset) | {"optim": optim}, saved).inexact == []
        step(model, optim, take)
        assert_same((model.weight.detach(), optim.state[model.weight]["exp_avg"]), tuple(map(take, history[1])))


def factored_state_is_each_ranks_own(folder):
    def make(first):
        take, offset = box(0, first)
        optim = torch.optim.Adafactor((model := Experts(take(WHOLE))).parameters())
        return in_a_dict(model, offset) | {"optim": optim}, model, take

    (first, model, take), (second, _, _) = make(7), make(7)
    step(model, first["optim"], take)
    tk.restore(second, saved := tk.save(first, folder / "factored"))
    assert_same(second["optim"].state_dict()["state"], first["optim"].state_dict()["state"])
    with pytest.raises(tk.MismatchError, match=r"optim/state/model\.weight"):
        tk.restore(make(4)[0], saved)


def gaps_and_overlaps_are_errors_and_equal_boxes_are_copies(folder):
    rank = dist.get_rank()
    for rows, text in (
        (4, "leave a gap, with 24 of its 30"),
        (6, r"\[6, 3\] at \[0, 0\] and \[6, 3\] at \[4, 0\] overlap"),
    ):
        with pytest.raises(tk.RankError, match=text):
            tk.save({"w": tk.Sharded(WHOLE[:rows], WHOLE.shape, (rank * (10 - rows), 0))}, folder / "bad")
    assert not (folder / "bad/manifest.json").exists()
    assert torch.equal(tk.load(tk.save({"w": tk.Sharded(WHOLE, WHOLE.shape, (0, 0))}, folder / "copies"))["w"], WHOLE)
    with pytest.raises(tk.RankError, match="differ: w"):
        tk.save({"w": tk.Sharded(WHOLE + rank, WHOLE.shape, (0, 0))}, folder / "copies")


def dtensors_of_any_sizes_reshard(folder):
    def make(whole, dim, first, shape=WHOLE.shape):
        return DTensor.from_local(box(dim, first)[0](whole), layouts.mesh(2), [Shard(dim)], shape=shape, stride=(3, 1))

    for before, after in itertools.permutations([(0, 7), (0, 0), (0, 5), (1, 1)], 2):
        saved = tk.save({"w": make(WHOLE, *before)}, folder / "uneven")
        assert torch.equal(tk.load(saved)["w"], WHOLE)
        tk.restore({"it": (holder := Holder({"w": make(WHOLE * 0, *after)}))}, saved, rename={"": "it/"})
        tk.restore({"w": (live := make(WHOLE * 0, *after))}, saved)
        assert_same([live.to_local(), holder.state["w"].to_local()], [box(*after)[0](WHOLE)] * 2)
    with pytest.raises(tk.UnsupportedError, match="add up to 10 in dimension 0, not to 12"):
        tk.save({"w": make(WHOLE, 0, 7, torch.Size([12, 3]))}, folder / "short")


def an_uneven_dtensor_is_trained_saved_twice_and_resumed(folder):
    def make(first):
        take = box(0, first)[0]
        spread = partial(
            DTensor.from_local, device_mesh=layouts.mesh(2), placements=[Shard(0)], shape=WHOLE.shape, stride=(3, 1)
        )
        model = Experts(spread(take(WHOLE)))
        return {"model": model, "optim": torch.optim.SGD(model.parameters(), momentum=0.5)}, take, spread

    state, take, spread = make(7)
    with tk.Checkpointer(folder / "trained", state) as ckpt:
        for number in (1, 2):
            state["model"].weight.grad = spread(take(WHOLE))
            state["optim"].step()
            ckpt.save(number)
    state, take, _ = make(2)
    tk.restore(state, folder / "trained")
    assert_same(state["optim"].state[state["model"].weight]["momentum_buffer"].to_local(), take(WHOLE * 0.5 + WHOLE))


def unmarked_shards_are_warned_of_and_the_advice_works(folder):
    take, offset = box(0, 5)
    norm = nn.BatchNorm1d(3)
    norm(take(WHOLE))
    saved = tk.save({"w": take(WHOLE), "experts": tk.PerRank(Experts(take(WHOLE))), "norm": norm}, folder / "unmarked")
    with pytest.warns(match=r"loaded: w, experts/weight\. .* tk\.Sharded"):
        tk.load(saved)
    with pytest.warns(match=r"experts/weight: .* wrong part: wrap it in tk\.Sharded"):
        tk.restore({"experts": tk.PerRank(Experts(torch.zeros(5, 3)))}, saved, group="self")
    with pytest.raises(tk.RankError, match=r"tk\.Sharded"):
        tk.save({"model": Experts(take(WHOLE))}, folder / "unmarked")
    saved = tk.save(beside_its_module(Experts(take(WHOLE)), offset), folder / "marked")
    assert tk.restore({"model": (alone := Experts(WHOLE * 0))}, saved, group="self").inexact == []
    assert torch.equal(alone.weight, WHOLE)


CASES = [
    optimizer_state_is_resharded_with_its_parameter,
    factored_state_is_each_ranks_own,
    gaps_and_overlaps_are_errors_and_equal_boxes_are_copies,
    dtensors_of_any_sizes_reshard,
    an_uneven_dtensor_is_trained_saved_twice_and_resumed,
    unmarked_shards_are_warned_of_and_the_advice_works,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, CASES, tmp_path_factory.mktemp("boxes"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_real_ranks(results, case):
    outcome(results[case])
