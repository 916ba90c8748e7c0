"""A mirror in a second folder: what reaches it, and what happens when it is slow or down."""

import itertools
import math
import os
import signal
import threading
import time
from contextlib import ExitStack

import pytest
import torch

import tensorkeep as tk
from tensorkeep.runtime import interrupts, log
from tensorkeep.storage.files import LocalWriter
from tensorkeep.storage.local import LocalStore
from tests.children import PATIENCE, child, in_child, receive
from tests.roots import contents, file_of, fill, resumed, steps, weights
from tests.run.mirrors import arrived, gated, largest, lora, save, unplugged, until
from tests.training import assert_same, flip

pytestmark = pytest.mark.filterwarnings("ignore:The mirror .* cannot take")


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def test_a_mirror_that_keeps_up_has_the_same_bytes_as_the_root_under_keep(root, mirror):
    state = weights()
    with tk.Checkpointer(root, state, keep=2, mirror=mirror) as ckpt:
        for step in range(1, 5):
            save(ckpt, state, step, tag="first" if step == 1 else None)
            arrived(mirror, step)

    assert steps(mirror) == [1, 3, 4]
    assert contents(mirror) == contents(root)
    assert file_of(mirror, "checkpoint_4/*.safetensors").stat().st_nlink == 1


def test_a_slow_mirror_holds_up_no_save_and_skips_to_the_newest(root, mirror):
    state = weights()
    with gated() as gate, tk.Checkpointer(root, state, mirror=mirror) as ckpt:
        for step in range(1, 6):
            save(ckpt, state, step)
            gate.wait_for(1)
        ckpt.wait()
        assert steps(mirror) == []
        gate.let(9)

    assert steps(mirror) == [1, 5] and resumed(mirror) == 5


def test_what_is_tagged_best_a_multiple_or_the_last_without_nan_is_not_skipped(root, mirror):
    state, keep = weights(), [1, tk.Best("loss", "min"), tk.MultipleOf(5)]
    with gated() as gate, tk.Checkpointer(root, state, keep=keep, mirror=mirror) as ckpt:
        for step, loss in enumerate([5, 4, 3, 1, 2, 2, 2], 1):
            save(ckpt, state, step, metrics={"loss": loss}, tag="two" if step == 2 else None)
            gate.wait_for(1)
        state["w"].data.fill_(math.nan)
        with pytest.warns(match="NaN"):
            ckpt.save(8).result()
        gate.let(9)

    assert sorted(gate.begun) == [1, 2, 4, 5, 7, 8]
    assert steps(mirror) == steps(root) == [2, 4, 5, 7, 8]


def test_the_newest_and_the_backlog_take_turns_while_saves_outpace_the_mirror(root, mirror):
    state = weights()
    with gated() as gate, tk.Checkpointer(root, state, mirror=mirror) as ckpt:
        save(ckpt, state, 0)
        for turn in range(1, 5):
            gate.wait_for(turn)
            save(ckpt, state, 10 * turn, tag=f"tag {turn}")
            save(ckpt, state, 10 * turn + 1)
            gate.let()
        gate.wait_for(5)
        assert gate.begun == [0, 10, 21, 20, 41]
        gate.let(9)

    assert steps(mirror) == [0, 10, 20, 21, 30, 40, 41]


@pytest.mark.parametrize("later", [(2, 3), (1, 1), (2, 1)], ids=["pruned", "replaced", "pruned and saved again"])
def test_a_copy_outlives_its_checkpoint_in_the_root_and_then_frees_the_space(root, mirror, later):
    state = weights()
    with gated() as gate, tk.Checkpointer(root, state, keep=1, mirror=mirror) as ckpt:
        save(ckpt, state, 1)
        gate.wait_for(1)
        state["w"].data.fill_(7)
        for step in later:
            ckpt.save(step).result()
        assert steps(root) == [later[-1]]
        gate.let()
        gate.wait_for(2)
        assert resumed(mirror) == 1
        gate.let()

    assert contents(mirror) == contents(root)
    assert len(contents(root)) == 4 and tk.load(mirror)["w"].tolist() == [7] * 8


