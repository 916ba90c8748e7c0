"""The `checkpoint-N` folders of an output directory, of which some may be the stock `Trainer`'s."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError
from tensorkeep.foreign import locate
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.run import history, stored
from tensorkeep.run.lock import WriterLock
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage import lock
from tensorkeep.storage.files import explained
from tensorkeep.storage.local import LocalStore

STATE = locate.TRAINER_STATE
_FOLDER = re.compile(r"checkpoint-([0-9]+)")
# What the stock `Trainer` has in a folder while it saves after a signal.
_UNFINISHED = "checkpoint-is-incomplete.txt"
# A later save of the same step must not inherit these, though it does not write them.
_OUTDATED = re.compile(
    r"(pytorch_)?model\b.*|(adapter_(model|config)|pytorch_model_fsdp|optimizer|scheduler|scaler|rng_state).*"
)


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def is_ours(folder: Path) -> bool:
    return folder.is_dir() and any(map(manifest.attempt_of, os.listdir(folder)))


def weight_keys(folder: Path) -> set[str]:
    """Those in the model's safetensors files."""
    files: list[Any] = [safe_open(file, "pt") for file in folder.glob("model*.safetensors")]
    return {key for file in files for key in file.keys()}  # noqa: SIM118


def examine(folder: Path) -> Manifest | None:
    """The manifest, or `None` for a folder of the stock `Trainer`. Raises for damage that shows at a glance."""
    try:
        json.loads((folder / STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        raise CorruptError(f"{folder} has no readable {STATE}") from None
    if not is_ours(folder):
        _examine_stock(folder)
        return None
    try:
        return history.read_manifest(place_at(folder).store)
    except NotFoundError:
        raise CorruptError(f"{folder} has lost its {manifest.NAME}") from None


def _examine_stock(folder: Path) -> None:
    """It syncs nothing, so a power cut can leave any file short."""
    if (folder / _UNFINISHED).exists():
        raise CorruptError(f"{folder} was not finished")
    for file in folder.iterdir():
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.suffix in (".pt", ".pth") and _OUTDATED.fullmatch(file.name):
                zipfile.ZipFile(file).close()
        except (SafetensorError, zipfile.BadZipFile) as error:
            raise CorruptError(f"{file} is damaged: {error}") from None


class OutputFolder:
    """A run's `output_dir`, on the first rank. A checkpoint gets its name, and loses it, by one rename.

    The training thread calls it between saves, and the save's thread calls `publish` and `prune`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        # Uploads to the Hub leave out names that start with an underscore.
        self.drafts = root / "_saving"
        self._replaced = self.drafts / "replaced"
        self._lock = WriterLock(LocalStore(self.drafts))

    def checkpoints(self) -> dict[int, Path]:
        """By step, the highest first, whole or not."""
        found = (_FOLDER.fullmatch(name) for name in LocalStore(self.root).list().folders)
        return dict(sorted(((int(match[1]), self.root / match[0]) for match in found if match), reverse=True))

    @property
    def is_open(self) -> bool:
        return self._lock.is_held

    def open(self) -> None:
        """Become the one writer, and clear away what a killed one has left."""
        with explained("write", self.drafts):
            self.drafts.mkdir(parents=True, exist_ok=True)
            self._lock.take()
            self._clear()

    def recover(self) -> None:
        """A kill may have come between the two renames that replace a checkpoint."""
        for name in LocalStore(self._replaced).list().folders:
            if not (self.root / name).exists():
                os.rename(self._replaced / name, self.root / name)

    def _clear(self) -> None:
        self.recover()
        for path in self.drafts.iterdir():
            if path.name != lock.NAME:
                _remove(path)

    def close(self) -> None:
        if self._lock.is_held:
            # The next writer clears what stays.
            with suppress(OSError, CheckpointError):
                self._clear()
            self._lock.release()
            with suppress(OSError):
                self.drafts.rmdir()

    def publish(self, step: int, weight_files: Sequence[str], draft: Path | None = None) -> None:
        """Give the committed draft's first data files the names of `weight_files`, and the draft its own."""
        draft, folder = draft or self.drafts / folder_name(step), self.root / folder_name(step)
        attempt = history.read_manifest(LocalStore(draft)).attempt
        with explained("write", folder):
            # Its holder would look for it under the old name.
            (draft / lock.NAME).unlink(missing_ok=True)
            for number, name in enumerate(weight_files):
                _link(draft / manifest.data_name(attempt, 0, number), draft / name)
            for parent, _, names in os.walk(draft):
                store = LocalStore(Path(parent))
                for name in filterfalse(manifest.attempt_of, names):
                    store.sync(name)
                store.sync()
            if os.path.lexists(folder):
                self._set_aside(folder, draft)
            os.rename(draft, folder)
            LocalStore(self.root).sync()
            _remove(self._replaced)

    def _set_aside(self, folder: Path, draft: Path) -> None:
        """As under the stock `Trainer`, what others have put in a folder stays when its step is saved again."""
        for path in folder.iterdir():
            is_outdated = manifest.attempt_of(path.name) or _OUTDATED.fullmatch(path.name) or path.name == _UNFINISHED
            if not is_outdated and not (draft / path.name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)
        self._replaced.mkdir(exist_ok=True)
        os.rename(folder, self._replaced / folder.name)

    def prune(self, step: int, limit: int, best: str | None, rejected: Collection[str]) -> None:
        """After `step` is published. Only whole checkpoints count towards the limit."""
        try:
            found, kept = self.checkpoints(), {folder_name(step), *([Path(best).name] if best else [])}
            if len(found) <= limit:
                return
            whole, healthy = _by_age([folder for folder in found.values() if folder.name not in rejected])
            kept = (kept | set(healthy[:1])) & set(whole) | {folder_name(step)}
            kept.update([name for name in whole if name not in kept][: max(limit - len(kept), 0)])
            for number, folder in found.items():
                # A callback may have begun to fill the folder of a later step.
                if folder.name not in kept and (number < step or folder.name in whole):
                    os.rename(folder, self.drafts / "pruned")
                    _remove(self.drafts / "pruned")
        except (CheckpointError, OSError) as error:
            log.warn(f"Could not prune {self.root}, so it holds more than save_total_limit checkpoints: {error}")


def _by_age(folders: Sequence[Path]) -> tuple[list[str], list[str]]:
    """The names of those that `examine` passes, and of those that can be trained on from, the newest first."""
    found = []
    for position, folder in enumerate(folders):
        with suppress(CorruptError):
            ours = examine(folder)
            created = ours.created if ours else (folder / STATE).stat().st_mtime
            is_unfit = ours and (ours.nan or stored.lack(store := LocalStore(folder), ours, store.stat()))
            found.append((-created, position, folder.name, bool(is_unfit)))
    found.sort()
    return [name for _, _, name, _ in found], [name for _, _, name, is_unfit in found if not is_unfit]


def _link(file: Path, link: Path) -> None:
    link.unlink(missing_ok=True)
    try:
        os.link(file, link)
    except OSError:
        # Mounted buckets and some network file systems have no hard links.
        shutil.copyfile(file, link)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
