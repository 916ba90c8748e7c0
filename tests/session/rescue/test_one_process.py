import gc
import logging
import os
import signal
import sys
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.engine.write.transfer import Transfer
from tensorkeep.session import stuck
from tensorkeep.session.rescue import rescuer
from tests.children import PATIENCE, child, in_child, receive
from tests.roots import contents, steps
from tests.session.rescue.parts import Boom, failing, logged
from tests.training import assert_same, flip, frozen, make_state, train


def advance(ckpt, state, last):
    for step in range(ckpt.restore().step + 1, last + 1):
        train(state)
        ckpt.maybe_save(step)


class Samples(torch.utils.data.Dataset):
    fails_at = None

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index == self.fails_at:
            raise Boom
        return torch.randn(8) + index


def run(root, seed, fail=None, workers=0):
    """Ten steps of two batches each, with a call after every batch. `fail(state)` is called before step 7."""
    state = make_state(seed, width=128)
    ema = state["ema"] = torch.optim.swa_utils.AveragedModel(state["model"])
    loader = state["data"] = tk.resumable(DataLoader(Samples(), 4, shuffle=True, num_workers=workers))
    with tk.Checkpointer(root, state, rescue=True) as ckpt:
        batches = 2 * (first := ckpt.restore().step)
        while True:
            for batch in loader:
                if fail and batches == 13:
                    fail(state)
                state["model"](batch).square().mean().backward()
                if (batches := batches + 1) % 2 == 0:
                    state["optim"].step()
                    state["optim"].zero_grad()
                    state["sched"].step()
                    ema.update_parameters(state["model"])
                ckpt.maybe_save(batches // 2)
                if batches == 20:
                    return first, frozen(state | {"data": loader.epoch, "rng": torch.get_rng_state()})


def boom(*_):
    raise Boom


FAILURES = {
    "forward": lambda state: state["model"][3].register_forward_hook(boom),
    "backward": lambda state: state["model"][0].weight.register_hook(boom),
    "Ctrl-C": lambda state: state["model"][3].register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT)),
    "exit": lambda state: sys.exit(1),
}


@pytest.mark.parametrize(("where", "workers"), [*((where, 0) for where in FAILURES), ("backward", 2)])
def test_a_failure_in_the_middle_of_accumulation_resumes_bit_for_bit(tmp_path, where, workers):
    _, wanted = run(tmp_path / "calm", 0, workers=workers)
    assert not (tmp_path / "calm").exists()
    with pytest.raises({"Ctrl-C": KeyboardInterrupt, "exit": SystemExit}.get(where, Boom)):
        run(tmp_path / "run", 0, FAILURES[where], workers)
    first, got = run(tmp_path / "run", 1, workers=workers)
    assert first == 6
    assert_same(got, wanted)


def test_a_sample_that_fails_is_loaded_again_by_the_next_run(tmp_path, monkeypatch):
    _, wanted = run(tmp_path / "calm", 0)
    with pytest.raises(Boom):
        run(tmp_path / "run", 0, lambda _: monkeypatch.setattr(Samples, "__getitem__", boom))
    monkeypatch.undo()
    first, got = run(tmp_path / "run", 1)
    assert first == 7
    assert_same(got, wanted)


def test_a_rescue_prunes_nothing_and_the_next_save_does(root, tmp_path):
    options = {"every": 4, "keep": 1, "mirror": tmp_path / "mirror"}
    with failing(root, state := make_state(), **options) as ckpt:
        advance(ckpt, state, 4)
        ckpt.wait()
        deadline = time.monotonic() + PATIENCE
        while not (tmp_path / "mirror/checkpoint_4/manifest.json").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        train(state)
        ckpt.maybe_save(5)
    assert steps(root) == steps(tmp_path / "mirror") == [4, 5]
    with tk.Checkpointer(root, state, rescue=True, **options) as ckpt:
        advance(ckpt, state, 8)
    assert steps(root) == steps(tmp_path / "mirror") == [8]


def test_a_failure_that_repeats_writes_nothing_more(root):
    with failing(root, state := make_state()) as ckpt:
        advance(ckpt, state, 3)
    before = contents(root)
    with failing(root, state := make_state()) as ckpt:
        advance(ckpt, state, 3)
    assert ckpt.lines == ["No rescue: no step has been finished in this run."]
    with failing(root, state := make_state(1), start_over=True) as ckpt:
        train(state)
        ckpt.maybe_save(3)
    assert ckpt.lines == [f"No rescue: {root}/checkpoint_3 is there already."]
    assert contents(root) == before


def test_the_save_in_flight_is_finished_and_not_replaced(root):
    with failing(root, state := make_state(), every=2) as ckpt:
        advance(ckpt, state, 1)
        train(state)
        saving = ckpt.maybe_save(2, metrics={"loss": 0.5})
    assert ckpt.lines == [f"No rescue: {root}/checkpoint_2 is there already."]
    assert saving.result().metrics == tk.open(root).metrics == {"loss": 0.5}