def test_a_frozen_base_is_sent_once_also_over_a_restart_and_damage_to_it_does_not_spread(root, mirror):
    def run(count):
        for step, state in lora(root, count, mirror=mirror):
            arrived(mirror, step)
            assert_same(tk.load(mirror), {name: value.data for name, value in state.items()})
        return largest(mirror / f"checkpoint_{step}")

    assert run(2).stat().st_nlink == 2
    assert run(1).stat().st_nlink == 3
    flip(largest(mirror / "checkpoint_3"))
    assert run(1).stat().st_nlink == 1


def test_without_reuse_the_mirror_shares_no_file(root, mirror):
    for step, _ in lora(root, 2, mirror=mirror, reuse=False, compress=True):
        arrived(mirror, step)

    assert largest(mirror / "checkpoint_2").stat().st_nlink == 1
    assert contents(mirror) == contents(root)


def test_damage_in_the_root_is_not_mirrored_and_close_says_so(root, mirror):
    state = weights()
    with gated() as gate, pytest.warns(match="checkpoint_2 is not copied"):
        ckpt = tk.Checkpointer(root, state, mirror=mirror)
        gate.let()
        save(ckpt, state, 1)
        arrived(mirror, 1)
        save(ckpt, state, 2)
        flip(file_of(root, "checkpoint_2/*.safetensors"))
        gate.let()
        with pytest.raises(tk.CorruptError, match=r"lacks checkpoint_2.*wrong checksum in w"):
            ckpt.close()

    assert os.listdir(mirror) == ["checkpoint_1"]


def test_a_mirror_that_is_down_is_reported_once_and_filled_when_it_is_back(root, mirror, recwarn):
    state = weights()
    with tk.Checkpointer(root, state, mirror=mirror) as ckpt:
        with unplugged(mirror):
            for step in (1, 2, 3):
                save(ckpt, state, step, tag="two" if step == 2 else None)
                until(lambda: len(recwarn))
            ckpt.wait()
        until(lambda: steps(mirror)[-2:] == [2, 3])

    assert [str(mirror) in str(warning.message) for warning in recwarn] == [True]


def test_close_gives_up_on_a_mirror_that_stays_down_and_the_next_run_catches_up_without_a_save(root, mirror):
    with (
        unplugged(mirror),
        pytest.raises(tk.StorageError, match=r"lacks checkpoint_3, checkpoint_1\..*Nothing is lost"),
    ):
        state = weights()
        with tk.Checkpointer(root, state, mirror=mirror) as ckpt:
            for step in (1, 2, 3):
                save(ckpt, state, step, tag="one" if step == 1 else None)
    ckpt.close()

    fill(root, [], mirror=mirror)

    assert steps(mirror) == [1, 3] and resumed(mirror) == 3


def test_close_gives_up_on_a_mirror_that_hangs_and_the_copy_commits_nothing_later(root, mirror):
    with gated(), pytest.raises(tk.StorageError, match=r"lacks checkpoint_1.*Nothing has moved for 0.2 s"):
        fill(root, [1], mirror=mirror, timeout=0.2)
    until(lambda: not any(thread.name.startswith("tensorkeep-mirror") for thread in threading.enumerate()))

    assert steps(mirror) == []


def test_the_first_ctrl_c_ends_the_wait_for_a_mirror_that_hangs(root, mirror):
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with gated(), interrupts.held():
            ckpt = tk.Checkpointer(root, weights(), mirror=mirror)
            ckpt.save(1).result()
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                ckpt._destination.uploader.drain(1)

    in_child(work)


def test_a_failing_mirror_does_not_hide_the_error_that_ends_training(root, mirror, caplog):
    with unplugged(mirror), pytest.raises(ZeroDivisionError), tk.Checkpointer(root, weights(), mirror=mirror) as ckpt:
        ckpt.save(1)
        raise ZeroDivisionError

    assert "lacks checkpoint_1" in caplog.text


