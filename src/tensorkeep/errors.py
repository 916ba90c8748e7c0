"""What tensorkeep raises. Each error is also the built-in that a caller would think of catching."""

from importlib.util import find_spec

# Each extra, and the module that it brings.
_EXTRAS = {
    "accelerate": "accelerate",
    "lightning": "lightning",
    "deepspeed": "deepspeed",
    "transformers": "transformers",
    "cloud": "obstore",
    "peers": "grpc",
    "plot": "matplotlib",
}


class CheckpointError(Exception):
    """The base of every tensorkeep error. Each names the path, file or rank that is at fault.

    A bad argument is a plain `ValueError` or `TypeError` instead.

    Examples:
        >>> try:
        ...     tk.load("nowhere")
        ... except tk.CheckpointError as error:
        ...     print(error)
    """


class NotFoundError(CheckpointError, FileNotFoundError):
    """No checkpoint is there, or none with the step, tag or metric that was asked for."""


class CorruptError(CheckpointError):
    """Stored bytes are missing, cut short, or not the ones that were written."""


class MismatchError(CheckpointError, ValueError):
    """The checkpoint and the live state do not fit each other."""


class UnsupportedError(CheckpointError, TypeError):
    """A value cannot be stored, a checkpoint needs a newer tensorkeep, or an extra is not installed.

    The error for a missing extra is also a `ModuleNotFoundError`, and gives the install command.
    """


class MissingExtraError(ModuleNotFoundError, UnsupportedError):
    """An optional package is not installed. Callers know it by its two bases."""


class StorageError(CheckpointError, OSError):
    """The store refused or failed: it is full or down, a permission is lacking, or the root has another writer."""


class RankError(CheckpointError):
    """Another rank failed, disagreed, or did not answer in time."""


class CheckpointWarning(UserWarning):
    """The category of every tensorkeep warning. It points at the line that called tensorkeep.

    If logging is set up, warnings also go to the `tensorkeep` logger. Each save and restore logs one INFO line there.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", tk.CheckpointWarning)
    """


class Preempted(SystemExit):
    """A preemption signal came and its checkpoint is durable. Uncaught, the process exits with 143.

    Args:
        step: The step that was saved. It is also the attribute `step`.

    Examples:
        >>> try:
        ...     ckpt.maybe_save(step)
        ... except tk.Preempted as stop:
        ...     print(f"Saved step {stop.step}")
        ...     raise
    """

    def __init__(self, step: int | None = None) -> None:
        super().__init__(143)
        self.args = (step,)
        self.step = step

    def __str__(self) -> str:
        return f"preempted; step {self.step} is saved"


def require_extra(extra: str, user: str) -> None:
    """Raise unless `extra` is installed, without importing it. `user` is what needs it, as a sentence starts."""
    if find_spec(module := _EXTRAS[extra]) is None:
        advice = f'Run pip install ".[{extra}]" in a clone of tensorkeep.'
        raise MissingExtraError(f"{user} needs the {extra} extra, but {module} is not installed. {advice}", name=module)
