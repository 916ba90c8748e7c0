"""The state that the two ends of a future share.

It is an unnamed file that both only append to. The kernel puts appends in one order, so both ends agree
on who was first with no lock that a dying process could keep, and an outcome of any size is there the
moment it is set, whether or not anybody is reading. A socket pair carries no data: it only wakes waiters.
"""

import contextlib
import enum
import os
import socket
import struct
import tempfile
import weakref
from pathlib import Path

from tensorkeep.runtime import forks

# Kind, side, process id, a random token by which a writer knows its own record, length of the payload.
_RECORD = struct.Struct("<BBI8sQ")
# Linux moves less than 2 GiB in one call, and only one call is atomic.
_LARGEST_PAYLOAD = 2**31 - 2**20


class Event(enum.IntEnum):
    """What a record says: that a process holds an end, that the future runs, or how it ended."""

    HELD = 0
    RUNNING = 1
    CANCELLED = 2
    RESULT = 3
    EXCEPTION = 4


# By side, the children that this process has given that end to, the latest last. Each has a `pid` once it is started.
Children = forks.PerProcess[dict[int, list[object]]]


class EventLog:
    """One end's descriptors, which it owns, and what it has read so far.

    Threads use it under the lock of its future. Only `give_to` may be called without, as a fork begins.
    """

    def __init__(self, side: int, file: int, wakeup: int, children: Children | None = None) -> None:
        self.side, self.file, self.wakeup = side, file, socket.socket(fileno=wakeup)
        self.wakeup.setblocking(False)
        self.close = weakref.finalize(self, _close, file, self.wakeup)
        # Exit handlers may still wait for a future.
        self.close.atexit = False
        # Both ends of a pair share these, so a child's death is noticed even if it never got to see its end.
        self._children = children or Children(dict)
        # By side, the process that claimed it last.
        self._holders: dict[int, int] = {}
        self._claimant: forks.Owner | None = None
        # The token of the first record that started the future.
        self.start_token: bytes | None = None
        # The kind, token and payload of the first record that ended it.
        self.ending: tuple[Event, bytes, bytes] | None = None
        self._position = 0
        self.claim()

    @staticmethod
    def pair() -> tuple["EventLog", "EventLog"]:
        import fcntl  # Windows has none, and the rest of the wire works there.

        left, right = socket.socketpair()
        with left, right, tempfile.TemporaryFile() as file:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
            children = Children(dict)
            first = EventLog(0, os.dup(file.fileno()), left.detach(), children)
            return first, EventLog(1, os.dup(file.fileno()), right.detach(), children)

    def claim(self) -> None:
        """Tell the other end, once, that this is the process to watch."""
        if not (self._claimant and self._claimant.is_here):
            self.append(Event.HELD)
            self._claimant = forks.Owner()

    def give_to(self, child: object) -> None:
        """Watch `child` from when it is started until it claims this end."""
        children = self._children.get()
        children[self.side] = [*(other for other in children.get(self.side, ()) if other is not child), child]

    def append(self, kind: Event, payload: bytes = b"") -> bytes:
        """Add a record and return its token."""
        if len(payload) > _LARGEST_PAYLOAD:
            raise ValueError(f"An outcome of {len(payload):,} bytes is too large for a future. Use a file.")
        token = os.urandom(8)
        head = _RECORD.pack(kind, self.side, os.getpid(), token, len(payload))
        written = os.writev(self.file, [head, payload])
        if kind >= Event.CANCELLED:
            # Makes every copy of both sockets readable for good. Some systems object if the other has gone.
            with contextlib.suppress(OSError):
                self.wakeup.shutdown(socket.SHUT_RDWR)
        if written < len(head) + len(payload):
            raise OSError(f"{tempfile.gettempdir()} has no room for a future's state. Free some, or set TMPDIR.")
        return token

    def catch_up(self) -> None:
        """Read the records that are complete, up to the first ending."""
        size = os.fstat(self.file).st_size
        while self.ending is None and (start := self._position + _RECORD.size) <= size:
            kind, side, pid, token, length = _RECORD.unpack(os.pread(self.file, _RECORD.size, self._position))
            if start + length > size:
                return
            if kind == Event.HELD:
                self._holders[side] = pid
            elif kind == Event.RUNNING:
                self.start_token = self.start_token or token
            else:
                self.ending = Event(kind), token, os.pread(self.file, length, start)
            self._position = start + length

    def loss(self) -> str | None:
        """Why the other end cannot set the future any more, as a clause. It may have set it just before."""
        assert self._claimant
        for side, holder in self._holders.items():
            if holder != self._claimant.pid:
                # A `Process` that has the end as an attribute would keep it from ever being dropped.
                self._children.get().pop(side, None)
            try:
                pid = self._child(side) or holder
            except ValueError:
                return "the process that had its other end has died, and is closed"
            if pid != self._claimant.pid and has_died(pid):
                return f"process {pid}, which had its other end, has died"
        with contextlib.suppress(BlockingIOError):
            if not self.wakeup.recv(1):
                return "its other end is gone, with its process or because it was dropped"
        return None

    def _child(self, side: int) -> int | None:
        pids = (getattr(child, "pid", None) for child in reversed(self._children.get().get(side, ())))
        return next(filter(None, pids), None)


def has_died(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return True
    # A child that has not been joined still takes signals.
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return False


def _close(file: int, wakeup: socket.socket) -> None:
    os.close(file)
    wakeup.close()
