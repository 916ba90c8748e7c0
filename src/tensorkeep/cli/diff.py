"""`tensorkeep diff`."""

from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.session.reader import open_newest
from tensorkeep.session.schemes import place_at


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A checkpoint, or a root for its newest.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The one to compare it with.")],
    which: Annotated[
        list[str] | None,
        typer.Option(
            "--which",
            metavar="WHICH",
            help=f"Of a root, take this checkpoint: {output.WHICH_FORMS}. "
            "Given once, it applies to both OLD and NEW. Given twice, the first is for OLD and the second for NEW.",
        ),
    ] = None,
    only: output.OnlyOption = None,
    json: output.JsonOption = False,
) -> None:
    """Say which tensors and values differ, and by how much.

    For a tensor it gives the share of elements that differ, the largest difference, and the norm of the difference
    divided by that of the old tensor. What each rank has of its own is compared rank by rank. Either checkpoint may be
    another tool's.

    Exits with 1 if anything differs.
    """
    if len(choices := [output.which(text) for text in which or ()] or [None]) > 2:
        raise typer.BadParameter("give it once for both, or once each for OLD and NEW", param_hint="--which")
    first, second = open_newest(place_at(old), choices[0]), open_newest(place_at(new), choices[-1])
    if which and first.path == second.path:
        output.complain(f"note: OLD and NEW are both {first.path}. Give --which twice to compare two of one root.")

    from tensorkeep.cli.compare import Comparison

    comparison = Comparison(first.source, second.source, only or None)
    with output.progress("Comparing", comparison.size) as advance:
        changes = list(comparison.changes(advance))
    same = len(comparison.places) - len(changes)
    if json:
        output.as_json({"old": first.path, "new": second.path, "same": same, "changes": changes})
    else:
        if changes:
            output.table(["path", "change", "how"], [[c.path, c.change, c.how()] for c in changes])
        output.say(f"{len(changes)} differ, {same} are the same bit for bit.")
    raise typer.Exit(1 if changes else 0)
