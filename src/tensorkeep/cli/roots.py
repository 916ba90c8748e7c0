"""What the commands share that work on the manifests of our own checkpoints."""

import os
from typing import Any

from tensorkeep.cli import output
from tensorkeep.errors import NotFoundError, StorageError
from tensorkeep.foreign import locate
from tensorkeep.run import history
from tensorkeep.run.choose import Chooser, Which
from tensorkeep.run.history import History, Record
from tensorkeep.runtime import log
from tensorkeep.session.reader import nothing_at
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable


def survey(place: Place, *, may_be_empty: bool = False, any_name: bool = False) -> History:
    """The history at `place`. Even with `may_be_empty` the folder must be there, or the path is probably mistyped."""
    store = place.store
    if not locate.is_local_file(store):
        found = history.browse(store) if any_name else history.survey(store)
        if found.records or found.damaged or found.orphans:
            return found
        if may_be_empty and (os.path.isdir(store.location) or any(store.list())):
            return found
        if not any_name and (named := history.of_any_name(store).records):
            raise NotFoundError(
                f"{store.location} is no root, since its checkpoints are not called checkpoint_<step>. It has "
                f"{log.some([record.folder for record in named])}. Pass the path of one of them."
            )
    if locate.find(place, None):
        raise NotFoundError(
            f"{store.location} is not tensorkeep's. If it is another tool's checkpoint, `tensorkeep show` reads it "
            "and `tensorkeep import` converts it."
        )
    raise nothing_at(place)


def survey_root(place: Place) -> History:
    """For a command that changes a root. A framework prunes the folders that it names, and knows nothing of tags."""
    found = survey(place)
    if any(record.folder is None for record in found.records):
        raise ValueError(f"{place.store.location} is one checkpoint. Pass the root that it is in, and its step.")
    return found


def pick(root: Readable, found: History, text: str) -> Record:
    """The one checkpoint of `found` that `text` means. That is a `--which`, or a folder's name as `ls` shows it."""
    which = output.which(text)
    matches = [r for r in found.records if r.folder == text.removesuffix("/")]
    matches = matches or [r for r in found.records if which in (r.number, r.manifest.tag)]
    if len(matches) > 1:
        raise ValueError(f"{text} fits {log.some([r.folder for r in matches])}. Pass the name of one of them.")
    # The chooser also has the errors, which say what there is instead.
    if (record := (matches or chosen(root, which).records)[0]) not in found.records:
        raise StorageError(f"{root.location} has changed meanwhile. Try again.")
    return record


def chosen(root: Readable, which: Which, *, any_name: bool = False) -> History:
    """A history of just the checkpoint that `which` names."""
    record = Chooser(root, which, any_name=any_name).choose()
    return History([record] if record else [])


def is_gone(record: Record, root: Readable) -> bool:
    """What looks like damage may be a running writer that has pruned or replaced the checkpoint."""
    return all(other.key != record.key for other in history.browse(root).records)


def summary(record: Record, root: Readable) -> dict[str, Any]:
    manifest = record.manifest
    return {
        "path": record.store(root).location,
        "step": manifest.step,
        "tag": manifest.tag,
        "metrics": manifest.numbers(),
        "size": manifest.size,
        "written": manifest.written,
        "shared": None if manifest.written is None else manifest.size - manifest.written,
        "ranks": len(manifest.indexes),
        "created": manifest.local_time.isoformat(timespec="seconds"),
        "nan": manifest.nan,
    }
