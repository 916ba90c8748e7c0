"""A future with two ends, which may be in different processes."""

import asyncio
import contextlib
import math
import os
import pickle
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, InvalidStateError
from dataclasses import dataclass, field
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

from tensorkeep.compat import processes
from tensorkeep.runtime import forks, threads
from tensorkeep.runtime.log import logger
from tensorkeep.wire.event_log import Event, EventLog

T = TypeVar("T")

# An outcome wakes waiters at once. A death is looked for this often.
_POLL_SECONDS = 0.1

# The logs of the ends that have no outcome yet, by the `id` of the end.
_pending: weakref.WeakValueDictionary[int, EventLog] = weakref.WeakValueDictionary()


class FutureStateError(RuntimeError, InvalidStateError):
    """The future is past the state that the call needs: it was set or started a second time.

    It is both a `RuntimeError` and a `concurrent.futures.InvalidStateError`.

    Examples:
        >>> mine, theirs = MPFuture.make_pair()
        >>> mine.set_result(1)
        >>> theirs.set_result(2)  # Raises this error.
    """


@dataclass
class _Local:
    """What a forked child must not inherit of an end. Any thread may touch `callbacks`, under `lock`."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    callbacks: list[Callable[[Any], object]] = field(default_factory=list)


class MPFuture(Generic[T]):
    """One end of a future whose other end may be in another process. Make the two with `make_pair`.

    An end has the methods of `concurrent.futures.Future`, and can be awaited. Either end may set, cancel or wait,
    from any thread. An end reaches another process as an argument of a `multiprocessing.Process`, or through a pipe
    or queue. If the other end is dropped or its process dies, the future fails with a `RuntimeError`.

    Each end sees what the other has done by its next call. If both set the future at once, exactly one succeeds.
    Cancelling a task that awaits an end leaves the future as it is.

    An end that is still in a pipe or queue has no process yet, so its sender must live until it is received. If its
    reader dies first, call `set_exception` on your own end.

    `concurrent.futures.wait` and `as_completed` do not accept ends: use `asyncio.gather` or `add_done_callback`. An end
    holds two file descriptors until it sees the outcome or is dropped. Both ends must be on one POSIX machine.

    Examples:
        >>> mine, theirs = MPFuture.make_pair()
        >>> multiprocessing.Process(target=MPFuture.set_result, args=(theirs, 42)).start()
        >>> mine.result(timeout=60)
        42
    """

    def __init__(self, log: EventLog | None, outcome: tuple[Event, Any] | None = None) -> None:
        # An end has its log until it has an outcome.
        self._log, self._outcome = log, outcome
        self._local = forks.PerProcess(_Local)
        if log:
            _pending[id(self)] = log

    @classmethod
    def make_pair(cls) -> tuple["MPFuture[T]", "MPFuture[T]"]:
        """Make a pending future.

        Returns:
            Its two ends, which are alike.

        Raises:
            OSError: The temporary folder is full, or the process has no file descriptors left.
        """
        first, second = EventLog.pair()
        return cls(first), cls(second)

    def set_result(self, result: T) -> None:
        """Finish the future with a value.

        Args:
            result: Anything that pickles to under 2 GiB. If pickling fails, the future stays as it was.

        Raises:
            FutureStateError: The future is finished or cancelled already.
            ValueError: The result is too large.
        """
        self._set(Event.RESULT, result, pickle.dumps(result, pickle.HIGHEST_PROTOCOL))

    def set_exception(self, exception: BaseException) -> None:
        """Finish the future with an error.

        Args:
            exception: What `result` will raise. One that cannot be pickled reaches the other end as a
                `RuntimeError` with its text.

        Raises:
            FutureStateError: The future is finished or cancelled already.
        """
        try:
            pickle.loads(payload := pickle.dumps(exception))
        except Exception:
            # The failure must arrive even if its type cannot.
            payload = pickle.dumps(RuntimeError(f"{type(exception).__qualname__}: {exception}"))
        self._set(Event.EXCEPTION, exception, payload)

    def cancel(self) -> bool:
        """Cancel the future, running or not. Returns `False` if it has finished, and `True` otherwise."""
        self._end(Event.CANCELLED, None, b"")
        return self.cancelled()

    def set_running_or_notify_cancel(self) -> bool:
        """Mark the future as running. Returns `False` if it was cancelled, and `True` otherwise.

        Raises:
            FutureStateError: The future is running or finished already.
        """
        with self._lock:
            if log := self._refresh():
                token = log.append(Event.RUNNING)
                self._refresh()
                if log.start_token == token:
                    return True
            if self.cancelled():
                return False
            raise FutureStateError(f"The future cannot be started: it is {self._state()} already.")

    def running(self) -> bool:
        """Whether either end has started the future, and it has no outcome yet."""
        return self._state() == "running"

    def cancelled(self) -> bool:
        """Whether either end has cancelled the future."""
        return self._state() == "cancelled"

    def done(self) -> bool:
        """Whether there is an outcome. The loss of the other end is one."""
        with self._lock:
            # Looked for first, since the other end may set the future just before it goes.
            loss = log.loss() if (log := self._refresh()) else None
            if loss and self._refresh():
                self._settle(Event.EXCEPTION, RuntimeError(f"The future will never be set: {loss}."))
            return self._outcome is not None

    def result(self, timeout: float | None = None) -> T:
        """Wait for the future, and return its result or raise the exception that it was set to.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            TimeoutError: There was no outcome in time.
            concurrent.futures.CancelledError: The future was cancelled.
            RuntimeError: The other end was dropped, or its process died.
        """
        kind, value = self._wait(timeout)
        if kind is Event.EXCEPTION:
            raise value
        result: T = value
        return result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the future, and return its exception, or `None` if it has a result.

        Args:
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            TimeoutError: There was no outcome in time.
            concurrent.futures.CancelledError: The future was cancelled.
        """
        kind, value = self._wait(timeout)
        return value if kind is Event.EXCEPTION else None

    def add_done_callback(self, fn: Callable[["MPFuture[T]"], object]) -> None:
        """Have a function called in this process: now if the future is done, or else later from a thread.

        Args:
            fn: Is called once, with this end. What it raises is logged.
        """
        with self._lock:
            if not self.done():
                if not (callbacks := self._local.get().callbacks):
                    threads.thread("future", self._watch, daemon=True).start()
                callbacks.append(fn)
                return
        self._call(fn)

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait_on_loop().__await__()

    def __repr__(self) -> str:
        return f"<MPFuture {self._state()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            log = self._refresh()
            if log is None:
                return MPFuture, (None, self._outcome)
            if child := processes.being_spawned():
                log.give_to(child)
            return _receive, (log.side, reduction.DupFd(log.file), reduction.DupFd(log.wakeup.fileno()))

    @property
    def _lock(self) -> threading.RLock:
        return self._local.get().lock

    def _refresh(self) -> EventLog | None:
        """Learn what has happened. Returns the log for as long as there is no outcome."""
        if self._log:
            self._log.claim()
            self._log.catch_up()
            if self._log.ending:
                kind, _, payload = self._log.ending
                try:
                    self._settle(kind, pickle.loads(payload) if payload else None)
                except Exception as error:
                    self._settle(Event.EXCEPTION, error)
        return self._log

    def _settle(self, kind: Event, value: Any) -> None:
        assert self._log
        # In this order, a fork by another thread never leaves the child a log that is closed.
        log, self._outcome = self._log, (kind, value)
        self._log = None
        del _pending[id(self)]
        log.close()

    def _state(self) -> str:
        with self._lock:
            if log := self._refresh():
                return "running" if log.start_token else "pending"
            return "cancelled" if self._outcome and self._outcome[0] is Event.CANCELLED else "finished"

    def _end(self, kind: Event, value: Any, payload: bytes) -> bool:
        """Whether this call was the one that ended the future."""
        with self._lock:
            if not (log := self._refresh()):
                return False
            token = log.append(kind, payload)
            log.catch_up()
            if won := bool(log.ending and log.ending[1] == token):
                self._settle(kind, value)
            return won

    def _set(self, kind: Event, value: Any, payload: bytes) -> None:
        if not self._end(kind, value, payload):
            raise FutureStateError(f"The future cannot be set: it is {self._state()} already.")

    @contextlib.contextmanager
    def _wakeup(self) -> Iterator[socket.socket | None]:
        """A waiter's own copy of the socket, which another thread cannot close under it. `None` if done."""
        with self._lock:
            wakeup = None if self.done() or not self._log else self._log.wakeup.dup()
        with wakeup or contextlib.nullcontext():
            yield wakeup

    def _wait(self, timeout: float | None) -> tuple[Event, Any]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._wakeup() as wakeup:
            while wakeup and not self.done():
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"The future was not set within {timeout} s.")
                poller = select.poll()
                poller.register(wakeup, select.POLLIN)
                poller.poll(1000 * min(left, _POLL_SECONDS))
        assert self._outcome
        if self._outcome[0] is Event.CANCELLED:
            raise CancelledError
        return self._outcome

    async def _wait_on_loop(self) -> T:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        with self._wakeup() as wakeup:
            while wakeup and not self.done():
                loop.add_reader(wakeup, woken.set)
                poll = loop.call_later(_POLL_SECONDS, woken.set)
                try:
                    await woken.wait()
                finally:
                    woken.clear()
                    poll.cancel()
                    loop.remove_reader(wakeup)
        return self.result()

    def _watch(self) -> None:
        with contextlib.suppress(CancelledError):
            self._wait(None)
        with self._lock:
            local = self._local.get()
            callbacks, local.callbacks = local.callbacks, []
        for fn in callbacks:
            self._call(fn)

    def _call(self, fn: Callable[["MPFuture[T]"], object]) -> None:
        try:
            fn(self)
        except Exception:
            logger.exception("A callback of %r failed", self)


def _receive(side: int, file: Any, wakeup: Any) -> MPFuture[Any]:
    log = EventLog(side, file.detach(), wakeup.detach())
    os.set_inheritable(log.file, False)
    log.wakeup.set_inheritable(False)
    return MPFuture(log)


def _logs_given_to(child: BaseProcess) -> list[EventLog]:
    return [log for end in processes.given_to(child, MPFuture) if (log := _pending.get(id(end)))]


@forks.before_fork
def _watch_children() -> None:
    """A child may be killed before it can claim its ends, so the parent notes whose they are."""
    for child in processes.unstarted() if _pending else ():
        for log in _logs_given_to(child):
            log.give_to(child)


@processes.on_start
def _claim_ends(child: BaseProcess) -> None:
    for log in _logs_given_to(child) if _pending else ():
        log.claim()
