"""The command line. It exits with 1 on a finding and 2 on misuse. Torch is imported only where needed."""

import sys
import warnings
from typing import Annotated

import typer

from tensorkeep.cli import average, check, convert, copy, diff, history, ls, output, prune, rm, serve, show, tag, verify
from tensorkeep.errors import CheckpointError, NotFoundError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        # Late, since it is slow to import.
        from importlib.metadata import version

        output.say(f"tensorkeep {version('tensorkeep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Look at, check and tidy PyTorch checkpoints.

    A path may be a folder or a URL: s3://, gs://, az:// or tk://. A root is the folder that a run saves to.

    The exit code is 0 for success, 1 for a finding, a failure or a refusal, and 2 for misuse.
    """


for command in (ls.ls, show.show, verify.verify, diff.diff, tag.tag, rm.rm, prune.prune, copy.copy):
    app.command()(command)
app.command("import")(convert.import_)
app.command()(convert.export)
app.command()(average.average)
app.command()(history.history)
app.command()(serve.serve)
# Options after the command's first word are the script's.
app.command(context_settings={"allow_interspersed_args": False})(check.check)


@app.command("demo")
def _demo() -> None:
    """Kill a training run in a save, resume it, and compare the bits.

    It trains a small transformer, kills it in the middle of a save, and resumes. Then it crashes the run, which is
    rescued, and resumes again. Exits with 1 if the result differs from that of an uninterrupted run.
    """
    from tensorkeep.cli.demo import run

    raise typer.Exit(run())


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: output.complain(f"warning: {message}")
    try:
        app(prog_name="tensorkeep")
    except (CheckpointError, ValueError) as error:
        output.complain(f"error: {error}")
        sys.exit(2 if isinstance(error, NotFoundError | ValueError) else 1)