@pytest.mark.parametrize("is_down", [False, True])
def test_a_preempted_run_waits_for_the_mirror_and_exits_as_preempted_either_way(root, mirror, is_down, caplog):
    if is_down:
        mirror.write_text("in the way")
    with pytest.raises(tk.Preempted), tk.Checkpointer(root, weights(4), every=100, mirror=mirror) as ckpt:
        signal.raise_signal(signal.SIGUSR1)
        try:
            ckpt.maybe_save(4)
        finally:
            assert "lacks checkpoint_4" in caplog.text if is_down else resumed(mirror) == 4


def test_a_normal_exit_without_close_waits_for_the_mirror(root, mirror):
    # Never left in the child, so that the gate outlasts its main thread.
    stack = ExitStack()

    def train(pipe):
        turns, state = stack.enter_context(gated()), weights()
        ckpt = tk.Checkpointer(root, state, keep=1, mirror=mirror)
        for step in (1, 2, 3):
            save(ckpt, state, step)

        def let_after_the_end():
            until(lambda: not threading.main_thread().is_alive())
            time.sleep(0.2)
            turns.let(9)

        threading.Thread(target=let_after_the_end, daemon=True).start()

    with child(train) as (process, _):
        process.join(PATIENCE)
        assert process.exitcode == 0

    assert resumed(mirror) == 3 and os.listdir(root) == ["checkpoint_3"]


def test_a_normal_exit_does_not_wait_for_ever_on_a_mirror_that_hangs(root, mirror):
    def train(pipe):
        write = LocalWriter.write
        LocalWriter.write = lambda self, *a: time.sleep(9999) if mirror in self._path.parents else write(self, *a)
        log.logger.error = lambda _, error: pipe.send(str(error))
        tk.Checkpointer(root, {"w": torch.zeros(9 << 20)}, mirror=mirror, timeout=0.5).save(1)

    with child(train) as (process, pipe):
        assert "lacks checkpoint_1" in receive(pipe)
        process.join(PATIENCE)
        assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*just before its commit")
def test_a_kill_at_any_step_of_a_copy_leaves_the_mirror_good_and_the_next_run_finishes_it(tmp_path):
    def train(pipe):
        def fatal(function):
            def call(self, *arguments, **options):
                result = function(self, *arguments, **options)
                if mirror in self.path.parents and next(calls) == last_call:
                    os.kill(os.getpid(), signal.SIGKILL)
                return result

            return call

        calls = itertools.count()
        for name in ("create", "put", "sync", "commit", "delete"):
            setattr(LocalStore, name, fatal(getattr(LocalStore, name)))
        fill(root, [2], keep=1, mirror=mirror)

    for last_call in itertools.count():
        root, mirror = tmp_path / f"root{last_call}", tmp_path / f"mirror{last_call}"
        fill(root, [1], keep=1, mirror=mirror)
        with child(train) as (process, _):
            process.join(PATIENCE)
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL and resumed(mirror) in (1, 2)
        fill(root, [], keep=1, mirror=mirror)
        assert resumed(mirror) == 2
        fill(root, [3], keep=1, mirror=mirror)
        assert contents(mirror) == contents(root)
    assert last_call > 6


def test_a_second_writer_leaves_the_mirror_alone_and_says_so(root, mirror, tmp_path):
    state = weights()
    with tk.Checkpointer(root, state, keep=1, mirror=mirror) as first:
        save(first, state, 1)
        arrived(mirror, 1)
        with pytest.raises(tk.StorageError, match="locked by another writer"):
            fill(tmp_path / "second", [9], keep=1, mirror=mirror)
        save(first, state, 2)

    assert steps(mirror) == [2]


def test_a_reader_does_not_write_to_the_mirror_of_a_live_run(root, mirror):
    state = weights()
    with tk.Checkpointer(root, state) as trainer:
        save(trainer, state, 1)
        fill(root, [], mirror=mirror)

    assert not mirror.exists()


def test_the_root_itself_is_refused_as_its_mirror_however_it_is_spelled(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    for spelling in (root, f"{root}/", f"file://{root}", tmp_path / "link", root / "x" / ".."):
        with pytest.raises(ValueError, match="is the root itself"):
            tk.Checkpointer(root, weights(), mirror=spelling)
