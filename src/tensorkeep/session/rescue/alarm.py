"""How the ranks hear that one has failed, and find out who is left. No rank leads, since any may be dead."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist
import xxhash

from tensorkeep.errors import RankError
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import threads

# For how many seconds `participants` waits for a rank that is not known to be dead.
PATIENCE = 5.0
# A store counts the milliseconds of a wait in 31 bits, and prints a warning when they are up.
_LONGEST_WAIT = timedelta(days=24)
_STOP = b"stop"

# By default process group: how many alarms each set of ranks has had. All of them make theirs in the same order.
_counts: weakref.WeakKeyDictionary[Any, Counter[tuple[int, ...]]] = weakref.WeakKeyDictionary()


class Alarm:
    """One rank's side of an alarm that rings once. A thread waits for it inside the store, at no cost in requests.

    The training thread makes and closes it. The other methods use the store, and are for threads that may hang.
    """

    def __init__(self, ranks: Ranks, on_alarm: Callable[[Any], None]) -> None:
        self._ranks, self.members, self.joined = ranks, ranks.members, ranks.joined
        self._me = self.members[ranks.rank]
        (counts := _counts.setdefault(ranks.joined(), Counter()))[self.members] += 1
        self.name = f"rescue/{xxhash.xxh3_64_hexdigest(repr(self.members).encode())}/{counts[self.members]}"
        self._keys: Any = None
        self._is_connected = threading.Event()
        self._answering = threading.Lock()
        self._listener = threads.thread("alarm", lambda: self._listen(on_alarm), daemon=True)
        self._listener.start()

    def _listen(self, on_alarm: Callable[[Any], None]) -> None:
        with suppress(dist.DistError, RankError):
            try:
                self._keys = self._ranks.keys(self.name, self._ranks.timeout)
                # A connection serves one request at a time.
                waiting = self._keys and self._ranks.keys(self.name, self._ranks.timeout)
            finally:
                self._is_connected.set()
            if waiting and (message := _wait_for(waiting, f"bell/{self._me}")) != _STOP:
                on_alarm(msgspec.msgpack.decode(message))

    @property
    def _store(self) -> Any:
        if not self._is_connected.wait(PATIENCE) or self._keys is None:
            raise RankError("The rendezvous store cannot be reached.")
        return self._keys

    def announce(self, holds: bytes) -> None:
        """Say what this rank holds, for the others to know once it is dead."""
        self._is_connected.wait()
        self._store.set(f"holds/{self._me}", holds)

    def held_by(self, member: int) -> bytes:
        return bytes(self._store.get(key)) if self._store.check([key := f"holds/{member}"]) else b""

    def ring(self, message: Any) -> None:
        """Have `on_alarm` called with `message` on all ranks, unless another has been first."""
        if self._store.add("rung", 1) == 1:
            bells = [f"bell/{member}" for member in self.members]
            self._store.multi_set(bells, [msgspec.msgpack.encode(message)] * len(bells))

    def participants(self) -> tuple[int, ...]:
        """The members that take part. The first to come waits for the rest, and its list counts for all."""
        store = self._store
        if self._answering.acquire(blocking=False):
            store.append("present", f"{self._me} ")
            store.add("answers", 1)
        if store.add("callers", 1) == 1:
            deadline = time.monotonic() + PATIENCE
            while not self._have_all_answered() and time.monotonic() < deadline:
                time.sleep(0.01)
            store.set("participants", store.get("present"))
        store.wait(["participants"], timedelta(seconds=2 * PATIENCE))
        present = set(map(int, store.get("participants").split()))
        return tuple(member for member in self.members if member in present)

    def _have_all_answered(self) -> bool:
        store, dead = self._store, self._ranks.dead()
        if store.add("answers", 0) + len(dead) < len(self.members):
            return False
        # A rank may have answered before it ended.
        answered = [store.get(key) for key in ("present", "absent") if store.check([key])]
        return dead.union(map(int, b"".join(answered).split())).issuperset(self.members)

    def close(self) -> None:
        """Spare the others the wait for this rank. A thread inside the store would abort the process at its exit."""

        def leave() -> None:
            with suppress(dist.DistError, RankError):
                if self._answering.acquire(blocking=False):
                    self._store.append("absent", f"{self._me} ")
                    self._store.add("answers", 1)
                self._store.set(f"bell/{self._me}", _STOP)
            self._listener.join(PATIENCE)
            self._keys = None

        (leaving := threads.thread("alarm-off", leave, daemon=True)).start()
        leaving.join(PATIENCE)


def _wait_for(store: Any, key: str) -> bytes:
    while True:
        start = time.monotonic()
        try:
            store.wait([key], _LONGEST_WAIT)
            return bytes(store.get(key))
        except dist.DistError:
            if time.monotonic() - start < _LONGEST_WAIT.total_seconds() / 2:
                raise
