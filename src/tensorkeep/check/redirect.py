"""Which paths stand for checkpoints of the script's own, and where those are during a check.

A path here is absolute, and `s3://bucket/run` is spelled `/s3:/bucket/run`. Its stand-in is the same path below the
check's folder. Checkpoints come in *families*: those in one folder whose names differ only in numbers.
"""

import os
import re
import stat
from collections.abc import Iterable
from functools import cache
from os import listdir, lstat  # Bound now, since `overlay` replaces those in `os`.
from pathlib import Path
from urllib.request import url2pathname

from tensorkeep.format import manifest
from tensorkeep.run import history

_URL = re.compile(r"([A-Za-z0-9]+)://(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?\d[\d.]*")


def absolute(spelling: str) -> str:
    if not (url := _URL.fullmatch(spelling)):
        return os.path.abspath(os.path.expanduser(spelling))
    if url[1].lower() == "file":
        return os.path.abspath(url2pathname("/" + url[2].partition("/")[2]))
    return os.path.normpath(f"/{url[1].lower()}:/{url[2].partition('?')[0]}")


def in_root(root: str) -> str:
    """A checkpoint whose family is that of all in `root`."""
    return os.path.join(root, history.folder_name(0))


def family(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    # Lightning's `last.ckpt`, `last-v1.ckpt` and `epoch=3.ckpt` replace and delete each other.
    return folder, ".ckpt" if name.endswith(".ckpt") else _NUMBER.sub("#", name)


def family_name(path: str) -> str:
    return os.path.join(*family(path))


def mode(path: str) -> int:
    """Zero if there is nothing."""
    try:
        return lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def exists(path: str) -> bool:
    return bool(mode(path))


def names_in(folder: str) -> list[str]:
    try:
        return listdir(folder)
    except (OSError, ValueError):
        return []


def _is_checkpoint(folder: str) -> bool:
    return exists(os.path.join(folder, manifest.NAME)) and any(map(manifest.attempt_of, names_in(folder)))


def checkpoint_below(path: str) -> str | None:
    """`path` if it is a checkpoint of the user's, or one at any depth below it."""
    if _is_checkpoint(path):
        return path
    folders = (folder for name in names_in(path) if stat.S_ISDIR(mode(folder := os.path.join(path, name))))
    return next(filter(None, map(checkpoint_below, folders)), None)


@cache
def _is_root_or_checkpoint(folder: str) -> bool:
    numbered = [os.path.join(folder, name) for name in names_in(folder) if history.step_of(name) is not None]
    return any(map(_is_checkpoint, [folder, *numbered]))


class Redirect:
    """The script's view of its checkpoints: only those that the check's runs have written. Any thread may ask."""

    def __init__(self, files: Path, outputs: Iterable[str], inputs: Iterable[str]) -> None:
        self._files, self._families = str(files), set(map(family, outputs))
        self._here = {str(folder) for folder in (Path.cwd(), *Path.cwd().parents)}
        self._inputs = set(inputs)
        # Of the user's own: what was opened as a checkpoint or a root, and the folders that were listed.
        self._opened: set[str] = set()
        self._listed: set[str] = set()
        # A folder with nothing but checkpoints is not there on a fresh run, and scripts go by that.
        self._absent = {
            folder
            for folder, _ in self._families
            if (paths := self._entries(folder)) and all(self._is_member(path) for path in paths)
            if folder not in self._here and self._inputs.isdisjoint(paths)
        }

    def stand_in(self, path: str) -> str:
        return path if self.is_stand_in(path) else self._files + path

    def is_stand_in(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._files}/")

    def original(self, path: str) -> str:
        return path.removeprefix(self._files) if self.is_stand_in(path) else path

    def owns(self, path: str, *, writes: bool) -> bool:
        """Whether `path` is in a checkpoint of the script's own, written yet or not."""
        while path not in self._here and path != os.path.dirname(path):
            if path in self._absent:
                return True
            if self._is_member(path) and (writes or path not in self._inputs or exists(self.stand_in(path))):
                return True
            path = os.path.dirname(path)
        return False

    def guards(self, path: str) -> bool:
        """Whether `path` is in a root or a checkpoint. The script sees the user's files there, and changes copies."""
        while path not in self._here and path != os.path.dirname(path):
            if self._is_member(in_root(path)) or _is_root_or_checkpoint(path):
                return True
            path = os.path.dirname(path)
        return False

    def holds_outputs(self, path: str) -> bool:
        return any(f"{folder}/".startswith(f"{path}/") for folder, _ in list(self._families))

    def locate(self, spelling: str) -> str:
        """For tensorkeep's own use. What the user has there can be read, until the script turns out to write it."""
        path = absolute(spelling)
        is_url = bool(_URL.match(spelling)) and not spelling.lower().startswith("file:")
        is_vacant = not is_url and not names_in(path) and not os.path.isfile(path)
        if is_vacant or self.is_stand_in(path) or self.owns(path, writes=False) or self._is_member(in_root(path)):
            return self.stand_in(path)
        self._opened.add(path)
        return spelling

    def note_listed(self, folder: str) -> None:
        self._listed.add(folder)

    def is_claimed(self, output: str) -> bool:
        return self._is_member(output) and output not in self._inputs

    def claim(self, output: str) -> tuple[list[str], bool]:
        """Take `output`'s family for the script's own. Returns its inputs, and whether the user has others there."""
        folder = os.path.dirname(output)
        # One that was asked for by name is another run's, such as the `stage1` from which `stage2` starts.
        was_searched = folder in self._listed or folder in self._opened
        inputs = [path for path in self._opened if family(path) == family(output) and not was_searched]
        self._families.add(family(output))
        self._inputs = (self._inputs | set(inputs)) - {output}
        others = [path for path in self._entries(folder) if family(path) == family(output) and path not in self._inputs]
        return [path for path in inputs if path != output], bool(others or self._opened & {folder, output})

    def _is_member(self, path: str) -> bool:
        return family(path) in self._families

    def _entries(self, folder: str) -> list[str]:
        return [os.path.join(folder, name) for name in names_in(folder)]
