"""Which process has written something, and whether it still runs, where that can be told from here."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import xxhash

from tensorkeep.format.manifest import Process
from tensorkeep.runtime.forks import Owner, PerProcess


def _started(pid: int) -> int | None:
    """In clock ticks since the boot, which tells a process from a later one with its number. `None` for a zombie."""
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    # Its other threads may still be at work.
    has_ended = state in (b"Z", b"X") and int(fields[16]) <= 1
    return None if has_ended else int(fields[18])


def _identify() -> Process:
    host, pid = socket.gethostname(), Owner().pid
    with suppress(OSError):
        if os.readlink("/proc/self") == str(pid):
            space = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
            return Process(host, pid, xxhash.xxh3_64_hexdigest(space.encode()), _started(pid) or 0)
    return Process(host, pid)


_this = PerProcess(_identify)


def this() -> Process:
    return _this.get()


def is_running(process: Process) -> bool | None:
    """`None` for one of another machine, container or boot."""
    if (process.host, process.boot) != (this().host, this().boot) or sys.platform == "win32":
        return None
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    with suppress(OSError):
        return not process.boot or _started(process.pid) == process.started
    return None


def describe(process: Process | None) -> str:
    return f"process {process.pid} on {process.host}" if process else "a process that has left no name"
