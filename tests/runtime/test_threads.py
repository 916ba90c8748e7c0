import signal
import threading
import time

import pytest

from tensorkeep.runtime.threads import ThreadGroup, run_all
from tests.children import PATIENCE, in_child


def test_the_first_error_is_raised_and_stops_the_tasks_that_have_not_begun():
    def work(task):
        if task == 5:
            raise KeyError(task)

    with pytest.raises(KeyError, match="5"):
        run_all("test", 3, range(10**12), work)


def test_ctrl_c_does_not_return_while_a_thread_still_works():
    def work():
        begun, interrupted, finished = threading.Event(), threading.Event(), []
        group = ThreadGroup(interrupted.set)

        def task(_):
            begun.set()
            interrupted.wait(PATIENCE)
            time.sleep(0.05)
            finished.append(True)

        workers = group.start("test", 1, [1], task)
        begun.wait(PATIENCE)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        workers.join()
        return type(group.error), list(finished)

    assert in_child(work) == (KeyboardInterrupt, [True])


def test_ctrl_c_is_not_lost_behind_an_error_that_the_caller_would_handle():
    def work():
        begun, failed = threading.Event(), threading.Event()

        def task(_):
            if threading.current_thread() is not threading.main_thread():
                begun.wait(PATIENCE)
                raise KeyError
            begun.set()
            failed.wait(PATIENCE)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            run_all("test", 2, [1, 2], task, failed.set)
        except BaseException as error:
            return type(error)

    assert in_child(work) is KeyboardInterrupt
