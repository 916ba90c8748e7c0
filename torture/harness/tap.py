"""Records, fails, or kills after the real file operations under one folder, through the preloaded `tap.c`."""

import ctypes
import mmap
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

_library = ctypes.CDLL(None)
_ENTRY = struct.Struct("7q")
# Only the pages that are written to take memory.
_ROOM = 1 << 28

Kind = IntEnum(
    "Kind",
    "OPEN CREATE STAT READ WRITE TRUNCATE ALLOCATE WRITEBACK SYNC CLOSE MKDIR RENAME LINK UNLINK RMDIR MARK",
    start=0,
)
# After any other operation, the disk is as it was after the one before. Only a written file's `CLOSE` is seen.
CHANGES = frozenset(Kind) - {Kind.OPEN, Kind.STAT, Kind.READ, Kind.MARK}


def preload() -> None:
    """Compile the tap, and start this program again with it, unless it has it. Call this before importing torch."""
    if hasattr(_library, "tap_attach"):
        # The name that it was loaded by means nothing to another program.
        os.environ.pop("LD_PRELOAD", None)
        return
    if "/proc/self/fd/" in os.environ.get("LD_PRELOAD", ""):
        raise RuntimeError("The tap could not be preloaded. The campaign needs Linux with glibc.")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/tap.so"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-o", built, Path(__file__).with_suffix(".c")], check=True)
        descriptor = os.open(built, os.O_RDONLY)
    os.set_inheritable(descriptor, True)
    os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": f"/proc/self/fd/{descriptor}"})


@dataclass(frozen=True)
class Operation:
    """One that succeeded. A `MARK` has its word in `path` and its number in `offset`."""

    kind: Kind
    inode: int
    offset: int
    # The bytes written, the size set or reserved, or for a `CREATE` whether it empties the file.
    length: int
    path: Path
    target: Path
    data: bytes

    def __str__(self) -> str:
        return f"{self.kind.name.lower()} {'/'.join(self.path.parts[-2:])}"


class _Control(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kinds", "count", "at", "victim", "error", "lasts", "used", "room")),
        ("folder", ctypes.c_char * 4096),
        ("turn", ctypes.c_char * 64),
    )


class Tap:
    """Made and set in one process. It acts on the forks that `attach` it, and on their forks."""

    def __init__(self, folder: Path) -> None:
        self._memory = mmap.mmap(-1, ctypes.sizeof(_Control) + _ROOM)
        self._control = _Control.from_buffer(self._memory)
        self._control.folder = bytes(folder.resolve())
        _library.tap_prepare(ctypes.byref(self._control))

    def attach(self) -> None:
        _library.tap_attach(ctypes.byref(self._control))

    def mark(self, word: str, number: int) -> None:
        """Put something that an attached process has been told in its place in the record."""
        _library.tap_mark(word.encode(), ctypes.c_int64(number))

    def watch(self, kinds: Iterable[Kind]) -> None:
        """Only count."""
        self._set(kinds)

    def record(self) -> None:
        self._set(CHANGES, room=_ROOM)

    def kill_after(self, number: int, victim: int) -> None:
        """After that change, counted from 1, send SIGKILL to a process, or to a group by its negative."""
        self._set(CHANGES, at=number, victim=victim)

    def fail(self, kinds: Iterable[Kind], number: int, error: int, *, lasts: bool) -> None:
        """Fail that operation among those of `kinds`, and if the fault `lasts`, all later ones."""
        self._set(kinds, at=number, error=error, lasts=lasts)

    def stop(self) -> int:
        """Returns how many operations were counted."""
        self._control.kinds = 0
        return int(self._control.count)

    def _set(self, kinds: Iterable[Kind], **settings: int) -> None:
        self.stop()
        for name in ("count", "at", "victim", "error", "lasts", "used", "room"):
            setattr(self._control, name, settings.get(name, 0))
        self._control.kinds = sum(1 << kind for kind in kinds)

    def operations(self) -> list[Operation]:
        if self._control.used > _ROOM:
            raise RuntimeError(f"The record has {self._control.used} bytes, and there is room for {_ROOM}.")
        found, memory = [], self._memory
        memory.seek(ctypes.sizeof(_Control))
        while memory.tell() < ctypes.sizeof(_Control) + self._control.used:
            kind, inode, offset, length, *sizes = _ENTRY.unpack(memory.read(_ENTRY.size))
            path, target, data = map(memory.read, sizes)
            paths = Path(os.fsdecode(path)), Path(os.fsdecode(target))
            found.append(Operation(Kind(kind), inode, offset, length, *paths, data))
        return found
