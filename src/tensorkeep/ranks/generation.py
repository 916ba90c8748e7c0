"""A name for this start of the job, on which all ranks agree.

Under torchrun the store outlives a restart, with whatever keys the dead ranks have left. Each agent counts restarts by
itself, so its count is no such name. Instead each rank draws a ticket, and the leader answers it. Only a living leader
can answer a ticket that has just been drawn.
"""

import atexit
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from tensorkeep.ranks.client import Client, in_background
from tensorkeep.runtime.forks import Owner

_all: "weakref.WeakSet[Generation]" = weakref.WeakSet()


class Generation:
    """Found on a thread of its own, so that making one waits for no other rank. Any thread may ask.

    `introduce` is called with the prefix before anyone can use it. The leader answers only while `is_current()`.
    """

    def __init__(
        self,
        client: Client,
        root: str,
        rank: int,
        size: int,
        introduce: Callable[[str], None],
        is_current: Callable[[], bool],
        server: Any,
    ) -> None:
        # What all of this generation's keys start with, once that is known.
        self.prefix: str | None = None
        self._client, self._root, self._rank, self._size = client, root, rank, size
        self._introduce, self._is_current = introduce, is_current
        self._owner, self._is_stopped = Owner(), False
        # On rank 0 the store's server lives as long as this object, and its end would break the thread's wait.
        self._server = server
        self._ticket: int | None = None
        self._work = client.start(self._find)
        _all.add(self)

    @property
    def error(self) -> BaseException | None:
        return self._work.exception() if self._work.done() else None

    def then(self, work: Callable[[], None]) -> None:
        """Do `work` in the background once the generation is known, if it ever is. Not for the leader."""
        self._work.add_done_callback(lambda _: self.prefix and in_background(work))

    def _find(self) -> None:
        try:
            (self._ask if self._rank else self._answer)()
        finally:
            self._server = None

    def _settle(self, number: int) -> None:
        self._introduce(prefix := f"{self._root}/{number}")
        self.prefix = prefix
        self._client.notify()

    def _draw(self) -> int:
        ticket: int = self._client.store.add(f"{self._root}/tickets", 1)
        self._client.wake(f"{self._root}/drawn/{ticket}")
        return ticket

    def _ask(self) -> None:
        self._ticket = self._draw()
        if self._is_stopped:
            return
        self._client.await_key(key := f"{self._root}/answer/{self._ticket}")
        if number := self._client.peek(key):
            is_last = self._client.store.add(f"{self._root}/{int(number)}/joined", 1) == self._size - 1
            if is_last:
                self._draw()
            self._settle(int(number))

    def _answer(self) -> None:
        store, root = self._client.store, self._root
        number, answered = store.add(f"{root}/generations", 1), store.add(f"{root}/answered", 0)
        self._settle(number)
        while True:
            drawn = store.add(f"{root}/tickets", 0)
            if self._is_stopped or not self._is_current() or store.add(f"{root}/{number}/joined", 0) >= self._size - 1:
                return
            answers = {f"{root}/answer/{ticket}": str(number) for ticket in range(answered + 1, drawn + 1)}
            store.multi_set([*answers, f"{root}/answered"], [*answers.values(), str(answered := drawn)])
            self._client.await_key(f"{root}/drawn/{drawn + 1}")

    def stop(self) -> None:
        """Stop waiting for ranks that have not come."""
        if self._owner.is_here and not self._work.done() and not self._is_stopped:
            self._is_stopped = True
            in_background(self._release)
            futures.wait([self._work], timeout=1)

    def _release(self) -> None:
        with suppress(dist.DistError):
            if not self._rank:
                self._draw()
            elif self._ticket:
                self._client.wake(f"{self._root}/answer/{self._ticket}")


@atexit.register
def _stop_all() -> None:
    for generation in list(_all):
        generation.stop()
