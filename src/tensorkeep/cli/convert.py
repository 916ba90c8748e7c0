"""`tensorkeep import` and `tensorkeep export`."""

from functools import partial
from typing import Annotated

import typer

from tensorkeep.cli import output
from tensorkeep.runtime import log

ForceOption = Annotated[bool, typer.Option("--force", help="Replace DST if it exists.")]


def import_(
    source: Annotated[str, typer.Argument(metavar="SRC", help="Another tool's checkpoint: a file or a folder.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="The folder or URL of the new checkpoint.")],
    which: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Of a folder of numbered checkpoints, take this one.")
    ] = None,
    force: ForceOption = False,
    json: output.JsonOption = False,
) -> None:
    """Convert another tool's checkpoint.

    It reads those of torch, safetensors, DCP, Accelerate, Lightning, Transformers and DeepSpeed.
    """
    from tensorkeep.api import converting

    made = converting.import_checkpoint(source, which, destination, force, partial(output.progress, "Importing"))
    about = made.manifest
    if json:
        output.as_json({"path": made.path, "from": about.origin, "step": about.step, "size": about.size})
    else:
        step = "" if about.step is None else f", step {about.step}"
        output.say(f"Imported {made.path}: {log.size_text(about.size)} from {about.origin}{step}.")


def export(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint of any tool, or a root for its newest.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="A file; for hf, peft and dcp, a folder.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="safetensors, hf, peft, torch or dcp.")],
    which: output.WhichOption = None,
    only: output.OnlyOption = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave out these paths. May be repeated.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Cast floating-point tensors, but not an optimizer's, such as to bfloat16.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For hf: the most bytes in one file.  [default: 5GB]")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="For hf: a config.json, in place of the saved one.")
    ] = None,
    force: ForceOption = False,
    json: output.JsonOption = False,
) -> None:
    """Write a checkpoint in another tool's format.

    The result appears whole or not at all, and DST must be a local path. For example:

    \b
    tensorkeep export runs/gpt2 best --to hf --which val_loss:min
    """
    from tensorkeep.api import converting
    from tensorkeep.foreign.export.targets import Export

    job = Export(to, only or None, skip or None, dtype, max_shard_size, config, force)
    progress = partial(output.progress, "Exporting")
    path = converting.run_export(job, source, output.which(which), destination, None, progress)
    if json:
        output.as_json({"path": str(path), "to": to})
    else:
        output.say(f"Exported {path}.")
