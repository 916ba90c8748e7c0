"""Cases for three nodes, run in one launch. Each has a folder for every disk, and may move ranks to other disks."""

import gc
import os
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import tensorkeep as tk
from tensorkeep.engine.write.job import Job
from tensorkeep.run import history, tagging
from tensorkeep.run.copying import Copier
from tensorkeep.storage.local import LocalStore
from tests.children import PATIENCE
from tests.peers.nodes import join
from tests.roots import entries
from tests.training import assert_same, flip

CASES = []


def case(function):
    CASES.append(function)
    return function


def whole(step):
    return torch.arange(3 * 1000.0).view(3, 1000) + step


def make(step):
    rank = dist.get_rank()
    return {
        "sharded": DTensor.from_local(whole(step)[rank : rank + 1].clone(), MESH, [Shard(0)]),
        "everywhere": torch.nn.ParameterList([torch.full((50,), float(step + n)) for n in range(6)]),
        "own": [rank, step],
    }


def save(ckpt, state, step, **options):
    state.update(make(step))
    return ckpt.save(step, **options).result()


def check(state, step):
    assert_same(state["sharded"].full_tensor(), whole(step))
    assert_same(state["everywhere"].state_dict(), make(step)["everywhere"].state_dict())
    assert state["own"] == [dist.get_rank(), step]


@contextmanager
def job(folder, disks, replicas=1, **options):
    """A job whose ranks are on these disks, a letter each."""
    disk = folder / disks[dist.get_rank()]
    disk.mkdir(parents=True, exist_ok=True)
    os.chdir(disk)
    state = make(-1)
    with tk.Checkpointer("run", state, replicas=replicas, **options) as ckpt:
        yield ckpt, state
    dist.barrier()


