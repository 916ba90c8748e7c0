"""A node's helper process, as its rank holds it."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.runtime.forks import Owner
from tensorkeep.wire import MPFuture

_COMMAND = sys.executable, "-P", "-m", "tensorkeep.peers.replicas.process"
_SECONDS_TO_END = 10


class HelperProcess:
    """Starts the process, gives it tasks from any thread, and stops it.

    It is a new interpreter: a fork would inherit the trainer's threads, and a spawn would run its script again.
    """

    def __init__(self, node: str) -> None:
        self._node, self._owner = node, Owner()
        self._pipe, theirs = multiprocessing.Pipe()
        self._turn, self._numbers = threading.RLock(), itertools.count()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno()), str(self._owner.pid)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                # Ctrl-C is for the trainer, which may still want to save.
                start_new_session=True,
            )
        # The end of a future is handed over only between processes that have the same key.
        self._pipe.send_bytes(multiprocessing.current_process().authkey)

    def do(self, task: str, *arguments: Any) -> Any:
        """Have a method of the helper's `Node` run, and wait for its result."""
        try:
            future = self._submit(task, arguments)
            return future.result()
        except (EOFError, ConnectionError, FileNotFoundError, RuntimeError) as error:
            if isinstance(error, CheckpointError):
                raise
            raise StorageError(
                f"The process that keeps the replicas of {self._node} has ended or failed: {error!r}. Make a new "
                "Checkpointer on every rank."
            ) from None

    def _submit(self, task: str, arguments: tuple[Any, ...]) -> MPFuture[Any]:
        if self._pipe.closed or not self._owner.is_here:
            raise StorageError("The other nodes cannot be reached once the Checkpointer is closed, or from a fork.")
        with self._turn:
            self._pipe.send((number := next(self._numbers), task, arguments))
            while True:
                # Ctrl-C may have left an earlier reply unread.
                answered, future = self._pipe.recv()
                if answered == number:
                    return future  # type: ignore[no-any-return]

    def stop(self) -> None:
        """When this returns, the node's folder is unlocked."""
        if self._pipe.closed or not self._owner.is_here:
            return
        # A loader's workers have the pipe too, so closing it would say nothing.
        with suppress(OSError), self._pipe:
            self._pipe.send(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_END)
        self._process.kill()
        self._process.wait()
