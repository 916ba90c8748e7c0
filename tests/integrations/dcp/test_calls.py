"""The three calls in one process, with DCP itself as the reference."""

import copy
import enum
import inspect
import pickle
import re
from concurrent.futures import Future
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as torchs
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

import tensorkeep as tk
from tensorkeep.compat.dcp import FsspecReader, FsspecWriter
from tensorkeep.devices import arena
from tensorkeep.integrations import dcp
from tests.integrations.dcp.parts import for_dcp
from tests.roots import held_up
from tests.training import assert_same, flip, frozen, make_state, train

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning", "ignore:torch.distributed is disabled")
writers = pytest.mark.parametrize("writer", [dcp, torchs], ids=["ours", "DCP's"])
PARTIAL = {"planner": torchs.DefaultLoadPlanner(allow_partial_load=True)}


def weights(value=1.0):
    return {"w": torch.full((3,), value)}


def loaded(path, **options):
    dcp.load(state := weights(0.0), checkpoint_id=path, **options)
    return state["w"][0].item()


@pytest.mark.parametrize("name", ["save", "async_save", "load", "save_state_dict", "load_state_dict"])
def test_the_arguments_are_dcps(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (dcp, torchs))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_dcps_other_names_are_handed_on_but_none_that_saves_without_tensorkeep():
    from tensorkeep.integrations.dcp import FileSystemWriter

    assert (FileSystemWriter, dcp.state_dict, dcp.Metadata) == (
        torchs.FileSystemWriter,
        torchs.state_dict,
        torchs.Metadata,
    )
    assert not hasattr(dcp, "state_dict_saver") and not hasattr(dcp, "state_dict_loader")


@writers
def test_the_tutorials_state_resumes_bit_for_bit(root, writer):
    first, second = train(make_state(), 3), make_state(seed=1)
    writer.save(for_dcp(first), checkpoint_id=root)
    assert dcp.load(for_dcp(second), checkpoint_id=root) is None
    for state in (first, second):
        torch.manual_seed(2)
        train(state, 2)
    assert_same(frozen(second), frozen(first))


def values(n):
    return {
        "tensor": torch.full((2, 3), n + 0.5),
        "nested": {"a": {"b": n, "c": [n] * n}, "text": str(n), "blob": bytes(n), "pair": (n, 0.5)},
        "listed": [torch.tensor(n), {"inner": torch.tensor([n])}, n],
        "module.weight": torch.full((2,), n, dtype=torch.bfloat16),
        "array": np.arange(n),
        "none": None if n == 1 else {n},
    }


CASES = {
    "the same keys": lambda: values(1),
    "some of the keys": lambda: {"nested": {"text": ""}},
    "nested otherwise": lambda: {"nested.a.b": 0, "module": {"weight": torch.zeros(2)}, "listed.0": torch.tensor(0)},
    "empty dicts": lambda: {"nested": {}, "new": {}, "tensor": torch.zeros(2, 3)},
}


@writers
@pytest.mark.parametrize("case", CASES)
def test_a_state_dict_gets_what_it_gets_from_dcp(tmp_path, writer, case):
    writer.save(values(2), checkpoint_id=tmp_path / "a")
    torchs.save(values(2), checkpoint_id=tmp_path / "b")
    dcp.load(got := CASES[case](), checkpoint_id=tmp_path / "a")
    torchs.load(wanted := CASES[case](), checkpoint_id=tmp_path / "b")
    assert_same(got, wanted)


def test_a_tensor_on_the_meta_device_gets_memory(root):
    dcp.save(weights(), checkpoint_id=root)
    dcp.load(state := {"w": torch.empty(3, device="meta")}, checkpoint_id=root)
    assert_same(state, weights())


def test_tensors_are_filled_in_place_and_lists_are_replaced(root):
    dcp.save({"a": [1], "b": [2, 3], **weights()}, checkpoint_id=root)
    shared, tensor = [0], torch.zeros(3)
    dcp.load(state := {"a": shared, "b": shared, "w": tensor}, checkpoint_id=root)
    assert (state["a"], state["b"], shared, tensor.tolist()) == ([1], [2, 3], [0], [1, 1, 1])
    assert state["w"] is tensor


