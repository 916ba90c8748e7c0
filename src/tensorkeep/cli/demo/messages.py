"""What the demo asks of a training process, and what that reports back as lines of JSON."""

from typing import TypeAlias

from msgspec import Struct


class Settings(Struct, frozen=True):
    """The size of the model and the length of the run."""

    steps: int = 60
    save_every: int = 10
    # In the middle of the second epoch: the hard place to resume.
    kill_at: int = 40
    # How many steps before the end the resumed run crashes: between two saves.
    crash_before: int = 3
    batches_per_epoch: int = 24
    width: int = 256
    layers: int = 6


class TrainerArgs(Struct, frozen=True):
    """The command line of one training process."""

    settings: Settings
    folder: str
    with_tensorkeep: bool
    # The step whose backward pass fails.
    crash_at: int | None = None


class Started(Struct, tag=True):
    step: int
    parameters: int


class Stepped(Struct, tag=True):
    step: int
    loss: float


class Saved(Struct, tag=True):
    blocked: float
    durable: float


class Crashed(Struct, tag=True):
    error: str
    # What tensorkeep has logged.
    log: list[str]


class Finished(Struct, tag=True):
    weights_sha256: str


Event: TypeAlias = Started | Stepped | Saved | Crashed | Finished
