"""What `ls`, `verify`, `prune` and `copy` share: they work on the manifests of our own checkpoints."""

import os
from datetime import datetime
from typing import Any

from tensorkeep.errors import NotFoundError
from tensorkeep.foreign import locate
from tensorkeep.format.manifest import NAME as MANIFEST
from tensorkeep.run import history
from tensorkeep.run.history import History, Record
from tensorkeep.session.reader import nothing_at
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable


def survey(place: Place, *, may_be_empty: bool = False) -> History:
    """The history at `place`. Even with `may_be_empty` the folder must be there, or the path is probably mistyped."""
    store = place.store
    if not locate.is_local_file(store):
        found = history.survey(store)
        if found.records or found.damaged or found.orphans:
            return found
        if may_be_empty and (os.path.isdir(store.location) or any(store.list())):
            return found
    if other := locate.find(place, None):
        if other.file == MANIFEST:
            raise NotFoundError(f"{store.location} is a Trainer's folder, not a root. Name one of its checkpoints.")
        raise NotFoundError(
            f"{store.location} is not tensorkeep's. If it is another tool's checkpoint, `tensorkeep show` reads it "
            "and `tensorkeep import` converts it."
        )
    raise nothing_at(place)


def is_gone(record: Record, root: Readable) -> bool:
    """What looks like damage may be a running writer that has pruned or replaced the checkpoint."""
    return record not in history.survey(root).records


def summary(record: Record, root: Readable) -> dict[str, Any]:
    manifest = record.manifest
    return {
        "path": record.store(root).location,
        "step": manifest.step,
        "tag": manifest.tag,
        "metrics": manifest.numbers(),
        "size": manifest.size,
        "ranks": len(manifest.indexes),
        "created": datetime.fromtimestamp(manifest.created).astimezone().isoformat(timespec="seconds"),
        "nan": manifest.nan,
    }
