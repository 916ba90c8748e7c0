"""Filling a mirror in the background, on the leader: what is copied next, retries, and the wait at the end."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from tensorkeep.errors import CheckpointError, CorruptError, StorageError
from tensorkeep.run import folder
from tensorkeep.run.history import Key, Record
from tensorkeep.run.mirror.root import MirrorRoot
from tensorkeep.runtime import interrupts, log, threads
from tensorkeep.storage.store import Readable, committable

# In seconds: the pauses between tries, and between two reports of one outage.
_FIRST_PAUSE, _LONGEST_PAUSE, _REMINDER = 0.25, 30.0, 600.0
# Somebody who waits gets this many more tries, or one that fails after this long without progress.
_LAST_TRIES, _LONG_TRY = 3, 20.0
_TICK, _WARN_AFTER = 0.1, 30.0


class _GivenUp(Exception):
    pass


def _warn(message: str) -> None:
    # A filter that turns warnings into errors would end the thread, with nobody to hear of it.
    with suppress(Warning):
        log.warn(message)


class MirrorUploader:
    """Copies what the mirror is owed, on a thread that it has only for so long. Any thread may call it.

    `patience` bounds a wait in which nothing moves.
    """

    def __init__(self, source: Readable, root: MirrorRoot, patience: float) -> None:
        self.root = root
        # The attempt that is being copied. Its files must stay, even once it is pruned or replaced.
        self.in_use: set[str] = set()
        self._source, self._patience = source, patience
        self._changed = threading.Condition()
        self._worker: threading.Thread | None = None
        self._offered: list[Record] = []
        # The folder of the last save that has begun, and the last checkpoint that this process has committed.
        self._saving: str | None = None
        self._saved: Record | None = None
        # By checkpoint: why the root's copy is of no use.
        self._damaged: dict[Key, str] = {}
        self._took_newest = False
        self._moved_at, self._warn_at = 0.0, math.inf
        # The tries that have failed since somebody began to wait; `None` while nobody does.
        self._last_tries: int | None = None
        # Why the copying was given up.
        self._failure: str | None = None

    def expect(self, name: str) -> None:
        """A save into this folder of the root begins."""
        with self._changed:
            self._saving = name

    def offer(self, records: Sequence[Record], saved: Record | None = None) -> None:
        """The root's good checkpoints are now these. No other is taken up once this has returned."""
        with self._changed:
            self._offered, self._saved = list(records), saved or self._saved
            self._failure = self._last_tries = None
            self._changed.notify_all()
            if self.is_busy:
                return
            # A daemon, so that a store that hangs cannot keep the process. The other thread sees to the exit.
            self._worker = threads.thread("mirror", self._work, daemon=True)
            self._worker.start()
            threads.thread("mirror-exit", self._guard_exit, daemon=False).start()

    @property
    def is_busy(self) -> bool:
        # In a forked child, no thread of the parent's is alive.
        return self._worker is not None and self._worker.is_alive()

    def _owed(self) -> list[Record]:
        return self.root.owed([record for record in self._offered if record.key not in self._damaged])

    def _work(self) -> None:
        pause, reported_at = _FIRST_PAUSE, -math.inf
        while record := self._take():
            try:
                self._copy(record)
            except Exception as error:
                if self._failure is None and time.monotonic() - reported_at > _REMINDER:
                    reported_at = time.monotonic()
                    _warn(
                        f"The mirror {self.root.location} cannot take {record.folder}. Training goes on, and the "
                        f"copy is tried again. {_text(error)}"
                    )
                self._rest(pause, _text(error))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause, reported_at = _FIRST_PAUSE, -math.inf

    def _take(self) -> Record | None:
        with self._changed:
            owed = [] if self._failure else self._owed()
            if not owed:
                # One that has only caught up must not keep out the run's next writer.
                if self._saved is None:
                    self.root.release()
                self._worker = None
                self._changed.notify_all()
                return None
            # The newest and the backlog take turns, so that neither starves when saves outpace the mirror.
            is_backlogs_turn = self._took_newest and self._last_tries is None
            record = owed[0] if is_backlogs_turn else owed[-1]
            self._took_newest = record is self._offered[-1]
            self.in_use.add(record.manifest.attempt)
            return record

    def _copy(self, record: Record) -> None:
        started = time.perf_counter()
        with self._changed:
            later = self._owed()
        try:
            sent = self.root.deliver(self._source, record, later, self._advance)
        except CorruptError as error:
            self._damaged[record.key] = str(error)
            _warn(f"{record.folder} is not copied to the mirror {self.root.location}: {error}.")
            return
        finally:
            self._drop_pruned(record)
        with self._changed:
            self._moved_at = time.monotonic()
            if self._last_tries:
                self._last_tries = 0
        log.logger.info(
            "Mirrored %s/%s: %s sent in %.2f s",
            *(self.root.location, record.folder, log.size_text(sent)),
            time.perf_counter() - started,
        )

    def _advance(self, _: int) -> None:
        if self._failure:
            raise _GivenUp
        self._moved_at = time.monotonic()

    def _drop_pruned(self, record: Record) -> None:
        """Delete the files that the root's writer has left for this copy's sake."""
        with self._changed:
            self.in_use.clear()
            if any(other.key == record.key for other in self._offered):
                return
        store = record.store(committable(self._source))
        # What stays is swept by the root's next writer.
        with suppress(CheckpointError):
            folder.sweep(store, keep_folder=True)
        with self._changed, suppress(CheckpointError):
            if record.folder != self._saving:
                store.remove()

    def _rest(self, pause: float, reason: str) -> None:
        """After a failure. A new checkpoint, or somebody who begins to wait, cuts the pause short."""
        with self._changed:
            if self._last_tries is not None:
                self._last_tries, pause = self._last_tries + 1, _FIRST_PAUSE
                if self._last_tries >= _LAST_TRIES or time.monotonic() - self._moved_at > _LONG_TRY:
                    self._give_up(reason)
            if self._failure is None:
                self._changed.wait(pause)

    def _give_up(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._changed.notify_all()

    def drain(self, seconds: float = math.inf) -> bool:
        """Wait until the mirror has what it is owed, or is given up on. False if `seconds` pass first."""
        end = time.monotonic() + seconds
        while self.is_busy and self._failure is None:
            interrupts.deliver()
            with self._changed:
                now = time.monotonic()
                if self._last_tries is None:
                    self._last_tries, self._moved_at, self._warn_at = 0, now, now + _WARN_AFTER
                    self._changed.notify_all()
                if now > self._warn_at:
                    self._warn_at = math.inf
                    _warn(f"Still waiting for the mirror {self.root.location}, after {_WARN_AFTER:g} s.")
                if now - self._moved_at > self._patience:
                    self._give_up(f"Nothing has moved for {self._patience:g} s; if it is only slow, raise timeout.")
                elif now > end:
                    return False
                elif self.is_busy:
                    self._changed.wait(_TICK)
        return True

    def check(self) -> None:
        """After `drain`: raise if this process has saved, and the mirror is left without what it is owed."""
        if self._saved is None:
            return
        if why := self._damaged.get(self._saved.key):
            raise CorruptError(f"The mirror {self.root.location} lacks {self._saved.folder}: {why}.")
        if self._failure is None:
            return
        with self._changed:
            missing = [record.folder for record in reversed(self._owed())]
        if missing:
            raise StorageError(
                f"The mirror {self.root.location} lacks {log.some(missing)}. {self._failure} Nothing is lost in "
                f"{self._source.location}: the next run there catches up, and so does `tensorkeep copy`."
            )

    def _guard_exit(self) -> None:
        worker = self._worker
        while worker and worker.is_alive() and threading.main_thread().is_alive():
            worker.join(_TICK)
        if not threading.main_thread().is_alive() and self._failure is None:
            self.drain()
            try:
                self.check()
            except CheckpointError as error:
                log.logger.error("%s", error)

    def release(self) -> None:
        if self.is_busy:
            with self._changed:
                self._give_up("The wait for it was interrupted.")
        self.root.release()


def _text(error: Exception) -> str:
    return f"{(error.strerror if isinstance(error, OSError) else None) or error}".rstrip(".") + "."
