"""Tagging a checkpoint that is committed already, beside a writer that may be about to prune it.

The tag goes into the manifest, which is committed anew under a save's draft. A pruner that came first is seen here, and
one that comes later sees the draft or the tag.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tensorkeep.errors import CorruptError, NotFoundError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.run import drafts, folder, processes, stored
from tensorkeep.run.drafts import Contents, Draft, Purpose
from tensorkeep.run.links import is_link
from tensorkeep.storage.store import Committable


def tag(store: Committable, attempt: str, name: str, *, replace: bool = False) -> Manifest:
    """Tag the checkpoint in `store`, if it is still `attempt`'s. Once this has returned, no pruning takes it."""
    if is_link(store):
        raise StorageError(f"{store.location} is a link, and nothing is written through one. Tag what it leads to.")
    with _announced(store) as own:
        found, current = _look(store, own, attempt, "prune", "save", "unknown")
        if current.tag not in (None, name) and not replace:
            raise StorageError(f"{store.location} has the tag {current.tag!r}. Pass --force to replace it.")
        if lack := stored.lack(store, current, found.files):
            raise CorruptError(f"{store.location} is not tagged, since it is incomplete: {lack}.")
        tagged = msgspec.structs.replace(current, tag=name)
        store.commit(manifest.NAME, manifest.encode(tagged), attempt=own.name, replaces=found.stored)
        # A save of the same step takes over the tag that it finds, and one that has begun meanwhile may have missed it.
        if _look(store, own, attempt, "save", "unknown")[1].tag != name:
            raise StorageError(f"Another writer has changed the tag of {store.location} meanwhile.")
    return tagged


@contextmanager
def _announced(store: Committable) -> Iterator[Draft]:
    # It explains no files. With no time it ranks below any save, which must never fail for the sake of a tag.
    draft = msgspec.structs.replace(drafts.begin("save", ()), created=0)
    try:
        # A writer that holds the root's lock takes a draft of another machine for dead, unless its folder is locked.
        unlock = store.lock()
        try:
            store.announce(draft.file, draft.encode())
            yield draft
        finally:
            with folder.tidying(store):
                store.delete([draft.file])
            unlock()
    finally:
        drafts.end(draft)
        with folder.tidying(store):
            folder.sweep(store)


def _look(store: Committable, own: Draft, attempt: str, *rivals: Purpose) -> tuple[Contents, Manifest]:
    """The folder and its checkpoint, unless that is another by now or a draft of one of these purposes is there."""
    # A framework's pruning takes no lock, so holding the folder's says nothing of its drafts.
    found = Contents(store, [own.name], trust_lock=False)
    for draft in found.live(*rivals):
        # A bucket's conditional put decides between two tags.
        if draft.attempts or store.has_lock:
            doing = "deleted" if draft.purpose == "prune" else "written"
            raise StorageError(
                f"{store.location} is being {doing} by {processes.describe(draft.writer)}, so a tag would not protect "
                "it. Try again once that has ended."
            )
    if found.checkpoint is None or found.checkpoint.attempt != attempt:
        raise NotFoundError(f"{store.location} has been pruned or saved again meanwhile.")
    return found, found.checkpoint
