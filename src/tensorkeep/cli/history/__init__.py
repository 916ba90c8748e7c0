"""`tensorkeep history`: when a run blew up, and where."""

from pathlib import Path
from typing import Annotated

import typer

from tensorkeep.cli import output, roots
from tensorkeep.cli.history import report, trainer_log
from tensorkeep.cli.history.timeline import Point, Timeline
from tensorkeep.errors import CheckpointError, require_extra
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.session.schemes import place_at


def history(
    root: output.RootArgument,
    only: output.OnlyOption = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf. Needs the plot extra.")
    ] = None,
    json: output.JsonOption = False,
) -> None:
    """Show when a run blew up, and where.

    It lists the metrics and the tensors whose norms moved most across the checkpoints, and marks the first NaN or
    infinity. It exits with 1 if a checkpoint is damaged.
    """
    if plot:
        require_extra("plot", "--plot")
        from tensorkeep.cli.history import picture

        plot = picture.checked(plot)
    place = place_at(root)
    found = roots.survey(place, any_name=True)
    for why in (found.damaged | found.orphans).values():
        output.complain(why)

    from tensorkeep.cli.history.norms import Norms

    timeline, norms, is_damaged = Timeline(place.store.location), Norms(only or None), bool(found.damaged)
    with output.progress("Reading", sum(record.manifest.size for record in found.records)) as advance:
        for record in found.records:
            reader = CheckpointReader(record.store(place.store), record.manifest)
            before = (timeline.points[-1].step or 0) if timeline.points else -1
            numbers = trainer_log.metrics(reader.store, before) | record.manifest.numbers()
            try:
                readings, problem = norms.of(reader, advance), None
            except CheckpointError as error:
                is_gone = roots.is_gone(record, place.store)
                is_damaged |= not is_gone
                readings, problem = {}, "it was pruned or replaced meanwhile" if is_gone else str(error).rstrip(".")
            timeline.add(Point(reader.path, record.number, problem), numbers, readings, record.manifest.nan)
    for point in timeline.points:
        if point.problem:
            output.complain(f"note: The tensors of {point.path} are left out: {point.problem}.")
    if was_read := any(not point.problem for point in timeline.points):
        norms.selection.check_used(timeline.root)
    if json:
        output.as_json(report.data(timeline))
    elif timeline.points:
        report.say(timeline, is_whole=not only)
    if plot and timeline.points:
        picture.draw(timeline, plot)
    raise typer.Exit(1 if is_damaged or not was_read else 0)
