"""Lets one process at a time touch the store, in an order that a seed decides."""

import multiprocessing
import queue
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torture.writers import actors

# Seconds. A process that asks for no turn for this long is waiting for another, which then goes on without it.
_IDLE = 0.5
_HANG = 60
_CHANGES = ("write", "rename", "remove", "rmdir", "link", "PUT", "DELETE", "POST")

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torture.writers.preloaded"])


class Event(NamedTuple):
    """Its position in the log is its time."""

    node: str
    kind: str
    value: Any = None


class Hang(Exception):
    pass


@dataclass(eq=False)
class Node:
    """One process. Only the scheduler's thread touches this."""

    name: str
    process: Any
    pipe: Any
    # The operations that wait for their turn, each with the call that lets it go on or drops it.
    waiting: list[tuple[str, Callable[[bool], object]]] = field(default_factory=list)


class Scheduler:
    """Threads that listen to the processes and to their requests put messages in a queue. The caller's acts on them."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._messages: queue.SimpleQueue[tuple[Node, tuple[Any, ...]]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.nodes):
            self._kill(name)

    def start(self, name: str, *settings: object) -> None:
        """Start the node's process, unless it lives."""
        if name in self.nodes:
            return
        ours, theirs = _processes.Pipe()
        node = Node(name, _processes.Process(target=actors.serve, args=(theirs, name, *settings), daemon=True), ours)
        self.nodes[name] = node
        node.process.start()
        theirs.close()

        def listen() -> None:
            with ours, suppress(EOFError, OSError):
                while message := ours.recv():
                    go_on = [lambda may: may and ours.send(None)] if message[0] == "turn" else []
                    self._messages.put((node, (*message, *go_on)))

        threading.Thread(target=listen, daemon=True).start()

    def wait_for_turn(self, name: str, operation: str) -> bool:
        """For a server's thread that has a request of that node's. False if the node is killed first."""
        answer: queue.SimpleQueue[bool] = queue.SimpleQueue()
        if not (node := self.nodes.get(name)):
            return False
        self._messages.put((node, ("turn", operation, answer.put)))
        return answer.get()

    def run(
        self, tasks: dict[str, tuple[Any, ...]], chance: random.Random, *, kills: int = 0, by_saves: bool = False
    ) -> list[Event]:
        """Run each node's task to its end, and kill up to `kills` of them on the way.

        With `by_saves`, a node goes on until its save is acknowledged, and another has the next turn.
        """
        log: list[Event] = []
        for name, (task, *arguments) in tasks.items():
            self.nodes[name].pipe.send((task, arguments))
        running, idle, current = set(tasks), set(), None
        # Rare switches leave one process standing in mid-operation while others do all their work.
        switching, heard = chance.choice([0.01, 0.03, 0.1, 0.4]), 0
        while self._listen(running, idle, log):
            if by_saves:
                switching, heard = any(event.kind == "acknowledged" for event in log[heard:]), len(log)
            ready = sorted(name for name in running if self.nodes[name].waiting)
            is_change = current in ready and self.nodes[current].waiting[0][0].startswith(_CHANGES)
            if current not in ready or chance.random() < switching * (3 if is_change else 1):
                current = chance.choice([name for name in ready if name != current] or ready)
            if kills and chance.random() < 0.02:
                kills -= 1
                running.remove(current)
                self._kill(current)
                log.append(Event(current, "killed"))
                continue
            operation, go_on = self.nodes[current].waiting.pop(0)
            log.append(Event(current, "does", operation))
            idle.discard(current)
            go_on(True)
        return log

    def _listen(self, running: set[str], idle: set[str], log: list[Event]) -> bool:
        """Wait until every process has come to its next operation, or is idle. False once all have ended."""
        while running:
            busy = {name for name in running if not self.nodes[name].waiting}
            is_any_ready = busy != running
            if is_any_ready and busy <= idle and self._messages.empty():
                return True
            try:
                node, (kind, *values) = self._messages.get(timeout=_IDLE if is_any_ready else _HANG)
            except queue.Empty:
                if not is_any_ready:
                    for name in running:
                        self._kill(name)
                    raise Hang(f"{sorted(running)} hang") from None
                idle |= busy
                continue
            is_alive = self.nodes.get(node.name) is node
            if kind == "turn" and is_alive and node.name in running:
                node.waiting.append((values[0], values[1]))
            elif kind == "turn":
                values[1](is_alive)
            elif is_alive:
                log.append(Event(node.name, kind, *values))
                if kind == "ended":
                    running.remove(node.name)
                    while node.waiting:
                        node.waiting.pop()[1](True)
        return False

    def _kill(self, name: str) -> None:
        node = self.nodes.pop(name)
        node.process.kill()
        node.process.join()
        for _, go_on in node.waiting:
            go_on(False)
