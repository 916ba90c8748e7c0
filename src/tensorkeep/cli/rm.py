"""`tensorkeep rm`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.errors import StorageError
from tensorkeep.run import folder, history, pruning
from tensorkeep.run.history import History, Record
from tensorkeep.run.links import is_link
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.store import Committable, committable


def rm(
    root: output.RootArgument,
    which: Annotated[str, typer.Argument(metavar="WHICH", help=f"The checkpoint: {output.WHICH_FORMS}.")],
    force: Annotated[
        bool, typer.Option("--force", help="Delete it even if it is tagged, the last one, or has no readable manifest.")
    ] = False,
    json: output.JsonOption = False,
) -> None:
    """Delete one checkpoint. Those that share files with it stay whole.

    The last checkpoint, which is the newest or the one that a restore would take, needs --force. On a disk it is
    refused while a job saves to the root. A mirror keeps its own copy, so run this on the mirror too.
    """
    place = place_at(root)
    found, store = roots.survey_root(place), committable(place.store)
    if name := _unreadable(found, which):
        if not force:
            raise StorageError(f"{(found.damaged | found.orphans)[name]}. Pass --force to delete it all the same.")
        home = store.child(name)
        _delete_locked(home, lambda: folder.delete(home, if_unreadable=True))
        about = {"path": home.location, "step": history.step_of(name)}
    else:
        record = roots.pick(store, found, which)
        home, about = record.store(store), roots.summary(record, store)
        _delete(store, found, record, force)
    if json:
        output.as_json(about)
    else:
        output.say(f"Deleted {home.location}")
    files, folders = home.list()
    if others := sorted(files + folders):
        output.complain(f"note: The folder stays, since it has other files: {log.some(others, 3)}.")


def _unreadable(found: History, which: str) -> str | None:
    """The folder that `which` names, if that has no manifest to go by."""
    name = history.folder_name(int(which)) if which.isdecimal() else which.removesuffix("/")
    return name if name in found.damaged or name in found.orphans else None


def _delete(store: Committable, found: History, record: Record, force: bool) -> None:
    home, is_last = record.store(store), _is_last(store, found, record)
    reasons = [f"has the tag {record.manifest.tag!r}"] * (record.manifest.tag is not None)
    reasons += ["is the last checkpoint that the run can go on from"] * is_last
    if reasons and not force:
        raise StorageError(f"{home.location} {' and '.join(reasons)}. Pass --force to delete it.")
    with ExitStack() as stack:
        if is_last:
            # A job may be pruning the others on the strength of this one.
            try:
                stack.callback(store.lock())
            except StorageError as error:
                raise StorageError(f"{record.folder} stays, since it is the last. {error.strerror or error}") from None
        _delete_locked(home, lambda: bool(pruning.delete(store, [record])))


def _is_last(store: Committable, found: History, record: Record) -> bool:
    """Whether no newer checkpoint can take its place."""
    newer = reversed(found.records[found.records.index(record) + 1 :])
    return not any(pruning.are_whole(store, [r]) for r in newer if record.manifest.nan or not r.manifest.nan)


def _delete_locked(home: Committable, delete: Callable[[], bool]) -> None:
    with ExitStack() as stack:
        if not is_link(home):
            stack.callback(home.remove)
            # The root's writer takes a draft of another machine for dead, unless its folder is locked.
            stack.callback(home.lock())
        is_deleted = delete()
    if not is_deleted:
        raise StorageError(
            f"{home.location} is not deleted, since another process is saving, tagging or pruning it, or just has. "
            "Look at `tensorkeep ls`, and try again."
        )
