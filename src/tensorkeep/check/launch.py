"""Starts the script, follows its events, and ends all of its processes."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

import tensorkeep
from tensorkeep.check import protocol
from tensorkeep.check.protocol import Claimed, Halted, Measured, Plan, Saved, Started
from tensorkeep.check.trace import Trace

# Seconds: for the script to import tensorkeep, for other ranks to follow one that has halted, and for a kill to work.
_START, _FOLLOW, _DIE = 600, 120, 30
_LAST_LINES, _LAST_BYTES = 60, 1 << 14
# They start the script without this process's environment, so it would save to its real root.
_ELSEWHERE = {"docker", "kubectl", "podman", "qsub", "sbatch", "ssh", "sudo"}


def run(command: Sequence[str], plan: Plan, on_progress: Callable[[Trace], None]) -> Trace:
    trace, log = Trace(), Path(plan.folder, "output")
    plan.events.unlink(missing_ok=True)
    plan.events.touch()
    with plan.events.open("rb") as events:
        process = start(command, _environment(plan), log)
        try:
            _follow(process, events, plan, trace, on_progress)
        finally:
            _kill(process, events, trace)
    with log.open("rb") as printed:
        printed.seek(max(log.stat().st_size - _LAST_BYTES, 0))
        trace.output = "\n".join(printed.read().decode(errors="replace").splitlines()[-_LAST_LINES:])
    return trace


def start(command: Sequence[str], environment: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    if (name := os.path.basename(command[0])) in _ELSEWHERE:
        raise ValueError(f"The check cannot follow a script through {name}. Run it where the script runs.")
    with log.open("wb") as output:
        try:
            return subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            advice = "Pass the whole command: tensorkeep check -- python train.py"
            raise ValueError(f"Cannot run {command[0]}: {error.strerror}. {advice}") from None


def _environment(plan: Plan) -> dict[str, str]:
    (file := Path(plan.folder, "plan")).write_bytes(msgspec.json.encode(plan))
    # The script's Python may have another version of tensorkeep, which would save to the real root.
    if not (packages := Path(plan.folder, "site-packages")).exists():
        packages.mkdir()
        (packages / "tensorkeep").symlink_to(Path(tensorkeep.__file__).parent)
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    return os.environ | {protocol.VARIABLE: str(file), "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


def _follow(
    process: subprocess.Popen[bytes], events: BinaryIO, plan: Plan, trace: Trace, on_progress: Callable[[Trace], None]
) -> None:
    # A rank that never saves, as under Lightning, does not know where the stop is.
    awaited_kind = Saved if plan.until is None else Measured
    awaited: set[int] = set()
    halted: set[int] = set()
    heard = time.monotonic()
    while True:
        code = process.poll()
        for event in _read(events, trace):
            heard = time.monotonic()
            if isinstance(event, Claimed) and event.is_late:
                return
            if isinstance(event, awaited_kind | Halted):
                (halted if isinstance(event, Halted) else awaited).add(event.rank)
        on_progress(trace)
        silence = time.monotonic() - heard
        if (halted and (awaited <= halted or silence > _FOLLOW)) or (not trace.events and silence > _START):
            return
        if code is not None:
            trace.code = code
            return
        time.sleep(0.05)


def _read(events: BinaryIO, trace: Trace) -> Iterator[protocol.Event]:
    while (line := events.readline()).endswith(b"\n"):
        trace.add(event := msgspec.json.decode(line, type=protocol.AnyEvent))
        yield event
    events.seek(-len(line), os.SEEK_CUR)


def _kill(process: subprocess.Popen[bytes], events: BinaryIO, trace: Trace) -> None:
    """The launcher goes first, so that it restarts nobody. torchrun gives each rank a process group of its own."""
    killed: set[int] = set()
    deadline = time.monotonic() + _DIE
    while time.monotonic() < deadline:
        for group in [process.pid, *(started.process_group for started in trace.all(Started))]:
            if group not in killed:
                killed.add(group)
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal.SIGKILL)
        # Each of the script's processes shares this lock for as long as it lives.
        with suppress(BlockingIOError):
            fcntl.flock(events, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        time.sleep(0.02)
        list(_read(events, trace))
    process.wait()
