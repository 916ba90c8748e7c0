"""`tensorkeep average`."""

from functools import partial
from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.cli.convert import ForceOption
from tensorkeep.runtime import log


def average(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="Checkpoints of any tool. A root stands for its newest.")
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="A folder or URL, not called checkpoint_<step>.")],
    only: output.OnlyOption = None,
    force: ForceOption = False,
    json: output.JsonOption = False,
) -> None:
    """Average several checkpoints into a new one.

    Floating tensors are averaged. The step and all other values are those of the last SRC.
    """
    from tensorkeep.api import averaging

    last, made = averaging.save_average(
        sources, destination, only or None, force, partial(output.progress, "Averaging")
    )
    about = made.manifest
    if len(sources) == 1:
        output.complain(f"note: The only SRC is {last.path}. Name each checkpoint that you want in the mean.")
    if json:
        output.as_json(
            {"path": made.path, "count": len(sources), "last": last.path, "step": about.step, "size": about.size}
        )
    else:
        count = f"{len(sources)} checkpoint{'s' * (len(sources) > 1)}"
        output.say(f"Averaged {count} into {made.path}: {log.size_text(about.size)}.")
        output.say(f"The step, integer tensors and plain values are those of {last.path}.")
