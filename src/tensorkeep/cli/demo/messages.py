"""What the demo asks of a training process, and what that reports back as lines of JSON."""

from typing import TypeAlias

from msgspec import Struct


class Settings(Struct, frozen=True):
    """The size of the model and the length of the run."""

    steps: int = 60
    save_every: int = 10
    # In the middle of the second epoch: the hard place to resume.
    kill_at: int = 40
    batches_per_epoch: int = 24
    width: int = 256
    layers: int = 6


class TrainerArgs(Struct, frozen=True):
    """The command line of one training process."""

    settings: Settings
    folder: str
    with_tensorkeep: bool


class Started(Struct, tag=True):
    step: int
    parameters: int


class Stepped(Struct, tag=True):
    step: int
    loss: float


class Saved(Struct, tag=True):
    blocked: float
    durable: float


class Finished(Struct, tag=True):
    weights_sha256: str


Event: TypeAlias = Started | Stepped | Saved | Finished
