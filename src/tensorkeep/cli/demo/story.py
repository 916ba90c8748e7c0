"""The demo's four runs, and what it says about them."""

import statistics
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace
from rich import box, filesize
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from tensorkeep.cli.demo import launch
from tensorkeep.cli.demo.launch import Report, TrainerError
from tensorkeep.cli.demo.messages import Settings, Stepped, TrainerArgs

_KILL_ATTEMPTS = 3
_DEFAULTS = Settings()


def run(settings: Settings = _DEFAULTS) -> int:
    """Show the demo. The exit code is 0 only if a save was cut short, a crash was rescued, and all was exact."""
    console = Console(markup=False, highlight=False)
    if sys.platform == "win32":
        console.print("The demo needs SIGKILL, which Windows does not have. Run it under WSL.")
        return 2
    console.print("A small transformer learns Python from the standard library's source,")
    console.print("with dropout, a scheduler, and a shuffled DataLoader with workers.")
    with tempfile.TemporaryDirectory(prefix="tk-") as scratch:
        plain = TrainerArgs(settings, scratch + "/plain", with_tensorkeep=False)
        kept = TrainerArgs(settings, scratch + "/run", with_tensorkeep=True)
        Path(plain.folder).mkdir()
        try:
            reference = _uninterrupted(console, plain)
            killed = _killed(console, kept)
            crashed = _crashed(console, replace(kept, crash_at=settings.steps - settings.crash_before))
            resumed = _resumed(console, kept, "4. And again")
            if resumed.first_step != max(crashed.losses):
                raise TrainerError("The crash has cost more than the step that it came in.")
        except TrainerError as error:
            console.print(str(error), style="bold red")
            return 1
    _costs(console, reference, killed, crashed)
    resumed.losses |= crashed.losses
    return _verdict(console, reference, resumed)


def _uninterrupted(console: Console, args: TrainerArgs) -> Report:
    console.print("\n1. Plain PyTorch and torch.save, uninterrupted", style="bold")
    report = _follow(console, args)
    console.print(f"   {report.parameters / 1e6:.1f}M parameters; {_progress(report)}")
    return report


def _killed(console: Console, args: TrainerArgs) -> Report:
    console.print("\n2. The same run with tensorkeep, killed in the middle of a save", style="bold")
    settings = args.settings
    for step in range(settings.kill_at, settings.steps, settings.save_every)[:_KILL_ATTEMPTS]:
        report = _follow(console, args, kill_at=step)
        if not (launch.checkpoint_folder(args, step) / "manifest.json").exists():
            console.print(f"   {_progress(report)}")
            console.print(f"   SIGKILL while step {step} was being saved. Left on disk:", style="red")
            _leftovers(console, Path(args.folder))
            return report
        console.print(f"   The save of step {step} was complete before SIGKILL landed.")
    raise TrainerError("No save could be cut short. Set TMPDIR to a folder on a slower disk, and try again.")


def _leftovers(console: Console, root: Path) -> None:
    table = Table.grid(padding=(0, 2))
    for folder in sorted(root.glob("checkpoint_*"), key=lambda path: (len(path.name), path.name)):
        sizes = [file.stat().st_size for file in folder.glob("*.safetensors")]
        data = f"{len(sizes)} data file{'' if len(sizes) == 1 else 's'}, {filesize.decimal(sum(sizes))}"
        if (folder / "manifest.json").exists():
            table.add_row(f"{folder.name}/", data, "manifest.json")
        else:
            table.add_row(f"{folder.name}/", data, "no manifest.json: torn", style="red")
    console.print(Padding.indent(table, 5))


def _crashed(console: Console, args: TrainerArgs) -> Report:
    report = _resumed(console, args, "3. The same script again, with no clean-up. It crashes between two saves")
    if report.crash is None:
        raise TrainerError("The training process did not crash.")
    console.print(f"   {report.crash.error} in the backward pass of step {args.crash_at}", style="red")
    for line in report.crash.log:
        console.print(f"   tensorkeep: {line}")
    return report


def _resumed(console: Console, args: TrainerArgs, title: str) -> Report:
    console.print(f"\n{title}", style="bold")
    report = _follow(console, args)
    epoch, batch = divmod(report.first_step, args.settings.batches_per_epoch)
    console.print(f"   restored step {report.first_step}, {batch} batches into epoch {epoch + 1}")
    console.print(f"   {_progress(report)}")
    return report


def _follow(console: Console, args: TrainerArgs, kill_at: int | None = None) -> Report:
    columns = TextColumn("   {task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("starting ", total=args.settings.steps)

        def on_step(event: Stepped) -> None:
            progress.update(bar, completed=event.step, description=f"loss {event.loss:.2f}")

        return launch.train(args, on_step, kill_at)


def _progress(report: Report) -> str:
    first, last = min(report.losses), max(report.losses)
    return f"steps {first} to {last}, loss {report.losses[first]:.4f} to {report.losses[last]:.4f}"


def _costs(console: Console, reference: Report, killed: Report, resumed: Report) -> None:
    columns = Column("training blocked", justify="right"), Column("until durable", justify="right")
    table = Table("median save", *columns, box=box.SIMPLE_HEAD)
    for name, saves in ("torch.save", reference.saves), ("tensorkeep", killed.saves + resumed.saves):
        blocked = statistics.median(save.blocked for save in saves)
        durable = statistics.median(save.durable for save in saves)
        table.add_row(name, f"{blocked * 1e3:.1f} ms", f"{durable * 1e3:.1f} ms")
    console.print(table)


def _verdict(console: Console, reference: Report, resumed: Report) -> int:
    for name, report in ("uninterrupted", reference), ("resumed", resumed):
        console.print(f"  {name:<14} weights SHA-256 {report.weights_sha256!s:.32}")
    differing = [step for step, loss in resumed.losses.items() if loss != reference.losses[step]]
    if differing or resumed.weights_sha256 != reference.weights_sha256:
        where = f"from step {differing[0]} on" if differing else "in its final weights"
        console.print(f"\nThe resumed run differs from the uninterrupted one {where}.", style="bold red")
        return 1
    console.print(
        f"\nThe final weights and all {len(resumed.losses)} losses since the kill are equal, bit for bit.",
        style="bold green",
    )
    return 0