def test_a_checkpoint_that_the_restore_found_damaged_is_replaced(root):
    with tk.Checkpointer(root, state := make_state(), every=1) as ckpt:
        advance(ckpt, state, 2)
    flip(next((root / "checkpoint_2").glob("*.safetensors")))
    with failing(root, state := make_state()) as ckpt, pytest.warns(tk.CheckpointWarning, match="passed over"):
        advance(ckpt, state, 2)
    other = make_state(1)
    assert tk.restore(other, root).step == 2
    assert_same(frozen(other), frozen(state))


def test_a_root_of_an_earlier_run_is_left_alone(root):
    with tk.Checkpointer(root, state := make_state()) as ckpt:
        ckpt.save(100)
    with failing(root, state) as ckpt:
        train(state)
        ckpt.maybe_save(1)
    assert "has checkpoints of an earlier run" in ckpt.lines[0] and steps(root) == [100]


def test_a_restore_drops_the_mark_and_lossy_codecs_are_not_used(root):
    with failing(root, state := make_state(), codecs={"optim/*": "float16"}) as ckpt:
        advance(ckpt, state, 2)
    assert not tk.restore(make_state(), root).inexact
    with failing(root, state) as ckpt:
        advance(ckpt, state, 4)
        ckpt.restore()
    assert steps(root) == [2]


def test_calls_with_pending_gradients_leave_no_mark(root):
    with failing(root, state := make_state()) as ckpt:
        for step in (1, 2):
            train(state)
            state["model"](torch.randn(6, 8)).sum().backward()
            ckpt.maybe_save(step)
    assert ckpt.lines == ["No rescue: maybe_save() was called between backward() and the end of step()."]


