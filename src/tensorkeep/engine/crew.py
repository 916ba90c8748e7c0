"""Threads that last as long as one job. There is no pool for a fork to inherit or an exit to shut down."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensorkeep import interrupts

Task = TypeVar("Task")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Crew:
    """The first error is kept, and stops all tasks that have not begun. Ctrl-C outranks it: errors get handled."""

    def __init__(self, on_error: Callable[[], None] = lambda: None) -> None:
        self.error: BaseException | None = None
        self.cpu_time = 0.0
        self._on_error = on_error
        self._lock = threading.Lock()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if self.error is None or (isinstance(self.error, Exception) and not isinstance(error, Exception)):
                self.error = error
        self._on_error()

    def start(self, name: str, count: int, tasks: Iterable[Task], work: Callable[[Task], None]) -> "Shift":
        """Do `tasks` on `count` threads, which take them up in order."""
        pending, taking = iter(tasks), threading.Lock()

        def run() -> None:
            try:
                while self.error is None:
                    with taking:
                        task = next(pending, None)
                    if task is None:
                        return
                    work(task)
                    interrupts.deliver()
            except BaseException as error:
                self.fail(error)

        def run_timed(done: threading.Event) -> None:
            run()
            self.cpu_time += time.thread_time()
            done.set()

        shift = Shift(self, run)
        for _ in range(count):
            done = threading.Event()
            thread = threading.Thread(target=run_timed, args=(done,), name=f"tensorkeep-{name}")
            try:
                thread.start()
            except BaseException as error:
                # A thread that has not begun by now will find the error, and do nothing.
                self.fail(error)
            if thread.ident is not None:
                shift.ends.append(done)
        return shift


class Shift:
    def __init__(self, crew: Crew, run: Callable[[], None]) -> None:
        self._crew, self.help = crew, run
        # Not `Thread.join`: once interrupted, that takes a running thread for finished.
        self.ends: list[threading.Event] = []

    def join(self) -> None:
        """Wait for the threads, even through Ctrl-C: they use memory that the caller may free next."""
        for done in self.ends:
            try:
                done.wait()
            except BaseException as error:
                self._crew.fail(error)
                done.wait()


@interrupts.held()
def run_all(
    name: str,
    count: int,
    tasks: Iterable[Task],
    work: Callable[[Task], None],
    on_error: Callable[[], None] = lambda: None,
) -> None:
    """Do `tasks` on `count` threads, this one among them, and raise the first error."""
    crew = Crew(on_error)
    shift = crew.start(name, count - 1, tasks, work)
    shift.help()
    shift.join()
    if crew.error:
        raise crew.error
