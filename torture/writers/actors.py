"""What the processes of a schedule do. Each stands for a node, and asks for its turn before it touches the root."""

import fcntl
import io
import logging
import os
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

import tensorkeep as tk
from tensorkeep import cli

# What Python reports of each call that looks at a file or changes one.
_FILE_EVENTS = {
    "open",
    "os.scandir",
    "os.listdir",
    "os.mkdir",
    "os.rename",
    "os.link",
    "os.remove",
    "os.rmdir",
    "os.utime",
}
_LOCK_COMMANDS = {fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW}

Tell = Callable[..., None]


def _state(mark: int) -> dict[str, Any]:
    return {"mark": mark, "weight": torch.full((16,), float(mark))}


def _mark_of(state: dict[str, Any]) -> int:
    assert state["weight"].tolist() == [state["mark"]] * 16, f"wrong bits: {state}"
    return state["mark"]


def writer(tell: Tell, root: str, keep: int | None, saves: list[tuple[int, int, str | None]]) -> None:
    state = _state(0)
    with tk.Checkpointer(root, state, keep=keep, rng=False) as checkpointer:
        tell("restoring")
        if checkpointer.restore():
            tell("restored", _mark_of(state))
        for mark, step, tag in saves:
            state.update(_state(mark))
            tell("saving", mark)
            checkpointer.save(step, tag=tag).result()
            tell("acknowledged", mark)


def saver(tell: Tell, root: str, mark: int, step: int) -> None:
    tell("saving", mark)
    tk.save(_state(mark), f"{root}/checkpoint_{step}", step=step)
    tell("acknowledged", mark)


def reader(tell: Tell, root: str, times: int) -> None:
    for _ in range(times):
        tell("restoring")
        tell("restored", _mark_of(tk.load(root)))


def command(tell: Tell, root: str, words: list[str]) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        cli.app([word.replace("ROOT", root) for word in words], standalone_mode=False)


def inspector(tell: Tell, root: str) -> None:
    for checkpoint in tk.checkpoints(root):
        with suppress(tk.CheckpointError):
            tell("loads", _mark_of(tk.load(checkpoint)))


def _take_locks_out() -> None:
    """As on a mount whose locks are local to a node: each succeeds, and keeps nobody out."""
    control = fcntl.fcntl
    fcntl.flock = fcntl.lockf = lambda *_: None
    fcntl.fcntl = lambda file, what, data=0: data if what in _LOCK_COMMANDS else control(file, what, data)


def serve(
    pipe: Connection,
    host: str,
    environment: dict[str, str],
    watched: str | None,
    has_locks: bool,
    patches: list[Callable[[], Any]],
) -> None:
    """Do one task after another. Files below `watched` are touched only in this process's turn."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(environment)
    socket.gethostname = lambda: host
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("tensorkeep").disabled = True
    if not has_locks:
        _take_locks_out()
    for patch in patches:
        patch().start()
    talking, is_working = threading.RLock(), False

    def tell(*message: object) -> None:
        with talking:
            pipe.send(message)

    def ask_for_turn(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _FILE_EVENTS and (path := str(arguments[0])).startswith(watched):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            with talking:
                if is_working:
                    tell("turn", f"{'write' if is_write else event.removeprefix('os.')} {path}")
                    pipe.recv()

    if watched:
        sys.addaudithook(ask_for_turn)
    with suppress(EOFError):
        while True:
            task, arguments = pipe.recv()
            is_working, failure = True, None
            try:
                task(tell, *arguments)
            except Exception as error:
                failure = isinstance(error, tk.CheckpointError), f"{type(error).__name__}: {error}"
            with talking:
                is_working = False
                tell("ended", failure)
