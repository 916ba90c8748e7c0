"""`tensorkeep verify`."""

from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.errors import CorruptError
from tensorkeep.run.history import History
from tensorkeep.session.schemes import place_at


def verify(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint, or a root for all of them.")],
    which: output.WhichOption = None,
    json: output.JsonOption = False,
) -> None:
    """Check every stored byte against its checksum.

    It names each damaged file and tensor, and each folder that has lost its manifest. If the folder has no
    checkpoint_<step>, checkpoints of any name are checked, but never those of other tools. One that is pruned
    meanwhile gets a note.

    Exits with 1 if anything is damaged, or if nothing was left to verify.
    """
    place = place_at(path)
    try:
        found = roots.survey(place, any_name=True)
        if which is not None:
            found = roots.chosen(place.store, output.which(which), any_name=True)
        unreadable = found.damaged | found.orphans
        findings = {place.store.child(folder).location: [why] for folder, why in unreadable.items()}
    except CorruptError as error:
        found, findings = History(), {place.store.location: [str(error)]}

    from tensorkeep.engine.read.native import NativeSource

    with output.progress("Verifying", sum(record.manifest.size for record in found.records)) as advance:
        for record in found.records:
            store = record.store(place.store)
            problems = NativeSource(store, record.manifest).verify(advance)
            if problems and roots.is_gone(record, place.store):
                output.complain(f"note: {store.location} is not verified, since it was pruned or replaced meanwhile.")
            else:
                findings[store.location] = problems
    if json:
        output.as_json([{"path": where, "ok": not lines, "problems": lines} for where, lines in findings.items()])
    else:
        for where, lines in findings.items():
            output.say(f"{'damaged' if lines else 'ok':<8} {where}")
            for line in lines:
                output.say(f"         {line}")
    raise typer.Exit(1 if any(findings.values()) or not findings else 0)
