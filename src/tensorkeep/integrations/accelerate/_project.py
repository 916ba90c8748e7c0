"""The numbered folders of a project, of which some may be Accelerate's own."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import RNG_STATE_NAME

from tensorkeep.errors import CheckpointError
from tensorkeep.format import manifest
from tensorkeep.run import folder, history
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
        found = (history.step_of(path.name) for path in self.root.glob("checkpoint_*") if path.is_dir())
        return sorted(number for number in found if number is not None)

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
        return [self.folder(number) for number in order], passed_over

    def prune(self, newest: int, kept: list[int]) -> None:
        """After the commit of `newest`. Whole folders go, as in Accelerate: with the files that hooks wrote."""
        supersede(self.folder(newest))
        try:
            store = place_at(self.root).store
            records = history.scan(store).records
            healthy = [record for record in records if not record.manifest.nan]
            spared = {record.folder for record in (*healthy[-1:], *(r for r in records if r.manifest.tag))}
            # With NaN in all of ours, Accelerate's own may be the last that can be trained on from.
            doomed = set(self.saved() if healthy else filter(lambda n: is_ours(self.folder(n)), self.saved()))
            unfinished = {number for number in self.numbers() if number < newest} - set(self.saved())
            for number in sorted((doomed | unfinished) - {newest, *kept}):
                if (path := self.folder(number)).name not in spared:
                    _delete(path)
        except (CheckpointError, OSError) as error:
            log.warn(f"Could not prune {self.root}, so it holds more than total_limit checkpoints: {error}")


def _delete(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
        return
    # What marks the folder as a checkpoint goes first, so that a kill leaves no half of one.
    for mark in _marks(path):
        mark.unlink()
    if is_ours(path):
        folder.delete(committable(place_at(path).store))
    if path.exists():
        shutil.rmtree(path)
