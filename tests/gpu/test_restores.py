"""A restore comes after the work that is queued, and is done when it returns."""

import warnings

import pytest
import torch

import tensorkeep as tk
from tensorkeep.format import composite
from tensorkeep.storage.local import LocalStore
from tests.gpu.device import DEVICE, IS_SIMULATED, build, counted, lag, side_stream, slow_copies, train
from tests.training import assert_same, frozen


def test_a_restore_comes_after_the_work_that_is_queued(root):
    tk.save({"t": torch.ones(1 << 22)}, root)
    with side_stream():
        live = torch.zeros(1 << 22, device=DEVICE)
        lag(0.5)
        live += 5
        tk.restore({"t": live}, root)
        assert live.unique().tolist() == [1]


def test_a_load_does_not_take_memory_that_queued_work_still_writes_to(root):
    tk.save({"t": torch.ones(1 << 20)}, root)
    with side_stream():
        freed = torch.zeros(1 << 20, device=DEVICE)
        lag(0.5)
        freed += 5
        address = freed.data_ptr()
        del freed
        loaded = tk.load(root, map_location=DEVICE)["t"]
        assert loaded.data_ptr() == address and loaded.unique().tolist() == [1]


def values_at_once(tensor):
    """As a kernel that is launched right now finds them."""
    return tensor.clone().cpu()


@pytest.mark.parametrize("compress", [False, True])
def test_a_restore_copies_from_pinned_memory_while_it_reads_on(compress, root, monkeypatch):
    monkeypatch.setattr(LocalStore, "request", 1 << 20)
    monkeypatch.setattr(LocalStore, "threads", 2)
    wanted = torch.arange(1 << 22, dtype=torch.int32)
    tk.save({"t": wanted, "small": wanted[:3], "host": wanted[:5]}, root, compress=compress)
    live = {"t": torch.zeros_like(wanted, device=DEVICE), "small": torch.zeros_like(wanted[:3], device=DEVICE)}
    live["host"] = torch.zeros_like(wanted[:5])
    slow_copies(0.03)
    with counted() as counts:
        tk.restore(live, root)
    assert torch.equal(values_at_once(live["t"]), wanted)
    assert (live["small"].tolist(), live["host"].tolist()) == ([0, 1, 2], [0, 1, 2, 3, 4])
    if IS_SIMULATED:
        assert counts["h2d_async"] >= 4 and (counts["h2d_blocking"], counts["syncs"]) == (0, 1)


def test_a_restore_fills_strided_tensors_and_a_model_on_meta(root):
    old, stored = train(build()), torch.randn(512, 1024)
    tk.save(old | {"t": stored}, root)
    new, live = build(1, "meta"), torch.zeros(1024, 512, device=DEVICE).t()
    slow_copies(0.02)
    tk.restore(new | {"t": live}, root, map_location=DEVICE)
    assert_same(values_at_once(live), stored)
    assert_same(frozen(new), frozen(old))
    assert {parameter.device for parameter in train(new)["model"].parameters()} == {live.device}


def test_another_tools_checkpoint_is_on_the_device_when_the_restore_returns(tmp_path):
    torch.save({"t": torch.ones(1 << 20)}, tmp_path / "other.pt")
    live = torch.zeros(1 << 20, device=DEVICE)
    slow_copies(0.3)
    tk.restore({"t": live}, tmp_path / "other.pt")
    assert values_at_once(live).unique().tolist() == [1]


@pytest.mark.parametrize("is_stored", [True, False], ids=["into plain", "from plain"])
@pytest.mark.parametrize("special", ["fused", "capturable"])
def test_another_implementation_of_an_optimizer_steps_on_as_with_load_state_dict(special, is_stored, root):
    stored, live = ({special: True}, {}) if is_stored else ({}, {special: True})
    old, new, wanted = train(build(**stored), 2), build(1, **live), build(2, **live)
    tk.save(old, root)
    for name, entry in old.items():
        wanted[name].load_state_dict(entry.state_dict())
    with warnings.catch_warnings(action="ignore", category=tk.CheckpointWarning):
        tk.restore(new, root)
    found = []
    for state in (new, wanted):
        torch.manual_seed(3)
        steps = [moments["step"].device for moments in train(state)["optim"].state.values()]
        found.append((steps, frozen(state)))
    assert found[0][0] == found[1][0]
    assert_same(found[0][1], found[1][1])


def test_the_habit_of_map_location_cpu_is_warned_of_at_the_restore(root):
    tk.save(train(build()), root)
    with pytest.warns(tk.CheckpointWarning, match=f"optim on cpu, but its parameters are on {DEVICE}:0"):
        tk.restore(build(), root, map_location="cpu")


def test_load_gives_cpu_tensors_unless_told_otherwise(root):
    generator = torch.Generator(DEVICE).manual_seed(1)
    tk.save({"t": torch.arange(4, device=DEVICE), "generator": generator}, root)
    assert tk.load(root)["t"].is_cpu
    loaded = tk.load(root, map_location=DEVICE)
    assert loaded["t"].device.type == DEVICE and loaded["t"].tolist() == [0, 1, 2, 3]
    assert_same(*(torch.rand(3, device=DEVICE, generator=g) for g in (loaded["generator"], generator)))


def test_a_generator_of_another_type_of_device_does_not_keep_a_checkpoint_from_loading():
    about = {"device": torch.device("xpu" if DEVICE == "cuda" else "cuda"), "state": bytes(range(16))}
    assert composite.assemble(composite.Composite("torch.Generator", about, {})).tolist() == list(range(16))
