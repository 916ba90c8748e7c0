"""The numbered folders of a project, of which some may be Accelerate's own."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import RNG_STATE_NAME

from tensorkeep.errors import CheckpointError, CorruptError
from tensorkeep.format import manifest
from tensorkeep.run import folder, history, pruning
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.store import committable


def _marks(path: Path) -> list[Path]:
    # Accelerate writes the generators after the models and optimizers.
    return list(path.glob(f"{RNG_STATE_NAME}_*.pkl"))


def is_accelerates(path: Path) -> bool:
    return bool(_marks(path))


def is_ours(path: Path) -> bool:
    has_manifest = (path / manifest.NAME).exists()
    return has_manifest and any(manifest.attempt_of(file.name) for file in path.iterdir()) and not _marks(path)


def supersede(path: Path) -> None:
    """After our commit in a folder that Accelerate had saved to. Its other files may be a hook's too, and stay."""
    try:
        for mark in _marks(path):
            mark.unlink()
    except OSError as error:
        log.warn(f"load_state() would still take Accelerate's older files in {path}: {error}")


@dataclass(frozen=True)
class Project:
    """The folder `<project_dir>/checkpoints`. `prune` runs on the thread that commits."""

    root: Path

    def folder(self, number: int) -> Path:
        return self.root / history.folder_name(number)

    def numbers(self) -> list[int]:
        """Of all its folders, whole or not, in numeric order."""
        found = {history.step_of(path.name) for path in self.root.glob("checkpoint_*")}
        return sorted(number for number in found if number is not None and self.folder(number).is_dir())

    def saved(self) -> list[int]:
        return [n for n in self.numbers() if is_ours(self.folder(n)) or is_accelerates(self.folder(n))]

    def kept_beside(self, total_limit: int | None) -> list[int]:
        """What stays of the present checkpoints when one more is saved."""
        saved = self.saved()
        return saved if total_limit is None else saved[max(len(saved) - total_limit + 1, 0) :]

    def candidates(self) -> tuple[list[Path], list[str]]:
        """What `load_state()` tries, in order, and why it does not try others."""
        found = history.scan(place_at(self.root).store)
        theirs = [n for n in self.numbers() if is_accelerates(self.folder(n))][::-1]
        steps = {history.step_of(r.folder or "") or 0: r.manifest.nan for r in reversed(found.records)}
        newest = next(iter(steps), -1)
        order = [n for n in theirs if n > newest] + [n for n, nan in steps.items() if not nan]
        order += [n for n in theirs if n < newest] + [n for n, nan in steps.items() if nan]
        # With nothing else there, a folder without its manifest is a first save that was killed.
        passed_over = [*found.damaged.values(), *(found.orphans.values() if order else ())]
        if steps.get(newest) and order[0] < newest:
            passed_over.append(f"{self.folder(newest).name} has NaN in its parameters")
        names = {history.step_of(r.folder or ""): r.folder for r in found.records}
        return [self.root / (names.get(number) or self.folder(number).name) for number in order], passed_over

    def prune(self, newest: int, kept: list[int]) -> None:
        """After the commit of `newest`. Whole folders go, as in Accelerate: with the files that hooks wrote."""
        supersede(self.folder(newest))
        try:
            store = committable(place_at(self.root).store)
            records = history.scan(store).records
            names = [record.folder for record in records]
            healthy = [record for record in records if not record.manifest.nan]
            spared = {record.folder for record in (*healthy[-1:], *(r for r in records if r.manifest.tag))}
            spared |= {self.folder(number).name for number in (newest, *kept)}
            staying = [record for record in records if record.folder in spared and not record.manifest.tag]
            if self.folder(newest).name not in names or not pruning.are_whole(store, staying):
                raise CorruptError("one of those that would stay is incomplete")
            # What is newer than this save is a second writer's.
            spared.update(names[names.index(self.folder(newest).name) :])
            # With NaN in all of ours, Accelerate's own may be the last that can be trained on from.
            doomed = set(self.saved() if healthy else filter(lambda n: is_ours(self.folder(n)), self.saved()))
            unfinished = {number for number in self.numbers() if number < newest} - set(self.saved())
            attempts = {record.folder: record.manifest.attempt for record in records}
            for number in sorted(doomed | unfinished):
                if (path := self.folder(number)).name not in spared:
                    _delete(path, attempts.get(path.name))
        except (CheckpointError, OSError) as error:
            log.warn(f"Could not prune {self.root}, so it holds more than total_limit checkpoints: {error}")


def _delete(path: Path, attempt: str | None) -> None:
    if path.is_symlink():
        path.unlink()
        return
    # What marks the folder as a checkpoint goes first, so that a kill leaves no half of one.
    for mark in _marks(path):
        mark.unlink()
    store = committable(place_at(path).store)
    if attempt:
        folder.delete(store, attempt)
    else:
        folder.sweep(store)
    # Files of ours that are still there are a live writer's, or were put there by the user.
    files, folders = store.list()
    if not any(map(manifest.attempt_of, files)):
        for name in folders:
            (path / name).unlink() if (path / name).is_symlink() else shutil.rmtree(path / name)
        store.delete(name for name in files if name != manifest.NAME or not attempt)
        store.remove()
