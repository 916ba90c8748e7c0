"""The saves and the restore of one call of `train`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tensorkeep.api import listing
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.integrations.transformers import _folders
from tensorkeep.integrations.transformers._folders import OutputFolder, folder_name
from tensorkeep.integrations.transformers._progress import Progress
from tensorkeep.integrations.transformers._rescuing import RescuedFolder, TrainerNotes
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.label import label
from tensorkeep.session import observer
from tensorkeep.session.destinations import Folder
from tensorkeep.session.pacing import Pacer
from tensorkeep.session.rescue import Rescuer
from tensorkeep.session.schedule import Steps
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.session.stuck import StuckExit
from tensorkeep.state.kinds.exposed import Exposed

# The entries that are no part of the model or the optimizer.
PROGRESS, FILES = "progress", "files"


class NoCheckpoint(NotFoundError, ValueError):
    """The stock `Trainer` raises a `ValueError` here."""


class Candidate(msgspec.Struct):
    """A folder to resume from. Only ours have a progress and entries."""

    folder: str
    progress: Progress | None = None
    entries: list[str] = []


def describe(folder: str) -> Candidate:
    if not _folders.is_ours(Path(folder)):
        return Candidate(folder)
    _folders.examine(Path(folder))
    checkpoint = listing.open(folder)
    if f"{PROGRESS}/epoch" not in checkpoint:
        raise MismatchError(f"{folder} was not written by a Trainer. Read it with tk.restore().")
    entries = {path.partition("/")[0] for path in checkpoint}
    return Candidate(folder, Progress(**checkpoint[PROGRESS]), sorted(entries))


class Run:
    """Every rank has one, and makes the same calls on it from the training thread. Only `wait` is each rank's own."""

    def __init__(self, timeout: float, *, handles_signals: bool = False, rescue: bool = False) -> None:
        ranks = self.ranks = Ranks(None, timeout)
        self.session = Session(SaveOptions(rng=True, reuse=False), lambda: ranks)
        self.wait = self.session.wait
        self.pacer = Pacer(Steps(sys.maxsize), ranks, lambda: (None, False)) if handles_signals or rescue else None
        self.rescuer = Rescuer(self.session, ranks, self._rescue_to, rng=True) if rescue else None
        self.stuck = StuckExit(self.pacer.signals, ranks, self.session.tracker, self.rescuer) if self.pacer else None
        self.saved_step: int | None = None
        # By name, the folders that the resume has found damaged or with NaN, each with why.
        self.passed_over: dict[str, str] = {}
        self._output: OutputFolder | None = None

    def choose(self, output_dir: str) -> Candidate:
        """The whole checkpoint with the highest step. One with NaN is taken only if there is no other."""

        def decide(_: object) -> tuple[Candidate | None, dict[str, str]]:
            output, passed_over = _output_at(output_dir), dict(self.passed_over)
            with_nan: list[Candidate] = []
            output.recover()
            for folder in output.checkpoints().values():
                if folder.name in passed_over:
                    continue
                try:
                    is_healthy = not ((ours := _folders.examine(folder)) and ours.nan)
                    found = describe(str(Path(output_dir, folder.name)))
                except CorruptError as error:
                    passed_over[folder.name] = str(error).rstrip(".")
                    continue
                if is_healthy:
                    return found, passed_over | {Path(c.folder).name: f"{c.folder} has NaN" for c in with_nan}
                with_nan.append(found)
            return next(iter(with_nan), None), passed_over

        with self.ranks.exchange("resume") as exchange:
            chosen, self.passed_over = exchange.ask(None, decide, (None, tuple[Candidate | None, dict[str, str]]))
        if chosen:
            return chosen
        if self.passed_over:
            raise CorruptError(f"Every checkpoint of {output_dir} is damaged: {'; '.join(self.passed_over.values())}.")
        raise NoCheckpoint(f"No valid checkpoint found in output directory ({output_dir})")

    def draft(self, output_dir: str, step: int) -> Path:
        """The folder for the files of `step` that Transformers writes."""
        if self.rescuer:
            self.rescuer.pause()
        self.session.tracker.wait()
        if self._output is None:
            output = self._output = _output_at(output_dir)
            with self.ranks.exchange("save") as exchange:
                exchange.ask(None, lambda _: output.open())
        draft = Path(observer.current.claim(self._output.drafts / folder_name(step)))
        draft.mkdir(parents=True, exist_ok=True)
        return draft

    def save(
        self,
        state: dict[str, Any],
        files: Exposed,
        step: int,
        scores: dict[str, float],
        limit: int | None,
        best: str | None,
    ) -> None:
        """Commit the draft with `state` in it, publish it and prune, all in the background."""
        assert self._output is not None
        self.passed_over.pop(folder_name(step), None)
        ending = _Ending(self._output, step, list(files.files), limit, best, list(self.passed_over))
        destination = Folder(place_at(self._output.drafts / folder_name(step)), among_others=True, then=ending.run)
        state = state | {FILES: files} if self.ranks.rank == 0 else state
        self.session.save(state, destination, partial(label, step, None, scores), result=ending.check)
        self.saved_step = step
        if self.pacer:
            self.pacer.restart(None)

    def _rescue_to(self, step: int, notes: TrainerNotes, lost: list[int], is_leader: bool) -> RescuedFolder:
        self._output = self._output or _output_at(notes.output_dir)
        folder = RescuedFolder(self._output, step)
        if is_leader:
            folder.begin(notes, may_replace=folder_name(step) in self.passed_over)
        return folder

    def end(self, error: BaseException | None) -> None:
        """Training has ended, by `error` if there is one."""
        if self.stuck:
            self.stuck.close()
        if self.rescuer:
            self.rescuer.after(error)

    def restore(self, state: dict[str, Any], source: Candidate, *, rng: bool) -> None:
        unwanted = [entry for entry in source.entries if entry not in state]
        try:
            self.session.restore(state, lambda: Folder(place_at(source.folder)), skip=unwanted or None, rng=rng)
        except MismatchError as error:
            raise MismatchError(f"{error}\nSuch options are for tk.restore(). A Trainer takes none.") from None

    def close(self) -> None:
        try:
            self.session.close()
        finally:
            # After Ctrl-C the save may go on.
            if self._output and not self.session.tracker.is_busy:
                self._output.close()
            if self.rescuer:
                self.rescuer.close()
            if self.pacer:
                self.pacer.close()
                self.pacer.signals.pass_on()
            self.ranks.close()


def _output_at(output_dir: str) -> OutputFolder:
    return OutputFolder(Path(observer.current.claim(Path(output_dir, folder_name(0)))).parent.resolve())


class _Ending(msgspec.Struct):
    """What follows the commit of a draft, on the thread of the first rank's save. The other ranks wait for it."""

    output: OutputFolder
    step: int
    weight_files: list[str]
    limit: int | None
    best: str | None
    rejected: list[str]
    failure: Exception | None = None

    def run(self) -> None:
        try:
            self.output.publish(self.step, self.weight_files)
        except Exception as error:
            self.failure = error
            return
        if self.limit is not None and self.limit > 0:
            self.output.prune(self.step, self.limit, self.best, self.rejected)

    def check(self, _: object) -> None:
        if self.failure:
            raise self.failure
