"""What the command tells the script's processes, in a file that their environment names, and what they report."""

from pathlib import Path
from typing import Literal

import msgspec

VARIABLE = "TENSORKEEP_CHECK"
# The start of the paths of what is measured through an optimizer, and not through the state.
OPTIMIZER = "(optimizer"

# By path.
Checksums = dict[str, int]


class Point(msgspec.Struct, frozen=True):
    """A call of `save` or `maybe_save`."""

    # The check's own count of steps, which goes on across a restart. Runs are compared by it.
    count: int
    # The step that the script passed.
    label: int | None
    # Whether `label` counts steps, and not epochs or saves.
    is_step: bool

    @property
    def step(self) -> int:
        """The number by which a user knows it."""
        return self.label if self.is_step and self.label is not None else self.count


class Plan(msgspec.Struct, frozen=True):
    """One run of the script."""

    folder: str
    # The command's process. The script does not outlive it.
    parent: int
    role: Literal["undisturbed", "stopped", "resumed"]
    stop: int
    steps: int
    # Checkpoints that the script is known to write, and those beside them that it only reads.
    outputs: list[str]
    inputs: list[str]
    # Families of checkpoints that the script has turned out not to resume from, such as that of its best.
    unread: frozenset[str] = frozenset()
    # The count at which the run ends. Without one, the run finds it from `stop` and `steps`.
    until: int | None = None
    resumes_at: Point | None = None
    has_optimizer: bool = False

    @property
    def events(self) -> Path:
        return Path(self.folder, "events")

    @property
    def files(self) -> Path:
        """Where the checkpoints go. It is the same in all runs, since frameworks store paths."""
        return Path(self.folder, "files")


class Event(msgspec.Struct, tag=True):
    rank: int


class Started(Event):
    """A process has imported tensorkeep."""

    process_group: int


class Claimed(Event):
    """The script writes a checkpoint at `output`."""

    output: str
    inputs: list[str]
    # Whether the script may have seen the user's checkpoints there, so that the check must begin again.
    is_late: bool


class Measured(Event):
    count: int
    # What was measured. A step may have several optimizers and several saves.
    subject: str
    # Empty for steps that are far from the stop.
    checksums: Checksums
    # The paths among them that are tensors.
    tensors: list[str]
    generators: Checksums
    # Of the tensors that went into the step's first forward pass.
    batch: int | None


class Stepped(Measured):
    """An optimizer has stepped."""

    rates: list[float]


class Saved(Measured):
    point: Point
    # Whether the script would look for this checkpoint when it starts again.
    can_resume: bool
    is_stop: bool
    # Whether gradients have been computed that no step has used.
    has_gradients: bool


class Restored(Event):
    path: str
    step: int | None
    # Whether the check's runs have written it.
    is_own: bool
    inexact: dict[str, str]
    generators: Checksums


class Inexact(Event):
    """An integration has warned that its resume is not exact."""

    path: str
    message: str


Kind = Literal["module", "mode", "optimizer", "scheduler", "scaler", "generator", "loader", "object", "value"]


class Variable(msgspec.Struct, frozen=True):
    kind: Kind
    checksum: int
    # The class of an object, or the value itself.
    shown: str
    is_in_state: bool
    has_position: bool = False


class Inspected(Event):
    """The script's variables just before a step: a run's first, or the one after the stop."""

    variables: dict[str, Variable]
    generators: Checksums


class Halted(Event):
    """The process has done its part, and waits to be killed."""


AnyEvent = Started | Claimed | Stepped | Saved | Restored | Inexact | Inspected | Halted