@writers
def test_one_error_lists_all_that_does_not_fit_and_nothing_is_changed(root, writer):
    writer.save({**weights(), "m": {"x": torch.ones(2), "y": torch.ones(2), "z": 1}}, checkpoint_id=root)
    state = weights(0.0) | {"m": {"x": torch.zeros(3), "y": torch.zeros(2).int(), "z": torch.zeros(2), "new": 0}}
    before = copy.deepcopy(state)
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(state, checkpoint_id=root)
    assert re.findall(r"^  (.*)", str(caught.value), re.MULTILINE) == [
        "m.x: stored [2], wanted [3]",
        "m.y: stored torch.float32, wanted torch.int32",
        "m.z: stored a int, wanted [2]",
        "m.new: not stored",
    ]
    assert_same(state, before)


@writers
def test_a_partial_load_leaves_what_is_not_stored_and_still_checks_shapes(root, writer):
    writer.save(weights(), checkpoint_id=root)
    with pytest.raises(tk.MismatchError, match="allow_partial_load=True"):
        dcp.load(state := weights(0.0) | {"new": torch.zeros(1), "n": 5}, checkpoint_id=root)
    dcp.load(state, checkpoint_id=root, **PARTIAL)
    assert_same(state, weights() | {"new": torch.zeros(1), "n": 5})
    with pytest.raises(tk.MismatchError, match=r"wanted \[4\]"):
        dcp.load({"w": torch.zeros(4)}, checkpoint_id=root, **PARTIAL)
    with pytest.raises(tk.MismatchError, match="nothing would be restored"):
        dcp.load({"other": torch.zeros(3)}, checkpoint_id=root, **PARTIAL)


