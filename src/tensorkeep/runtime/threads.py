"""Threads that last as long as one job. There is no pool for a fork to inherit or an exit to shut down."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from tensorkeep.runtime import exits, interrupts, log

Task = TypeVar("Task")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread(name: str, work: Callable[[], object], *, daemon: bool | None = None) -> threading.Thread:
    """A thread, not yet started, whose warnings point at the call that it works for."""
    site = log.call_site()

    def run() -> None:
        log.started_by.set(site)
        work()

    kind = exits.LateThread if exits.REFUSES_LATE_THREADS else threading.Thread
    return kind(target=run, name=f"tensorkeep-{name}", daemon=daemon)


class ThreadGroup:
    """Threads that fail together. Any thread may call it.

    The first error is kept, and stops all tasks that have not begun. Ctrl-C outranks it, since errors get handled.
    """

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

    def start(self, name: str, count: int, tasks: Iterable[Task], work: Callable[[Task], None]) -> "Workers":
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

        workers = Workers(self, run)
        for _ in range(count):
            done = threading.Event()
            worker = thread(name, partial(run_timed, done))
            try:
                worker.start()
            except BaseException as error:
                # A thread that has not begun by now will find the error, and do nothing.
                self.fail(error)
            if worker.ident is not None:
                workers.ends.append(done)
        return workers


class Workers:
    """The threads of one `ThreadGroup.start`. The thread that started them may `help`, and must `join`."""

    def __init__(self, group: ThreadGroup, run: Callable[[], None]) -> None:
        self._group, self.help = group, run
        # Not `Thread.join`: once interrupted, that takes a running thread for finished.
        self.ends: list[threading.Event] = []

    def join(self) -> None:
        """Wait for the threads, even through Ctrl-C: they use memory that the caller may free next."""
        for done in self.ends:
            try:
                done.wait()
            except BaseException as error:
                self._group.fail(error)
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
    group = ThreadGroup(on_error)
    workers = group.start(name, count - 1, tasks, work)
    workers.help()
    workers.join()
    if group.error:
        raise group.error
