"""The command line. It exits with 1 on a finding and 2 on misuse. Torch is imported only where needed."""

import sys
import warnings

import typer

from tensorkeep.cli import check, convert, copy, diff, ls, output, prune, serve, show, verify
from tensorkeep.errors import CheckpointError, NotFoundError

app = typer.Typer(
    help="Look at, check and tidy PyTorch checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (ls.ls, show.show, verify.verify, diff.diff, prune.prune, copy.copy):
    app.command()(command)
app.command("import")(convert.import_)
app.command()(convert.export)
app.command()(serve.serve)
# Options after the command's first word are the script's.
app.command(context_settings={"allow_interspersed_args": False})(check.check)


@app.command("demo")
def _demo() -> None:
    """Kill a training run in a save, resume it, and compare the bits."""
    from tensorkeep.cli.demo import run

    raise typer.Exit(run())


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: output.complain(f"warning: {message}")
    try:
        app(prog_name="tensorkeep")
    except (CheckpointError, ValueError) as error:
        output.complain(f"error: {error}")
        sys.exit(2 if isinstance(error, NotFoundError | ValueError) else 1)
