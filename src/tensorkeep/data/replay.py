"""Bring an iterator that draws random numbers back to where it was, by running it again."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorkeep.devices.generators import GeneratorSet

# Each note holds a generator's state, of 2.5 or 5 kB, and every checkpoint holds all notes.
MOST_NOTES = 512
# Most iterators draw all that they need in `iter()` or in the first `next()`.
_OPENING_CALLS = 2


class ReplayableIterator(Iterator[Any]):
    """An iterator, and the notes from which it can be made again.

    Calls are numbered: 0 is `iter()`, 1 the first `next()`. A note is the state in which a call
    found a generator that it drew from. None is needed while the iterator finds the generator as it
    left it, so notes pile up only where the training draws from the same one in between.

    It is empty until `begin` or `replay`. Only the iterating thread uses it.
    """

    def __init__(self, start: Callable[[], Iterator[Any]], generators: GeneratorSet, *, draws_late: bool) -> None:
        self._start = start
        self._generators = generators
        self._draws_late = draws_late
        self._items: Iterator[Any] = iter(())
        self.calls = 0
        self._opening: list[tuple[int, str, Any]] = []
        self._later: deque[tuple[int, str, Any]] = deque(maxlen=MOST_NOTES)
        self._forgot = False
        self._left: dict[str, Any] = {}
        self.last: Any = None

    def begin(self) -> None:
        self._items = self._watched(self._start)

    def replay(self, saved: Mapping[str, Any], *, used: int, before: Callable[[int], None] | None = None) -> list[Any]:
        """Repeat the saved calls, with no trace in any generator. Returns the items after `used`.

        `before` is given the number of each `next()` that is about to be repeated.
        """
        states: dict[int, dict[str, Any]] = {}
        for call, name, state in saved["notes"]:
            self._note(call, name, state)
            states.setdefault(call, {})[name] = state
        self.calls, self._forgot = saved["calls"], saved["forgot"]
        unused = []
        with self._generators.preserved():
            self._generators.write(states.get(0, {}))
            self._items = self._start()
            for call in range(1, self.calls):
                if before:
                    before(call)
                if call in states:
                    self._generators.write(states[call])
                try:
                    self.last = next(self._items)
                except StopIteration:
                    self._items = iter(())
                    break
                if call > used:
                    unused.append(self.last)
        return unused

    def state(self) -> dict[str, Any]:
        return {"calls": self.calls, "notes": [*self._opening, *self._later], "forgot": self._forgot}

    def __next__(self) -> Any:
        if self._draws_late or self.calls < _OPENING_CALLS:
            self.last = self._watched(self._items.__next__)
        else:
            self.calls += 1
            self.last = next(self._items)
        return self.last

    def _watched(self, call: Callable[[], Any]) -> Any:
        before = self._generators.read()
        try:
            return call()
        finally:
            for name, state in self._generators.read().items():
                if state != before[name]:
                    if before[name] != self._left.get(name):
                        self._note(self.calls, name, before[name])
                    self._left[name] = state
            self.calls += 1

    def _note(self, call: int, name: str, state: Any) -> None:
        if call < _OPENING_CALLS:
            self._opening.append((call, name, state))
        else:
            self._forgot |= len(self._later) == MOST_NOTES
            self._later.append((call, name, state))


def first_states(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The state in which a recorded iterator first found each generator that it drew from."""
    return {name: state for _, name, state in reversed(saved["notes"])}


def only_opening(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The record of `iter()` alone."""
    return {"calls": 1, "notes": [note for note in saved["notes"] if note[0] == 0], "forgot": False}


def opening_of(saved: Mapping[str, Any], *, calls: int) -> dict[str, Any]:
    """The record of an iterator that opens on the same draws, and is then cut up differently."""
    return opening_on(first_states(saved), calls=min(calls, saved["calls"]))


def opening_on(states: Mapping[str, Any], *, calls: int) -> dict[str, Any]:
    """The record of an iterator that finds its generators in `states`, and has them to itself."""
    return {"calls": calls, "notes": [(0, name, state) for name, state in states.items()], "forgot": False}