@writers
def test_without_flattening_a_dict_is_one_value(root, writer):
    state = {"log": {"a": 1, "b": weights()}, "by epoch": {2: 0.5}}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    writer.save(state, checkpoint_id=root, planner=planner)
    got = {"log": {}, "by epoch": {}}
    dcp.load(got, checkpoint_id=root, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    assert_same(got, state)


@pytest.mark.parametrize("entry", [lambda optimizer: optimizer, lambda optimizer: optimizer.state_dict()])
def test_moments_that_a_new_optimizer_does_not_ask_for_are_told_of(root, entry):
    dcp.save({"optim": entry(train(make_state())["optim"])}, checkpoint_id=root)
    with pytest.warns(tk.CheckpointWarning, match=r"not loaded: optim\.state\.0\.step"):
        dcp.load({"optim": entry(make_state()["optim"])}, checkpoint_id=root)
    dcp.load({"optim": entry(make_state()["optim"])}, checkpoint_id=root, **PARTIAL)


class Phase(enum.Enum):
    WARM = 1
    HOT = 2


def test_a_value_gets_its_class_from_the_live_one_or_is_told_of(root):
    dcp.save({"run": {"phase": Phase.HOT}}, checkpoint_id=root)
    dcp.load(state := {"run": {"phase": Phase.WARM}}, checkpoint_id=root)
    assert state == {"run": {"phase": Phase.HOT}}
    with pytest.warns(tk.CheckpointWarning, match="run.phase: stored from a Phase"):
        dcp.load({"run": {"phase": None}}, checkpoint_id=root)


class Unknown:
    pass


def test_a_pickled_object_is_refused_when_it_is_saved_and_when_it_is_asked_for(root):
    state = weights() | {"object": Unknown(), "ratio": Fraction(1, 3)}
    with pytest.raises(tk.UnsupportedError, match="object"):
        dcp.save(state, checkpoint_id=root)
    torchs.save(state, checkpoint_id=root)
    with pytest.warns(tk.CheckpointWarning, match="allow-list"):
        with pytest.raises(tk.MismatchError, match="object: is a pickled object"):
            dcp.load(state, checkpoint_id=root)
        assert loaded(root) == 1


def test_save_returns_the_metadata_that_dcp_returns(tmp_path):
    ours, theirs = (module.save(values(2), checkpoint_id=tmp_path / module.__name__) for module in (dcp, torchs))
    assert isinstance(ours, torchs.Metadata)
    assert (
        ours.state_dict_metadata == pickle.loads(pickle.dumps(ours)).state_dict_metadata == theirs.state_dict_metadata
    )
    assert ours.storage_meta.checkpoint_id == str(theirs.storage_meta.checkpoint_id).replace(
        torchs.__name__, dcp.__name__
    )


@pytest.mark.parametrize(
    "stager",
    [
        lambda: None,
        BlockingAsyncStager,
        lambda: DefaultStager(StagingOptions(False, False, False, False)),
        lambda: DefaultStager(StagingOptions(False, False, True, False)),
    ],
)
def test_async_save_returns_what_dcp_returns_with_that_stager(tmp_path, stager):
    theirs = torchs.async_save(weights(), checkpoint_id=tmp_path / "a", async_stager=stager())
    process = AsyncCheckpointerType.PROCESS
    ours = dcp.async_save(
        weights(), checkpoint_id=tmp_path / "b", async_stager=stager(), async_checkpointer_type=process
    )
    assert isinstance(ours, AsyncSaveResponse if isinstance(theirs, AsyncSaveResponse) else Future)
    ours, theirs = (getattr(returned, "upload_completion", returned).result() for returned in (ours, theirs))
    assert ours.state_dict_metadata == theirs.state_dict_metadata


def test_writers_and_readers_give_the_path_unless_checkpoint_id_does(tmp_path):
    tuned = {"thread_count": 4, "single_file_per_rank": False, "sync_files": False, "cache_staged_state_dict": True}
    writer = dcp.FileSystemWriter(tmp_path / "a", **tuned)
    dcp.save(weights(1.0), storage_writer=writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
    dcp.async_save(weights(2.0), storage_writer=writer, checkpoint_id=tmp_path / "b")
    dcp.save_state_dict(weights(3.0), FsspecWriter(f"file://{tmp_path}/c"), no_dist=True)
    reader = dcp.FileSystemReader(tmp_path / "a")
    assert [loaded(None, storage_reader=reader), loaded(tmp_path / "b", storage_reader=reader)] == [1, 2]
    dcp.load_state_dict(state := weights(), FsspecReader(f"file://{tmp_path}/c"))
    assert_same(state, weights(3.0))


class MyPlanner(torchs.DefaultSavePlanner):
    pass


class MyStager(BlockingAsyncStager):
    pass


REFUSED = {
    "planner is a MyPlanner": lambda at: dcp.save(weights(), checkpoint_id=at, planner=MyPlanner()),
    "planner is a DefaultSavePlanner": lambda at: loaded(at, planner=dcp.DefaultSavePlanner()),
    "async_stager is a MyStager": lambda at: dcp.async_save(weights(), checkpoint_id=at, async_stager=MyStager()),
    "async_checkpointer_type is a str": lambda at: dcp.async_save({}, checkpoint_id=at, async_checkpointer_type="x"),
    "is a HuggingFaceStorageWriter": lambda at: dcp.save({}, storage_writer=dcp.HuggingFaceStorageWriter(str(at))),
    "is a HuggingFaceStorageReader": lambda at: dcp.load({}, storage_reader=dcp.HuggingFaceStorageReader(str(at))),
    "use_collectives=False": lambda at: dcp.save(weights(), checkpoint_id=at, use_collectives=False),
    "_extensions": lambda at: dcp.save({}, storage_writer=dcp.FileSystemWriter(at, _extensions=[ZStandard()])),
    "auto_mkdir": lambda at: dcp.save(weights(), storage_writer=FsspecWriter(f"file://{at}", auto_mkdir=True)),
    "coordinator_rank=1": lambda at: dcp.save_state_dict(weights(), dcp.FileSystemWriter(at), coordinator_rank=1),
    "have the name a.b": lambda at: dcp.save({"a.b": 1, "a": {"b": 2}}, checkpoint_id=at),
    "not a Linear": lambda at: dcp.save(torch.nn.Linear(1, 1), checkpoint_id=at),
    "Pass checkpoint_id or storage_writer": lambda at: dcp.save(weights()),
    "no checkpoint at": loaded,
}


@pytest.mark.parametrize("named", REFUSED)
def test_anything_else_is_refused_by_name(root, named):
    with pytest.raises((TypeError, ValueError, tk.NotFoundError), match=re.escape(named)):
        REFUSED[named](root)
    assert not root.exists()


def test_damage_is_an_error(root):
    dcp.save(weights(), checkpoint_id=root)
    flip(next(root.glob("*.safetensors")))
    with pytest.raises(tk.CorruptError):
        loaded(root)


def moment(state):
    return state["optim"].state[state["model"][3].weight]["exp_avg"]


def test_moments_are_copied_in_the_background_and_the_next_step_waits_for_that(root):
    state = train(make_state(width=128))
    wanted = frozen(for_dcp(state))
    with held_up() as has_waited:
        future = dcp.async_save(for_dcp(state), checkpoint_id=root)
        state["model"][3].weight.data.zero_()
        assert not has_waited.is_set()
        train(state)
        assert has_waited.is_set()
    future.result()
    assert_same(tk.load(root), wanted)


def test_a_moment_may_change_outside_a_step_only_once_staging_is_complete(root):
    state, stager = train(make_state(width=128)), DefaultStager(StagingOptions(False, False, True, False))
    wanted = frozen(for_dcp(state))
    with held_up():
        dcp.async_save(for_dcp(state), checkpoint_id=root, async_stager=stager).staging_completion.result()
        moment(state).add_(1)
    assert_same(tk.load(root), wanted)
    with held_up():
        dcp.async_save(for_dcp(state), checkpoint_id=root)
        moment(state).add_(1)
    # Nobody has asked the future, so the next call tells.
    with pytest.raises(tk.CheckpointError, match="wait for the save first"):
        dcp.save(weights(), checkpoint_id=root)
    assert_same(tk.load(root), wanted)


def test_a_write_through_data_fails_the_save_too(root):
    state = train(make_state(width=128))
    with held_up():
        future = dcp.async_save(for_dcp(state), checkpoint_id=root)
        moment(state).data.mul_(0.5)
    with pytest.raises(tk.CheckpointError, match="exp_avg was changed outside"):
        future.result()


def test_the_moments_of_an_optimizer_that_is_not_torchs_own_are_copied_at_once(root):
    class Own(torch.optim.AdamW):
        __hash__ = None

    state = make_state(width=128)
    state["optim"] = Own(state["model"].parameters())
    wanted = frozen({"optim": train(state)["optim"]})
    with held_up():
        future = dcp.async_save({"optim": state["optim"]}, checkpoint_id=root)
        moment(state).add_(1)
    future.result()
    assert_same(tk.load(root), wanted)


def test_a_compiled_step_is_not_broken_into():
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    explained = torch._dynamo.explain(torch.optim.SGD(model.parameters()).step)()
    assert explained.graph_count == 1
    assert not [reason for reason in explained.break_reasons if "stepped.py" in str(reason.user_stack)]


def test_staging_memory_is_kept_between_calls(tmp_path):
    state = {"w": torch.ones(64 << 20, dtype=torch.uint8)}
    with mock.patch.object(arena, "allocate", wraps=arena.allocate) as allocate:
        dcp.async_save(state, checkpoint_id=tmp_path / "a").result()
        first = allocate.call_count
        dcp.save(weights(), checkpoint_id=tmp_path / "b")
        allocate.reset_mock()
        dcp.async_save(state, checkpoint_id=tmp_path / "c").result()
    assert first and not allocate.call_count
