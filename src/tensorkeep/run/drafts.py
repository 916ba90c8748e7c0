"""Drafts: the files by which a process says what it is doing in a checkpoint's folder, before it does it.

Everyone puts a draft first and looks for those of others afterwards. So of two that get in each other's way, at least
one knows, whether or not a lock works.
"""

import time
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Literal

import msgspec

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import METADATA_LIMIT, AttemptName, Manifest, Process
from tensorkeep.run import history, processes
from tensorkeep.runtime.caching import cached_property
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.storage.store import Committable

# In seconds: when an attempt that nothing else is known of counts as dead. An upload shows only once it is whole.
LONG_SILENCE = 24 * 3600

# A "prune" deletes the manifest too, and a "sweep" only other files. A "leftover" is a save that may not commit.
Purpose = Literal["save", "prune", "sweep", "leftover", "unknown"]

_under_way: PerProcess[set[str]] = PerProcess(set)


class Draft(msgspec.Struct, frozen=True, omit_defaults=True):
    # The file is `<name>.draft`.
    name: AttemptName
    purpose: Purpose
    # Those whose files it writes or deletes.
    attempts: frozenset[AttemptName]
    writer: Process | None = None
    created: float = 0
    # Of a save in a run: its number, and the attempt of the checkpoint that it goes on from.
    sequence: int = 0
    follows: str | None = None
    # Above that of every draft that was in the folder when this one came.
    turn: int = 0

    @property
    def file(self) -> str:
        return manifest.draft_name(self.name)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


def under_way() -> set[str]:
    """The names of the drafts that this process is still working on."""
    return _under_way.get()


def begin(
    purpose: Purpose, attempts: Iterable[str], name: str | None = None, sequence: int = 0, follows: str | None = None
) -> Draft:
    """A draft that counts as live until `end`. The caller stores it."""
    under_way().add(name := name or manifest.new_attempt())
    return Draft(name, purpose, frozenset(attempts), processes.this(), time.time(), sequence, follows)


def end(draft: Draft) -> None:
    under_way().discard(draft.name)


def _decode(name: str, data: bytes) -> Draft:
    with suppress(ValueError, RecursionError):
        return msgspec.structs.replace(msgspec.json.decode(data, type=Draft), name=name)
    with suppress(CorruptError):
        # A commit on a disk fills the draft with the manifest. A copy's names the writer of the original.
        found = manifest.decode(data, name)
        return Draft(name, "save", frozenset([found.attempt]), found.writer if found.attempt == name else None)
    return Draft(name, "unknown", frozenset([name]))


class Contents:
    """One look at a checkpoint's folder, for the thread that takes it: the files, then the drafts, then the manifest.

    That order matters. A save whose draft is not found here has committed already, or will see the looker's own.
    """

    def __init__(self, store: Committable, own: Container[str] = (), *, trust_lock: bool = True) -> None:
        self.store, self.files, self._trust_lock = store, store.stat(), trust_lock
        self.drafts: list[Draft] = []
        for file in self.files:
            if (name := manifest.attempt_of(file)) and manifest.is_draft(file) and name not in own:
                with suppress(NotFoundError, CorruptError):
                    self.drafts.append(_decode(name, store.get(file, METADATA_LIMIT)))

    @cached_property
    def stored(self) -> bytes | None:
        """The bytes of the manifest."""
        with suppress(NotFoundError):
            return self.store.get(manifest.NAME, METADATA_LIMIT)
        return None

    @cached_property
    def spares(self) -> list[Manifest]:
        return history.spares(self.store, self.files)

    @cached_property
    def checkpoint(self) -> Manifest | None:
        """What a reader would take, unless that is nothing or damaged."""
        if self.stored is not None:
            with suppress(CorruptError):
                return manifest.decode(self.stored, self.store.location)
        return self.spares[-1] if self.spares else None

    @property
    def is_damaged(self) -> bool:
        return self.stored is not None and self.checkpoint is None

    @property
    def attempts(self) -> set[str]:
        """Those that have more than a draft."""
        return {one for file in self.files if (one := manifest.attempt_of(file)) and not manifest.is_draft(file)}

    @property
    def committed(self) -> set[str]:
        """The checkpoint's attempt, and newer ones that a reader would take as soon as its manifest went."""
        if (current := self.checkpoint) is None:
            return set()
        return {current.attempt, *(spare.attempt for spare in self.spares if spare.order >= current.order)}

    @cached_property
    def dead(self) -> list[Draft]:
        return [draft for draft in self.drafts if self._is_dead(draft)]

    def live(self, *purposes: Purpose) -> list[Draft]:
        """The drafts that are not known to be dead."""
        return [draft for draft in self.drafts if draft.purpose in purposes and draft not in self.dead]

    def is_silent(self, attempts: Container[str]) -> bool:
        times = [stat.modified for file, stat in self.files.items() if (manifest.attempt_of(file) or "") in attempts]
        return max(times, default=0) < time.time() - LONG_SILENCE

    def _is_dead(self, draft: Draft) -> bool:
        # A spare manifest comes before the commit, which still needs the draft.
        is_done = self.stored is not None and self.checkpoint is not None and draft.name == self.checkpoint.attempt
        if is_done or (draft.purpose == "leftover" and not draft.attempts & (self.attempts - self.committed)):
            return True
        if draft.name in under_way() or draft.writer == processes.this():
            return draft.name not in under_way()
        if draft.writer and (is_running := processes.is_running(draft.writer)) is not None:
            return not is_running
        return self.is_silent({draft.name, *draft.attempts}) or (self._trust_lock and self.store.is_exclusive())
