"""What is in flight in the background, and what has failed there without the program knowing."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tensorkeep.runtime import interrupts, switching, threads
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.runtime.futures import Pending

Result = TypeVar("Result")


class _Task(NamedTuple):
    future: Pending[Any]
    # The place that it changes, if it is to be waited for by that.
    path: str | None
    is_save: bool
    # False where the call that started it waits for it, and raises its failure there.
    is_background: bool
    # Done, if ever, once the save is committed and the next need not wait for it.
    room: Pending[None] | None = None


# The saves that no `Checkpointer` holds. Every restore, load and export in the process waits for them.
_loose: PerProcess[set[Pending[Any]]] = PerProcess(set)


def wait_for_loose_saves() -> None:
    _wait(list(_loose.get()), futures.ALL_COMPLETED)


def _wait(running: list[Pending[Any]], until: str) -> None:
    if running:
        enough = len(running) if until == futures.ALL_COMPLETED else 1
        interrupts.wait(lambda seconds: len(futures.wait(running, seconds, until).done) >= enough)
        interrupts.deliver()


class Tracker:
    """The tasks of a session, oldest first. Each stays until it has succeeded or its failure has been raised.

    The threads that call the session use it. Background threads only complete its futures, and ask `is_busy`.
    A forked child has none of its parent's tasks, since it has none of the threads that would end them.
    """

    def __init__(self, *, is_loose: bool) -> None:
        self._is_loose = is_loose
        self._tasks: PerProcess[list[_Task]] = PerProcess(list)

    @property
    def is_busy(self) -> bool:
        return any(not task.future.done() for task in list(self._tasks.get()))

    @interrupts.held()
    def start_save(
        self,
        run: Callable[[], Result],
        abort: Callable[[BaseException], None],
        path: str | None,
        is_background: bool,
        room: Pending[None] | None = None,
    ) -> Pending[Result]:
        """Call `run` on a new thread; or `abort` on this one, if an error comes before that has begun."""
        future: Pending[Result] = Pending()
        task, tasks = _Task(future, path, True, is_background, room), self._tasks.get()
        # A second Ctrl-C can come when the thread runs already. Whoever takes this ends the task.
        turn = threading.Lock()

        def work() -> None:
            if turn.acquire(blocking=False):
                _complete(future, switching.quick()(run))

        try:
            tasks.append(task)
            # No daemon: a normal exit waits for it.
            threads.thread("save", work, daemon=False).start()
        except BaseException as error:
            if turn.acquire(blocking=False):
                tasks.remove(task)
                abort(error)
            raise
        if not is_background:
            future.add_done_callback(lambda _: _discard(tasks, task))
        if self._is_loose:
            _loose.get().add(future)
            future.add_done_callback(_loose.get().discard)
        return future

    @interrupts.held()
    def after_saves(self, run: Callable[[], None], path: str) -> None:
        """Call `run` on the thread that ends the last of the saves in flight, unless one of them fails."""
        earlier = [task.future for task in self._tasks.get() if task.is_save]
        future: Pending[None] = Pending()
        self._tasks.get().append(_Task(future, path, False, True))

        def go_on(waiting: list[Pending[Any]]) -> None:
            if waiting:
                waiting[0].add_done_callback(lambda _: go_on(waiting[1:]))
            else:
                _complete(future, lambda: None if any(save.failure() for save in earlier) else run())

        go_on(earlier)

    def wait(self, path: str | None = None) -> None:
        """Wait for all tasks, or for those that change `path`."""
        _wait([task.future for task in self._tasks.get() if path in (None, task.path)], futures.ALL_COMPLETED)

    def wait_for_room(self, most: int) -> None:
        """Wait until fewer than `most` saves are in flight, not counting those that have made room."""
        while True:
            ends = [(t.future, t.room or t.future) for t in self._tasks.get() if t.is_save]
            if len(running := [pair for pair in ends if not any(end.done() for end in pair)]) < most:
                return
            _wait(list({end for pair in running for end in pair}), futures.FIRST_COMPLETED)

    def dismiss_failures(self) -> None:
        """Wait for all tasks, and raise nothing. A save's failure has been logged."""
        self.wait()
        self._tasks.get().clear()

    @interrupts.held()
    def raise_failure(self, *, even_if_seen: bool = False) -> None:
        """Raise the oldest failure that is news to the program, once.

        `even_if_seen` is for a call whose return says that all is durable: it spares only what has been raised.
        """
        tasks = self._tasks.get()
        for task in [task for task in tasks if task.future.done()]:
            future, error = task.future, task.future.failure()
            is_news = task.is_background and not (future.was_raised if even_if_seen else future.was_seen)
            if _discard(tasks, task) and error and is_news:
                raise error


def _discard(tasks: list[_Task], task: _Task) -> bool:
    """False if another thread has been quicker."""
    with suppress(ValueError):
        tasks.remove(task)
        return True
    return False


def _complete(future: Pending[Result], run: Callable[[], Result]) -> None:
    try:
        result = run()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
