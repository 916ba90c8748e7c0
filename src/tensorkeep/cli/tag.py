"""`tensorkeep tag`."""

from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.errors import StorageError
from tensorkeep.run import tagging
from tensorkeep.run.history import Record
from tensorkeep.run.label import label
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.store import Committable, committable


def tag(
    root: output.RootArgument,
    step: Annotated[str, typer.Argument(metavar="STEP", help=f"The checkpoint: {output.WHICH_FORMS}.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tag, such as before-decay.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the tag that the checkpoint has.")] = False,
    json: output.JsonOption = False,
) -> None:
    """Tag a checkpoint, so that pruning never deletes it.

    This is safe while a job saves to the root: once the command has succeeded, the job keeps the checkpoint.
    """
    label(None, name, None)
    place = place_at(root)
    found, store = roots.survey_root(place), committable(place.store)
    record = roots.pick(store, found, step)
    if found.records[-1].manifest.written is None:
        _beware_of_older_writer(store)
    tagged = Record(record.folder, tagging.tag(record.store(store), record.manifest.attempt, name, replace=force))
    if json:
        output.as_json(roots.summary(tagged, store))
    else:
        output.say(f"Tagged {tagged.store(store).location} as {name!r}.")
    if output.which(name) != name:
        output.complain(f"note: Pass {f'tag:{name}'!r} to other commands, since its bare name means something else.")
    if len(alike := [r.folder for r in found.records if r is record or r.manifest.tag == name]) > 1:
        output.complain(f"note: {log.some(alike)} have this tag. It picks the newest, which is {alike[-1]}.")


def _beware_of_older_writer(store: Committable) -> None:
    """A version that does not record `written` prunes by what it remembers, and would not see the tag."""
    why = "An older tensorkeep saved the newest checkpoint, and a job of that version does not see a new tag."
    if not store.has_lock:
        return output.complain(f"warning: {why} If it is still running, it may prune this checkpoint.")
    try:
        store.lock()()
    except StorageError as error:
        raise StorageError(f"{why} {error.strerror or error}") from None
