"""What may be at the path of a `.ckpt`: our folder, Lightning's file, a link to either, or a killed save."""

import os
import re
from pathlib import Path

from tensorkeep.errors import CheckpointError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.run import folder, history
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage import objects
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import committable

_LAST = re.compile(r"last(-.*)?\.ckpt")


def local(path: str) -> Path | None:
    """`None` for a URL."""
    return None if "://" in path else Path(path).expanduser().absolute()


def has_store(path: str) -> bool:
    """Lightning reads from more places than tensorkeep does: `https://`, `hdfs://` and others."""
    scheme, separator, _ = path.partition("://")
    return not separator or scheme.lower() in (*objects.SCHEMES, "file")


def is_taken(path: Path) -> bool:
    """Whether there is a file or a link, which no folder can replace in one step."""
    return path.is_symlink() or path.is_file()


def beside(path: Path) -> Path:
    """Where the folder is written meanwhile. Lightning takes `last-new.ckpt` for a last checkpoint too."""
    return path.with_stem(f"{path.stem}-new")


def move_in(path: Path) -> None:
    path.unlink(missing_ok=True)
    beside(path).rename(path)


def to_read(path: Path) -> Path:
    """`path`; or the newest whole checkpoint next to it, if it is a `last.ckpt` whose first save was killed."""
    if not _LAST.fullmatch(path.name) or not path.is_dir() or (path / manifest.NAME).exists():
        return path
    times = {other: time for other in path.parent.glob("*.ckpt") if (time := _saved_at(other))}
    if not times:
        raise NotFoundError(
            f"The save of {path} did not finish, and there is no earlier checkpoint. Delete it to start afresh."
        )
    newest = max(times, key=times.__getitem__)
    log.warn(f"The save of {path} did not finish. Took {newest}, the newest that did.")
    return newest


def _saved_at(path: Path) -> float | None:
    if path.is_file():
        return path.stat().st_mtime
    try:
        return history.read_manifest(place_at(path).store).created
    except CheckpointError:
        return None


def holds_ours(path: str, place: Place) -> bool:
    """For a URL too, where a file and a folder are told apart by looking."""
    if found := local(path):
        return found.is_dir()
    return manifest.NAME in place.store.list().files


def remove(path: str, place: Place) -> bool:
    """Delete our checkpoint at `path`. Returns whether that is all there was to do."""
    if os.path.islink(path):
        os.unlink(path)
        return True
    if is_ours := holds_ours(path, place):
        folder.delete(committable(place.store))
    return is_ours
