"""`tensorkeep copy`."""

from contextlib import ExitStack
from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.errors import CorruptError, StorageError
from tensorkeep.format import manifest
from tensorkeep.run import history, marker
from tensorkeep.run.copying import Copier
from tensorkeep.run.history import Record
from tensorkeep.run.links import is_link
from tensorkeep.runtime import log
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.place import is_same
from tensorkeep.storage.store import Committable, Readable, committable


def copy(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint, or a root for all of its checkpoints.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="A folder or URL. It may be a root already.")],
    which: output.WhichOption = None,
    newest: Annotated[bool, typer.Option("--newest", help="Of a root, copy only the newest checkpoint.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace other checkpoints that are in the way.")] = False,
    reuse: Annotated[bool, typer.Option(help="Let the copies share the files that they have in common.")] = True,
    json: output.JsonOption = False,
) -> None:
    """Copy checkpoints between any two stores.

    It checks every byte, and a copy is either whole or not listed. After a stop, run it again to go on. Other
    files in a checkpoint's folder, such as a Trainer's trainer_state.json, are left out with a warning.

    Exits with 1 if a checkpoint is damaged, once the others are copied.
    """
    if newest and which is not None:
        raise typer.BadParameter("give either --newest or --which")
    place, target = place_at(source), place_at(destination).store
    if is_same(place.store, target):
        raise ValueError(f"SRC and DST are both {target.location}. Pass another DST.")
    found = roots.survey(place)
    for why in found.orphans.values():
        output.complain(f"warning: {why}")
    if newest or which is not None:
        found = roots.chosen(place.store, output.which(which))
    lines: list[dict[str, object]] = []

    def report(path: str, step: int | None, outcome: str, sent: int = 0, problem: str | None = None) -> None:
        lines.append({"path": path, "step": step, "outcome": outcome, "sent": sent, "problem": problem})

    for name, why in found.damaged.items():
        report(place.store.child(name).location, history.step_of(name), "damaged", problem=why)
    with ExitStack() as stack:
        target = committable(target)
        stack.callback(target.lock())
        there, homes = _homes(found.records, target, force)
        total = sum(record.manifest.size for record in found.records)
        copier, advance = Copier(reuse=reuse), stack.enter_context(output.progress("Copying", total))
        if there:
            copier.learn(there[-1].store(target), there[-1].manifest)
        for record, home in zip(found.records, homes, strict=True):
            origin, step, before = record.store(place.store), record.manifest.step, copier.sent
            try:
                copier.copy(origin, record.manifest, home, advance, replace=force)
            except CorruptError as error:
                is_gone = roots.is_gone(record, place.store)
                report(origin.location, step, "gone" if is_gone else "damaged", problem=None if is_gone else str(error))
                continue
            _finish(origin, home)
            was_there = copier.sent == before and any(r.manifest.attempt == record.manifest.attempt for r in there)
            report(home.location, step, "present" if was_there else "copied", copier.sent - before)

    arrived = sum(line["outcome"] in ("copied", "present") for line in lines)
    if json:
        output.as_json(lines)
    else:
        for line in lines:
            output.say(f"{line['outcome']:<8} {line['problem'] or line['path']}")
        output.say(f"{target.location} has {arrived} of {len(lines)} checkpoints; {log.size_text(copier.sent)} sent.")
    newest_copied = found.records[-1].manifest.attempt if arrived else None
    if arrived and (last := history.survey(target).records[-1]).manifest.attempt != newest_copied:
        output.complain(f"note: the newest checkpoint of {target.location} is {last.folder}.")
    raise typer.Exit(1 if not arrived or any(line["problem"] for line in lines) else 0)


def _finish(origin: Readable, home: Committable) -> None:
    """Copy the marker, and name what a framework or the user has put beside the checkpoint."""
    files, folders = origin.list()
    if (is_marked := marker.is_in(origin, files)) and not is_link(home):
        marker.write(home)
    ours = {manifest.NAME, *filter(manifest.attempt_of, files), *[marker.NAME] * is_marked}
    if (others := {*files, *folders} - ours) and (others := others.difference(*home.list())):
        output.complain(
            f"warning: {origin.location} also holds {log.some(sorted(others), 5)}. Only the files of tensorkeep are "
            "copied, so copy these yourself. A Trainer cannot resume without its own."
        )


def _homes(records: list[Record], target: Committable, force: bool) -> tuple[list[Record], list[Committable]]:
    """What `target` holds, and the folder for each copy. What would stop a copy is found before any is made."""
    files, folders = target.list()
    is_root = any(history.step_of(name) is not None for name in folders)
    is_checkpoint = any(map(manifest.attempt_of, files))
    if records and records[0].folder is None and not is_root:
        if not is_checkpoint and (others := sorted(folders + files)):
            raise StorageError(f"{target.location} is not empty: it holds {log.some(others, 3)}. Copy to a new folder.")
        try:
            return history.survey(target).records, [target]
        except CorruptError:
            return [], [target]
    if is_checkpoint:
        raise StorageError(f"{target.location} is one checkpoint, not a root. Copy to another folder.")
    names = []
    for record in records:
        if (step := record.manifest.step) is None:
            raise ValueError(f"{target.location} is a root, and this checkpoint has no step. Copy to a new folder.")
        names.append(record.folder or history.folder_name(step))
    there = history.scan(target).records
    wanted = {name: record.manifest.attempt for name, record in zip(names, records, strict=True)}
    clashes = [r.folder for r in there if wanted.get(r.folder or "") not in (None, r.manifest.attempt)]
    if clashes and not force:
        raise StorageError(
            f"{target.location} has other checkpoints as {log.some(clashes)}. Pass --force to replace them."
        )
    return there, [target.child(name) for name in names]
