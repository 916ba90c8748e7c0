"""`tensorkeep show`."""

from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.format import paths
from tensorkeep.session.reader import open_newest
from tensorkeep.session.schemes import place_at


def show(
    path: output.PathArgument,
    which: output.WhichOption = None,
    only: output.OnlyOption = None,
    depth: Annotated[int | None, typer.Option(min=1, metavar="N", help="Draw only N levels of the tree.")] = None,
    unfold: Annotated[bool, typer.Option("--all", help="Give each of the repeated layers its own rows.")] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the tensors, for their range, mean, spread, norm and NaNs.")
    ] = False,
    json: output.JsonOption = False,
) -> None:
    """Show what a checkpoint holds, with shapes, dtypes and sizes.

    Repeated layers share a row, such as h.{0..11}.bias. JSON lists every leaf. No tensor is read without --stats.
    """
    checkpoint = open_newest(place_at(path), output.which(which))

    from tensorkeep.cli import leaves
    from tensorkeep.cli.outline import Outline
    from tensorkeep.cli.stats import Meter, has_numbers
    from tensorkeep.foreign.on_demand import handles
    from tensorkeep.state.selection import Selection

    selection = Selection(only or None)
    stored, _ = selection.apply(checkpoint.tree)
    selection.check_used(checkpoint.path)
    measured = None
    if stats:
        tensors = list(filter(has_numbers, handles(stored)))
        with output.progress("Reading", sum(tensor.size for tensor in tensors)) as advance:
            measured = Meter().measure(checkpoint.source, tensors, advance)
    about = {
        "path": checkpoint.path,
        "step": checkpoint.manifest.step,
        "tag": checkpoint.manifest.tag,
        "metrics": checkpoint.manifest.numbers(),
    }
    if json:
        found = [
            {"path": paths.join(keys), **leaves.describe(leaf), **leaves.figures(leaf, measured or {})}
            for keys, leaf in leaves.selected(stored).items()
        ]
        output.as_json({**about, "size": leaves.size(stored), "leaves": found})
        return
    output.say("  ".join(f"{name} {value}" for name, value in about.items() if value not in (None, {})))
    outline = Outline(not unfold, depth, measured)
    output.table(outline.titles(stored), outline.rows([stored]))
