import json
import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorkeep as tk
from tests.training import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")


def steps_in(root):
    return [checkpoint.step for checkpoint in tk.checkpoints(root)]


@pytest.fixture(scope="module")
def run():
    """Runs a job in a process group of its own, and gives its exit code."""
    command, pipes = (
        [sys.executable, "-m", "tests.runtime.preempted"],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as launcher:

        def run(root, **options):
            print(json.dumps({"root": str(root), **options}), file=launcher.stdin, flush=True)
            return int(launcher.stdout.readline())

        yield run


def test_a_group_that_is_preempted_again_and_again_ends_with_the_same_bits(run, tmp_path, root):
    assert run(tmp_path / "calm") == 0
    assert run(root, name="SIGTERM", at=2) == 143
    assert run(root, name="SIGUSR1", at=5, repeat=True) == 143
    assert run(root, name="SIGTERM", at=8, repeat=True) == 143
    assert steps_in(root) == [2, 4, 5, 8]
    assert run(root) == 0
    assert_same(tk.load(root.with_suffix(".end")), tk.load(tmp_path / "calm.end"))


def test_an_earlier_handler_that_exits_finds_the_checkpoint_there(run, root):
    assert run(root, name="SIGTERM", at=3, earlier=True) == 53


def test_ctrl_c_stops_at_once_and_the_save_in_flight_is_finished(run, root):
    assert run(root, name="SIGINT", at=5) == 1
    assert steps_in(root) == [4]


@pytest.fixture
def heard():
    """The signals that reached the handlers which were there first."""
    numbers = []
    before = {n: signal.signal(n, lambda number, _: numbers.append(number)) for n in (signal.SIGTERM, signal.SIGUSR1)}
    yield numbers
    for number, handler in before.items():
        signal.signal(number, handler)


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]


def test_repeats_change_nothing_and_close_puts_the_handlers_back(root, heard):
    before = handlers()
    with tk.Checkpointer(root, {"x": 1}, every="1h") as ckpt:
        assert handlers()[2] is before[2]
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert (heard, steps_in(root)) == ([], [])
        with pytest.raises(tk.Preempted) as caught:
            ckpt.maybe_save(7, metrics={"loss": 1})
        assert (caught.value.code, tk.open(root).step, tk.open(root).metrics) == (143, 7, {"loss": 1})
        signal.raise_signal(signal.SIGTERM)
    assert (heard, handlers()) == ([signal.SIGTERM], before)


def test_a_run_that_catches_preempted_can_go_on_and_be_preempted_again(root, heard):
    with tk.Checkpointer(root, {"x": 1}, every=100) as ckpt:
        for step in (1, 3):
            signal.raise_signal(signal.SIGUSR1)
            with pytest.raises(tk.Preempted):
                ckpt.maybe_save(step)
            assert ckpt.maybe_save(step + 1) is None
    assert steps_in(root) == [1, 3]


def test_a_signal_after_the_last_maybe_save_reaches_the_earlier_handler_at_close(root, heard):
    with tk.Checkpointer(root, {"x": 1}, every=100):
        signal.raise_signal(signal.SIGTERM)
        assert heard == []
    assert heard == [signal.SIGTERM]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_checkpointers_both_hear_and_close_in_any_order(tmp_path, heard, order):
    before = handlers()
    both = [tk.Checkpointer(tmp_path / name, {"x": 1}, every=100) for name in "ab"]
    signal.raise_signal(signal.SIGTERM)
    for at in order:
        with pytest.raises(tk.Preempted), both[at]:
            both[at].maybe_save(1)
    assert (heard, handlers()) == ([signal.SIGTERM], before)


def test_a_later_handler_stays_after_close_and_can_call_the_one_it_found(root, heard):
    with tk.Checkpointer(root, {"x": 1}, every=100):
        found = signal.signal(signal.SIGTERM, lambda *args: found(*args))
        later = handlers()
    signal.raise_signal(signal.SIGTERM)
    assert (heard, handlers()[0]) == ([signal.SIGTERM], later[0])


def test_nothing_stays_installed_without_every_or_by_a_forgotten_checkpointer(root, heard):
    before = handlers()
    with tk.Checkpointer(root, {"x": 1}):
        assert handlers() == before
    tk.Checkpointer(root, {"x": 1}, every=5)
    assert handlers() == before


def test_off_the_main_thread_nothing_is_installed_and_nothing_fails(root, heard):
    def train():
        with tk.Checkpointer(root, {"x": 1}, every=2) as ckpt:
            ckpt.maybe_save(2)
            return handlers()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).result() == handlers()
        pool.submit(tk.Checkpointer(root, {"x": 1}, every=2).close).result()
    signal.raise_signal(signal.SIGTERM)
    assert (heard, steps_in(root)) == ([signal.SIGTERM], [2])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_still_be_terminated(root):
    with tk.Checkpointer(root, {"x": 1}, every=100):
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM
