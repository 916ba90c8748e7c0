"""The three calls on two ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torchs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tensorkeep as tk
from tensorkeep.format import tree
from tensorkeep.integrations import dcp
from tests.integrations.dcp.parts import AppState
from tests.launch import launch, outcome
from tests.roots import held_up
from tests.state.objects import Holder
from tests.training import assert_same


def app(seed, sharded=True, layers=(0, 1)):
    torch.manual_seed(seed)
    every = {str(number): torch.nn.Linear(256, 256) for number in (0, 1)}
    model = torch.nn.ModuleDict({str(number): every[str(number)] for number in layers})
    for layer in model.values() if sharded else ():
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
        assert layer.weight.to_local().shape == (128, 256)
    return AppState(model, torch.optim.AdamW(model.parameters()))


def step(state):
    sum(layer(torch.ones(256)).square().sum() for layer in state.model.values()).backward()
    state.optimizer.step()
    state.optimizer.zero_grad()
    return state


def whole(state):
    def gather(value):
        return value.full_tensor() if isinstance(value, DTensor) else value.clone() if torch.is_tensor(value) else value

    return tree.transform(state.state_dict(), gather)


def resumes_the_tutorial(folder):
    described = []
    for module in (dcp, torchs):
        first, second, group = step(app(0)), app(1), dist.new_group()
        future = module.async_save({"app": first}, checkpoint_id=folder / module.__name__, process_group=group)
        saved = whole(first)
        step(first)
        found = future.result().state_dict_metadata
        described.append({name: sorted(map(repr, getattr(item, "chunks", ()))) for name, item in found.items()})
        with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
            dcp.load({"app": second}, checkpoint_id=folder / module.__name__)
        assert_same(whole(step(second)), whole(first))
    assert described[0] == described[1]
    return saved


def notices_a_sharded_moment_that_changes_outside_a_step(folder):
    state = step(app(0))
    with held_up():
        future = dcp.async_save({"app": state}, checkpoint_id=folder / "changed")
        state.optimizer.state[state.model["0"].weight]["exp_avg"].zero_()
    with pytest.raises(tk.CheckpointError, match="changed outside"):
        future.result()


def stages_join_and_part(folder):
    rank, wanted = dist.get_rank(), app(0, sharded=False).model.state_dict()
    dcp.save({"model": app(0, False, [rank]).model}, checkpoint_id=folder / "stages")
    with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
        dcp.load({"model": (other := app(1, False, [1 - rank]).model)}, checkpoint_id=folder / "stages")
        dcp.load({"model": (sharded := app(1)).model}, checkpoint_id=folder / "stages")
    assert_same(other.state_dict()[f"{1 - rank}.weight"], wanted[f"{1 - rank}.weight"])
    assert_same(dict(whole(sharded)["model"]), dict(wanted))
    with pytest.warns(tk.CheckpointWarning, match=r"not loaded: model\.1\.weight"):
        dcp.load({"model": app(1, False, [0]).model}, checkpoint_id=folder / "stages")


def keeps_each_ranks_values(folder):
    rank = dist.get_rank()
    own = {"loader": {f"dp_rank_{rank}": rank + 10}, "seen": rank + 20, "noise": torch.full((2,), rank + 30)}
    dcp.save(own, checkpoint_id=folder / "own")
    state = {"loader": {f"dp_rank_{1 - rank}": 0}, "seen": 0, "noise": torch.zeros(2, dtype=torch.int64)}
    with warnings.catch_warnings(action="error", category=tk.CheckpointWarning):
        dcp.load(state, checkpoint_id=folder / "own")
    assert_same(state, own | {"loader": {f"dp_rank_{1 - rank}": 11 - rank}})


def saves_alone_or_in_a_group(folder):
    rank, groups = dist.get_rank(), [dist.new_group([0]), dist.new_group([1])]
    dcp.save({"n": rank}, checkpoint_id=folder / f"group-{rank}", process_group=groups[rank])
    if rank:
        dcp.save({"n": 5}, checkpoint_id=folder / "alone", no_dist=True)
    dist.barrier()
    dcp.load(first := {"n": None}, checkpoint_id=folder / f"group-{1 - rank}", no_dist=True)
    dcp.load(second := {"n": None}, checkpoint_id=folder / "alone")
    return first["n"], second["n"]


def refuses_different_paths(folder):
    dcp.save({"n": (rank := dist.get_rank())}, checkpoint_id=(own := folder / f"path-{rank}"), no_dist=True)
    for call in (dcp.load, dcp.save, dcp.async_save):
        with pytest.raises(tk.UnsupportedError, match=r"different paths: .*path-0, .*path-1.* no_dist=True"):
            call({"n": None}, checkpoint_id=own)
    dcp.load(state := {"n": None}, checkpoint_id=own, no_dist=True)
    return state["n"]


def goes_back_to_dcp(folder):
    def make(seed):
        inner = app(seed).model
        model = torch.nn.ModuleDict({"model": inner})
        wrapped = AppState(model, torch.optim.AdamW(model.parameters()))
        return wrapped.state_dict() | {"loader": {f"dp_rank_{dist.get_rank()}": seed + dist.get_rank()}}

    dcp.save(first := make(0), checkpoint_id=folder / "to-export")
    if dist.get_rank() == 0:
        tk.export(folder / "to-export", folder / "exported", to="dcp")
    dist.barrier()
    torchs.load(second := make(1), checkpoint_id=folder / "exported")
    assert_same(whole(Holder(second)), whole(Holder(first)))


def fails_on_all_ranks_and_goes_on(folder):
    rank, errors, path = dist.get_rank(), [], folder / "failing"
    dcp.save({"w": torch.ones(2)}, checkpoint_id=path)
    state = {"w": torch.zeros(2 + rank)}
    for call in (
        lambda: dcp.async_save(state, checkpoint_id=path, use_collectives=not rank).result(),
        lambda: dcp.load(state, checkpoint_id=path, planner=dcp.DefaultSavePlanner() if rank else None),
        lambda: dcp.load(state, checkpoint_id=path),
    ):
        with pytest.raises(tk.CheckpointError) as caught:
            call()
        errors.append(caught.type.__name__)
    assert not state["w"].any()
    dcp.load(state := {"w": torch.zeros(2)}, checkpoint_id=path)
    assert state["w"].all()
    return errors


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = [
        resumes_the_tutorial,
        notices_a_sharded_moment_that_changes_outside_a_step,
        stages_join_and_part,
        keeps_each_ranks_values,
        saves_alone_or_in_a_group,
        refuses_different_paths,
        goes_back_to_dcp,
        fails_on_all_ranks_and_goes_on,
    ]
    return folder, launch(2, cases, folder)


def test_the_tutorial_resumes_under_fsdp2_and_loads_in_one_process(ranks):
    folder, results = ranks
    saved = outcome(results["resumes_the_tutorial"])[0]
    dcp.load({"app": (plain := app(2, sharded=False))}, checkpoint_id=folder / dcp.__name__)
    assert_same(whole(plain), saved)


def test_a_sharded_moment_that_changes_outside_a_step_fails_the_save(ranks):
    outcome(ranks[1]["notices_a_sharded_moment_that_changes_outside_a_step"])


def test_stages_load_into_other_stages_and_shards_and_a_layer_that_none_takes_is_told_of(ranks):
    outcome(ranks[1]["stages_join_and_part"])


def test_a_rank_gets_its_own_value_or_else_any_ranks_and_is_told_if_they_differ(ranks):
    folder, results = ranks
    outcome(results["keeps_each_ranks_values"])
    state = {"loader": {"dp_rank_1": 0}, "seen": 0, "noise": torch.zeros(2, dtype=torch.int64)}
    with pytest.warns(tk.CheckpointWarning, match="the first one's: noise, seen"):
        dcp.load(state, checkpoint_id=folder / "own")
    assert_same(state, {"loader": {"dp_rank_1": 11}, "seen": 20, "noise": torch.full((2,), 30)})


def test_only_the_ranks_of_the_group_take_part(ranks):
    assert outcome(ranks[1]["saves_alone_or_in_a_group"]) == [(1, 5), (0, 5)]


def test_a_rank_does_not_get_the_checkpoint_at_another_ranks_path(ranks):
    assert outcome(ranks[1]["refuses_different_paths"]) == [0, 1]


def test_an_export_has_all_ranks_keys_and_the_names_that_were_saved(ranks):
    outcome(ranks[1]["goes_back_to_dcp"])


def test_one_ranks_failure_is_raised_on_all(ranks):
    errors = outcome(ranks[1]["fails_on_all_ranks_and_goes_on"])
    assert errors == [["UnsupportedError", "UnsupportedError", "MismatchError"]] * 2
