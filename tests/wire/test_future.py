import asyncio
import contextlib
import gc
import multiprocessing
import os
import queue
import threading
import time
from concurrent.futures import CancelledError

import psutil
import pytest
import torch

from tensorkeep.wire import FutureStateError, MPFuture

FORK = multiprocessing.get_context("fork")
PATIENCE = 60


@pytest.fixture
def start():
    started = []

    def start(target, *args, method="fork"):
        started.append(multiprocessing.get_context(method).Process(target=target, args=args))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


async def awaited(end):
    return await asyncio.wait_for(end, PATIENCE)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("ending", ["result", "exception", "cancel"])
def test_either_end_sees_what_the_other_did_by_its_next_call(side, ending):
    ends = MPFuture.make_pair()
    actor, other = ends[side], ends[1 - side]
    for wait in (other.result, other.exception):
        with pytest.raises(TimeoutError):
            wait(0.01)
    assert not other.running()
    assert actor.set_running_or_notify_cancel() is True
    for end in ends:
        assert end.running() and not end.done()
        with pytest.raises(RuntimeError, match="running"):
            end.set_running_or_notify_cancel()
    if ending == "result":
        actor.set_result(bytes(1 << 22))
    elif ending == "exception":
        actor.set_exception(KeyError("k"))
    else:
        assert actor.cancel()
    for end in ends:
        for setter in (end.set_result, end.set_exception):
            with pytest.raises(FutureStateError):
                setter(ValueError())
        assert end.done() and not end.running()
        assert end.cancel() is end.cancelled() is (ending == "cancel")
        if ending == "result":
            assert end.result(0) == asyncio.run(awaited(end)) == bytes(1 << 22)
            assert end.exception(0) is None
            continue
        for wait in (end.result, lambda end=end: asyncio.run(awaited(end))):
            with pytest.raises(KeyError if ending == "exception" else CancelledError):
                wait()
    if ending == "cancel":
        assert other.set_running_or_notify_cancel() is False


def test_what_cannot_be_pickled_loses_no_outcome():
    first, second = MPFuture.make_pair()
    with pytest.raises(TypeError):
        first.set_result(threading.Lock())
    first.set_exception(ValueError("disk full", threading.Lock()))
    with pytest.raises(RuntimeError, match=r"ValueError.*disk full"):
        second.result(0)


def test_both_ends_are_awaited_while_the_loop_goes_on():
    async def main():
        first, second = MPFuture.make_pair()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first, 0.01)
        asyncio.get_running_loop().call_later(0.02, first.set_result, 7)
        return await asyncio.gather(*map(awaited, (first, first, second)))

    assert asyncio.run(main()) == [7, 7, 7]


def test_callbacks_run_once_on_both_ends_even_if_one_fails():
    first, second = MPFuture.make_pair()
    calls = queue.Queue()
    for end in (first, second):
        end.add_done_callback(lambda _: 1 / 0)
        end.add_done_callback(calls.put)
    first.cancel()
    assert {calls.get(timeout=PATIENCE), calls.get(timeout=PATIENCE)} == {first, second}
    second.add_done_callback(calls.put)
    assert calls.get_nowait() is second and calls.empty()


def serve(given, pipe, inbox):
    given.set_result(torch.arange(1 << 18))
    pipe.recv().set_result("by pipe")
    question, answer, finished = inbox.get()
    answer.set_result(question.result(PATIENCE) + finished.result(0))
    last = pipe.recv()
    last.set_running_or_notify_cancel()
    os._exit(1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ends_travel_as_arguments_and_through_pipes_and_queues(start, method):
    context = multiprocessing.get_context(method)
    (near, far), inbox = context.Pipe(), context.Queue()
    given = MPFuture.make_pair()
    start(serve, given[1], far, inbox, method=method)
    assert torch.equal(given[0].result(PATIENCE), torch.arange(1 << 18))
    piped, question, answer, finished, last = (MPFuture.make_pair() for _ in range(5))
    near.send(piped[1])
    assert piped[0].result(PATIENCE) == piped[1].result(0) == "by pipe"
    finished[0].set_result(2)
    inbox.put((question[1], answer[1], finished[1]))
    question[0].set_result(40)
    assert asyncio.run(awaited(answer[0])) == 42
    near.send(last[1])
    with pytest.raises(RuntimeError, match="died"):
        asyncio.run(awaited(last[0]))


def idle(*_):
    time.sleep(PATIENCE)


@pytest.mark.parametrize("how", ["fork", "spawn", "closure"])
def test_waiting_raises_when_a_child_dies_without_touching_its_end(start, how):
    mine, theirs = MPFuture.make_pair()
    start(idle)
    child = start(lambda: idle(theirs)) if how == "closure" else start(idle, {"ends": [theirs]}, method=how)
    child.kill()
    with pytest.raises(RuntimeError, match=f"process {child.pid}"):
        mine.result(PATIENCE)


def test_a_child_stops_waiting_when_its_parent_dies(start):
    near, far = FORK.Pipe()

    def parent():
        _kept, end = MPFuture.make_pair()
        FORK.Process(target=lambda: far.send(end.exception(PATIENCE))).start()
        os._exit(1)

    start(parent)
    assert near.poll(PATIENCE) and "died" in str(near.recv())


def test_a_dropped_end_ends_the_wait_but_an_outcome_outlives_its_process(start):
    assert "gone" in str(MPFuture.make_pair()[0].exception(PATIENCE))
    mine, theirs = MPFuture.make_pair()
    start(int).join()
    assert not mine.done()
    start(MPFuture.set_result, theirs, bytes(1 << 22)).join()
    assert mine.result(0) == bytes(1 << 22)


def test_of_two_racing_processes_exactly_one_wins(start):
    pairs, barrier = [MPFuture.make_pair() for _ in range(100)], FORK.Barrier(2)
    report = MPFuture.make_pair()

    def race(side):
        wins = []
        for pair in pairs:
            barrier.wait(PATIENCE)
            with contextlib.suppress(FutureStateError):
                pair[side].set_result(side)
                wins.append(pairs.index(pair))
        return wins, [pair[side].result(0) for pair in pairs]

    start(lambda: report[1].set_result(race(1)))
    (my_wins, mine), (their_wins, theirs) = race(0), report[0].result(PATIENCE)
    assert sorted(my_wins + their_wins) == list(range(100))
    assert mine == theirs == [int(i in their_wins) for i in range(100)]


def test_finished_and_dropped_futures_keep_no_descriptor():
    gc.collect()
    before, kept = psutil.Process().num_fds(), []
    for _ in range(50):
        MPFuture.make_pair()
        kept.append(MPFuture.make_pair())
        with pytest.raises(TimeoutError):
            kept[-1][1].result(0)
        kept[-1][0].set_result(1)
        assert kept[-1][1].result() == 1
    assert psutil.Process().num_fds() <= before


def test_only_the_child_that_was_given_an_end_is_watched(start):
    mine, theirs = MPFuture.make_pair()
    child = FORK.Process(target=idle, args=(theirs,))
    start(int).join()
    assert not mine.done()
    child.start()
    child.kill()
    child.join()
    child.close()
    assert "has died" in str(mine.exception(PATIENCE))


def test_a_sibling_learns_of_the_death_of_a_child_that_never_touched_its_end(start):
    (first, second), (near, far) = MPFuture.make_pair(), FORK.Pipe()
    start(id, second).join()
    start(lambda: far.send(first.exception(PATIENCE)))
    assert near.poll(PATIENCE) and "has died" in str(near.recv())