def once(action, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def held(folder, disk, step):
    """The ranks whose files a disk has."""
    return sorted(int(file.stem.split("-")[1]) for file in (folder / disk / f"run/checkpoint_{step}").glob("*.index"))


def listed(folder, disk):
    return entries(folder / disk / "run")


def helper():
    (child,) = psutil.Process().children()
    return child


@case
def a_run_survives_one_lost_node_after_another_in_any_order(folder):
    with job(folder, "abc", keep=2) as (ckpt, state):
        assert not ckpt.restore()
        assert {c.laddr.ip for c in helper().net_connections() if c.status == "LISTEN"} <= {
            "::ffff:127.0.0.1",
            "127.0.0.1",
        }
        for step in (1, 2, 3, 4):
            save(ckpt, state, step, tag="first" if step == 1 else None)
            assert [held(folder, disk, step) for disk in "abc"] == [[0, 2], [0, 1], [1, 2]]
        for disk in "abc":
            assert listed(folder, disk) == ["checkpoint_1", "checkpoint_3", "checkpoint_4"]
    assert not psutil.Process().children()
    once(shutil.rmtree, folder / "a")
    with job(folder, "dcb") as (ckpt, state):
        with pytest.raises(tk.CheckpointError, match="start_over"):
            ckpt.save()
        assert ckpt.restore().step == 4
        check(state, 4)
    # No save has come between the two losses.
    once(shutil.rmtree, folder / "b")
    with job(folder, "ced", keep=1) as (ckpt, state):
        for which, step in (("first", 1), (3, 3), (None, 4)):
            assert ckpt.restore(which).step == step
            check(state, step)
        assert ckpt.save().result().step == 5
        for disk in "ced":
            assert listed(folder, disk) == ["checkpoint_1", "checkpoint_5"]


@case
def damage_and_kills_are_made_up_for_by_the_other_copy(folder):
    def files(disk, step, pattern):
        return list((folder / disk / f"run/checkpoint_{step}").glob(pattern))

    with job(folder, "abc") as (ckpt, state):
        for step in (1, 2):
            save(ckpt, state, step)
        old = files("b", 2, "manifest.json")[0].read_bytes()
        save(ckpt, state, 2)
        # As after a kill between the nodes' commits of a step that is saved again.
        once(lambda: (files("a", 2, "manifest.json")[0].write_bytes(old), files("b", 2, "manifest.json")[0].unlink()))
        once(lambda: [flip(file) for file in files("a", 2, "*-0-*") + files("b", 2, "*-1.index")])
        state.update(make(-1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert ckpt.restore().step == 2
        check(state, 2)
        assert dist.get_rank() or any("Another node's is read" in str(warning.message) for warning in caught)
        assert len({files(disk, 2, "manifest.json")[0].read_bytes() for disk in "abc"}) == 1
        once(lambda: [flip(file) for file in files("b", 2, "*-0-*")])
        assert ckpt.restore().step == 1
        check(state, 1)
        once(lambda: [shutil.rmtree(folder / disk / "run") for disk in "bc"])
        with pytest.raises(tk.CorruptError, match="no node has the files of rank 1"):
            ckpt.restore()
        check(state, 1)


@case
def a_save_waits_for_its_copies_and_fails_without_them(folder):
    with job(folder, "abc", keep=1) as (ckpt, state):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            helper().send_signal(number)
        save(ckpt, state, 1)
        with mock.patch(
            "tensorkeep.engine.write.job.Job.write", autospec=True, side_effect=after(gate := threading.Event())
        ):
            future = ckpt.save(2)
            dist.barrier()
            if dist.get_rank() == 1:
                helper().suspend()
            dist.barrier()
            gate.set()
            with pytest.raises(TimeoutError):
                future.result(1)
        assert not list(folder.glob("*/run/checkpoint_2/manifest.json"))
        dist.barrier()
        helper().resume()
        future.result()
        with pytest.raises(tk.StorageError, match="locked by another writer"):
            tk.Checkpointer("run", {}, group="self", start_over=True).save()
        with mock.patch(
            "tensorkeep.engine.write.job.Job.write", autospec=True, side_effect=after(gate := threading.Event())
        ):
            ckpt.save(3)
            dist.barrier()
            if dist.get_rank() == 2:
                helper().kill()
            dist.barrier()
            gate.set()
            with pytest.raises(tk.StorageError, match="node of rank 2 does not answer"):
                ckpt.wait()
        assert {path.parent.name for path in folder.glob("*/run/*/manifest.json")} == {"checkpoint_2"}
        if dist.get_rank() == 0:
            helper().kill()
        with pytest.raises(tk.StorageError, match="replicas of rank 0 has ended"):
            ckpt.save(4)


def after(gate):
    write = Job.write
    return lambda *arguments: gate.wait(PATIENCE) and write(*arguments)


@case
def ranks_that_share_a_disk_are_one_node_and_one_node_is_enough_to_go_on(folder):
    with job(folder, "aab", compress=True) as (ckpt, state):
        assert len(psutil.Process().children()) == (dist.get_rank() != 1)
        for step in (1, 2):
            state["base"] = torch.nn.Parameter(torch.randn(1 << 20, generator=torch.manual_seed(0)), False)
            save(ckpt, state, step)
        for disk in "ab":
            assert held(folder, disk, 2) == [0, 1, 2]
            largest = max((folder / disk / "run/checkpoint_2").iterdir(), key=lambda file: file.stat().st_size)
            assert largest.stat().st_nlink == 2
            assert_same(tk.load(folder / disk / "run")["sharded"], whole(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with job(folder, "bbb") as (ckpt, state):
            assert not psutil.Process().children()
            assert ckpt.restore().step == 2
            check(state, 2)
            save(ckpt, state, 3)
    assert dist.get_rank() or any("makes no copies" in str(warning.message) for warning in caught)


@case
def a_run_goes_on_with_fewer_ranks_and_then_with_more(folder):
    pair = dist.new_group([0, 1])
    mesh = DeviceMesh("cpu", [0, 1])

    def halves(step):
        return {"sharded": distribute_tensor(whole(step), mesh, [Shard(1)], src_data_rank=None), "own": [step]}

    with job(folder, "abc") as (ckpt, state):
        save(ckpt, state, 1)
    if dist.get_rank() < 2:
        # Rank 0's old disk is left out, and still has the first checkpoint when it comes back.
        os.chdir(folder / "cb"[dist.get_rank()])
        state = halves(-1) | {"own": None}
        with tk.Checkpointer("run", state, replicas=1, keep=1, group=pair) as ckpt, pytest.warns(match="bit for bit"):
            assert ckpt.restore().step == 1
            assert_same(state["sharded"].to_local(), halves(1)["sharded"].to_local())
            assert state["own"] == [0, 1]
            assert [held(folder, disk, 1) for disk in "bc"] == [[0, 1, 2]] * 2
            state.update(halves(2))
            ckpt.save(2)
    once(shutil.rmtree, folder / "c")
    with job(folder, "adb", keep=1) as (ckpt, state):
        assert ckpt.restore(only=["sharded", "own"]).step == 2
        assert_same((state["sharded"].full_tensor(), state["own"]), (whole(2), [2]))
        assert sorted(rank for disk in "adb" for rank in held(folder, disk, 2)) == [0, 0, 1, 1]
        save(ckpt, state, 3)
    assert [listed(folder, disk) for disk in "adb"] == [["checkpoint_3"]] * 3
    assert not list(folder.glob("*/run/*/*.draft"))


@case
def the_mirror_gets_every_nodes_files_and_stands_in_when_too_much_is_gone(folder):
    (disk := folder / "abc"[dist.get_rank()]).mkdir(parents=True)
    os.chdir(disk)
    state, copy = make(-1), Copier.copy

    def copy_late(*arguments, **options):
        time.sleep(2)
        copy(*arguments, **options)

    # Dropped and not closed, as at the end of a script.
    with mock.patch.object(Copier, "copy", copy_late):
        ckpt = tk.Checkpointer("run", state, replicas=1, mirror=folder / "mirror")
        save(ckpt, state, 1)
        deadline = time.monotonic() + PATIENCE
        while dist.get_rank() == 0 and not tk.checkpoints(folder / "mirror"):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        del ckpt
        while psutil.Process().children() or any("mirror" in thread.name for thread in threading.enumerate()):
            assert time.monotonic() < deadline
            gc.collect()
        # The mirror's lock goes with the last reference to it.
        gc.collect()
    once(lambda: [shutil.rmtree(folder / disk) for disk in "bc"])
    with job(folder, "ade", replicas=2, mirror=folder / "mirror") as (ckpt, state):
        assert ckpt.restore().checkpoint.path == str(folder / "mirror/checkpoint_1")
        check(state, 1)
        save(ckpt, state, 2)
        assert [held(folder, disk, 2) for disk in "ade"] == [[0, 1, 2]] * 3
    assert_same(tk.load(folder / "mirror")["sharded"], whole(2))


@case
def a_rescue_is_copied_to_other_nodes_too(folder):
    with pytest.raises(ZeroDivisionError), job(folder, "abc", rescue=True) as (ckpt, state):
        state.update(make(3))
        ckpt.maybe_save(3)
        raise ZeroDivisionError
    once(shutil.rmtree, folder / "a")
    with job(folder, "dbc") as (ckpt, state):
        assert ckpt.restore().step == 3
        check(state, 3)


@case
def a_tag_on_one_node_that_has_all_files_protects_the_checkpoint_on_all(folder):
    def tag():
        store = LocalStore(folder / "b/run/checkpoint_1")
        tagging.tag(store, history.read_manifest(store).attempt, "mine")

    with job(folder, "abc", replicas=2, keep=1) as (ckpt, state):
        save(ckpt, state, 1)
        once(tag)
        save(ckpt, state, 2), save(ckpt, state, 3)
    assert [listed(folder, disk) for disk in "abc"] == [["checkpoint_1", "checkpoint_3"]] * 3
    with job(folder, "abc", replicas=2) as (ckpt, state):
        assert ckpt.restore("mine").step == 1
        check(state, 1)


if __name__ == "__main__":
    results, me = Path(sys.argv[1]), join()
    MESH = init_device_mesh("cpu", (3,))
    for function in CASES:
        try:
            function(results / function.__name__)
        except BaseException:
            (results / f"{function.__name__}-{me}").write_text(traceback.format_exc())
            raise
        dist.barrier()
        (results / f"{function.__name__}-{me}").write_text("passed")