@pytest.mark.parametrize("counts_batches", [False, True])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_calls_between_two_steps_leave_the_mark_in_place_though_no_gradient_shows(root, counts_batches, is_hidden):
    """As under FSDP2 without a sync, the gradients are kept where nothing looks."""
    inner = make_state()
    holder = mock.Mock(spec=["state_dict", "load_state_dict"], state_dict=inner["optim"].state_dict)
    state = {"model": inner["model"], "optim": holder if is_hidden else inner["optim"], "batches": 0}
    with failing(root, state) as ckpt:
        for state["batches"] in range(1, 11):
            train(inner, state["batches"] % 4 == 0)
            ckpt.maybe_save(state["batches"] if counts_batches else state["batches"] // 4)
    assert tk.load(root)["batches"] == 8


def test_a_call_before_the_first_step_leaves_no_mark(root):
    with failing(root, make_state()) as ckpt:
        ckpt.restore()
        ckpt.maybe_save(1)
    assert ckpt.lines == ["No rescue: no step has been finished in this run."]


def test_a_signal_during_a_fork_does_not_hang_the_rescue(root):
    """An exception in the hook that ends a fork leaves the lock of `logging` with the main thread."""

    def work():
        logging.getLogger("other").setLevel(logging.INFO)
        with failing(root, state := make_state(), timeout=PATIENCE * 2) as ckpt:
            advance(ckpt, state, 2)
            logging._lock.acquire()
        return ckpt.lines

    assert in_child(work) == ["Rescued step 2."]


def test_a_full_disk_does_not_hide_the_first_error(root):
    full = mock.patch.object(Transfer, "finish", side_effect=tk.StorageError("no space"))
    with full, failing(root, state := make_state(), every=2) as ckpt:
        advance(ckpt, state, 3)
    assert ckpt.lines == ["No rescue: no space."] and not steps(root)


def test_a_store_that_hangs_is_given_up_on(root):
    gate, finish = threading.Event(), Transfer.finish
    hanging = mock.patch.object(Transfer, "finish", lambda transfer: gate.wait(PATIENCE) and finish(transfer))
    with hanging, failing(root, state := make_state(), timeout=0.5) as ckpt:
        advance(ckpt, state, 3)
    assert ckpt.lines == ["No rescue: it has taken more than timeout, 0.5 s."]
    gate.set()
    for thread in threading.enumerate():
        if thread.name == "tensorkeep-rescue":
            thread.join()
    assert not steps(root)


def test_close_rescues_while_an_exception_is_handled_and_a_clean_end_saves_nothing(root):
    with pytest.raises(SystemExit), tk.Checkpointer(root, state := make_state(), rescue=True) as ckpt:
        advance(ckpt, state, 2)
        sys.exit()
    ckpt = tk.Checkpointer(root, state, rescue=True)
    advance(ckpt, state, 3)
    try:
        boom()
    except Boom:
        ckpt.close()
    assert steps(root) == [3]


def test_a_closed_or_dropped_checkpointer_keeps_no_tensor_and_no_signal(root):
    for close in (True, False):
        state = make_state(width=128)
        ckpt, weight = tk.Checkpointer(root, state, rescue=True), weakref.ref(state["model"][3].weight)
        advance(ckpt, state, 2)
        state.clear()
        ckpt = ckpt.close() or ckpt if close else None
        gc.collect()
        assert weight() is None
        assert signal.set_wakeup_fd(-1) == -1


def test_rescue_is_true_or_false(root):
    with pytest.raises(ValueError, match="rescue is True or False, not 'yes'"):
        tk.Checkpointer(root, {}, rescue="yes")


def sleep():
    time.sleep(PATIENCE)


def freeze():
    """As in a collective, no handler in Python runs."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    sleep()


@pytest.mark.parametrize(
    ("hang", "in_step", "leaves_by"),
    [(sleep, False, "Preempted(3)"), (freeze, False, None), (sleep, True, "SystemExit(143)"), (freeze, True, None)],
)
def test_a_run_that_is_stuck_at_sigterm_is_rescued_or_ends(root, hang, in_step, leaves_by):
    def work(pipe):
        stuck.PATIENCE, stuck._LAST_WORDS = 0.2, 0.2 if hang is freeze else PATIENCE
        try:
            with tk.Checkpointer(root, state := make_state(), rescue=True) as ckpt:
                advance(ckpt, state, 3)
                train(state, in_step)
                pipe.send("stuck")
                hang()
        except SystemExit as error:
            pipe.send(repr(error))
            raise

    with child(work) as (process, pipe):
        receive(pipe)
        os.kill(process.pid, signal.SIGTERM)
        process.join(PATIENCE / 2)
        assert process.exitcode == 143
        assert leaves_by is None or receive(pipe) == leaves_by
    assert (steps(root) if root.exists() else []) == ([] if in_step else [3])


def test_a_run_that_is_stuck_inside_a_save_ends_at_sigterm(root):
    def work(pipe):
        stuck.PATIENCE = stuck._LAST_WORDS = rescuer._CATCH_UP = 0.2
        Transfer.copy_eager = lambda _: pipe.send("stuck") or freeze()
        with tk.Checkpointer(root, state := make_state(), every=3, rescue=True) as ckpt:
            advance(ckpt, state, 3)

    with child(work) as (process, pipe):
        receive(pipe)
        os.kill(process.pid, signal.SIGTERM)
        process.join(PATIENCE / 2)
        assert process.exitcode == 143


def test_a_slow_run_whose_rescue_is_refused_reaches_its_last_save(root, monkeypatch):
    monkeypatch.setattr(stuck, "PATIENCE", 0.3)
    state = make_state(width=128)
    with logged() as lines, pytest.raises(tk.Preempted), tk.Checkpointer(root, state, rescue=True) as ckpt:
        advance(ckpt, state, 2)
        state["model"][3].weight.detach().clamp_(-0.01, 0.01)
        signal.raise_signal(signal.SIGTERM)
        while not lines:
            time.sleep(0.01)
        for _ in range(100):
            time.sleep(0.01)
        train(state)
        ckpt.maybe_save(3)
    assert lines == ["No rescue: model/3.weight changed after maybe_save()."] and steps(root) == [3]


def test_sigterm_to_a_run_that_moves_leads_to_the_usual_last_save(root):
    with logged() as lines, pytest.raises(tk.Preempted), tk.Checkpointer(root, state := make_state(), rescue=True) as c:
        advance(c, state, 2)
        signal.raise_signal(signal.SIGTERM)
        train(state)
        c.maybe_save(3)
    assert steps(root) == [3] and not lines


def test_a_signal_to_a_child_is_none_to_its_parent_and_an_earlier_wakeup_descriptor_goes_on(root, monkeypatch):
    def work(pipe):
        signal.signal(signal.SIGTERM, lambda *_: pipe.send("handled"))
        signal.raise_signal(signal.SIGTERM)

    reading, writing = os.pipe2(0)
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    earlier = signal.signal(signal.SIGUSR2, lambda *_: None)
    try:
        with tk.Checkpointer(root, make_state(), rescue=True), child(work) as (_, pipe):
            assert receive(pipe) == "handled"
            signal.raise_signal(signal.SIGUSR2)
            assert os.read(reading, 9) == bytes([signal.SIGUSR2])
    finally:
        signal.signal(signal.SIGUSR2, earlier)
        assert signal.set_wakeup_fd(-1) == writing
        os.close(reading)
        os.close(writing)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_compiled_model_and_step(root, has_stepped):
    state = make_state(width=128)
    state["model"], update = (torch.compile(f, backend="eager") for f in (state["model"], state["optim"].step))
    with failing(root, state) as ckpt:
        for step in (1, 2, 3):
            state["model"](torch.randn(6, 8)).sum().backward()
            if step < 3 or has_stepped:
                update()
                state["optim"].zero_grad()
            if step < 3:
                ckpt.maybe_save(step)
    assert ckpt.lines[0].startswith("No rescue: an optimizer step" if has_stepped else "Rescued step 2")
