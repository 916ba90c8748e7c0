import multiprocessing
from functools import partial

from tensorkeep.compat import processes

FORK = multiprocessing.get_context("fork")


class Token:
    """Notes what was being spawned when it was pickled."""

    def __reduce__(self):
        self.child = processes.being_spawned()
        return int, ()


def test_multiprocessing_still_lists_a_process_until_it_is_started():
    child = FORK.Process(target=int)
    assert child in processes.unstarted()
    child.start()
    assert child not in processes.unstarted()
    child.join()
    child.close()
    assert child not in processes.unstarted()


def test_a_process_still_holds_its_target_and_arguments():
    a, b, c, d = (Token() for _ in range(4))
    child = FORK.Process(target=partial(lambda *_: a, b), args=([c],), kwargs={"d": d})
    assert set(processes.given_to(child, Token)) == {a, b, c, d}


def test_a_forked_child_still_runs_hooks_before_its_target():
    seen = []
    hook = processes.on_start(lambda child: seen.append(child.name))
    near, far = FORK.Pipe()
    child = FORK.Process(target=lambda: far.send(seen), name="child")
    child.start()
    child.join()
    del hook
    assert near.poll() and near.recv() == ["child"]


def test_pickling_for_spawn_still_shows_the_child():
    child = multiprocessing.get_context("spawn").Process(target=int, args=(token := Token(),))
    child.start()
    child.join()
    assert token.child.pid == child.pid
    assert processes.being_spawned() is None
