"""A committed checkpoint, and the outcome of a restore, as users hold them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from tensorkeep.format import paths
from tensorkeep.session.reader import CheckpointReader, ForeignReader

if TYPE_CHECKING:
    from tensorkeep.session.fallback import Outcome


class Checkpoint:
    """One committed checkpoint, from `tk.open`, `tk.checkpoints`, a save or a restore.

    Values are read when they are looked up, and nothing else is. It can be passed wherever a path can. Use it from
    one thread at a time.

    Attributes:
        path: Its folder or URL, as text.
        step: The step that it was saved with, or `None`.
        tag: The tag that it was saved with, or `None`.
        metrics: The metrics that it was saved with.
        size: The bytes of its files, including those that it shares with others. `None` for another tool's checkpoint.
        created: When it was committed, as a `datetime` in the local time zone. `None` for another tool's checkpoint.

    Examples:
        >>> checkpoint = tk.open("runs/gpt2")
        >>> checkpoint.step, checkpoint["model/head.bias"].shape
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        self.path: str = reader.path
        self.step: int | None = reader.manifest.step
        self.tag: str | None = reader.manifest.tag
        self.metrics: dict[str, float] = reader.manifest.numbers()
        is_ours = not isinstance(reader, ForeignReader)
        self.size: int | None = reader.manifest.size if is_ours else None
        self.created: datetime | None = reader.manifest.local_time if is_ours else None

    def keys(self) -> list[str]:
        """The path of every tensor and plain value, such as `"model/head.bias"`.

        Raises:
            CorruptError: The checkpoint's index is missing or damaged.
        """
        # Late, since it needs torch.
        from tensorkeep.format import tree

        return [paths.join(keys) for keys, _ in tree.leaves(self._reader.tree) if keys]

    def __getitem__(self, path: str) -> Any:
        """Read the value at `path`, with all that is below it, to the CPU.

        Args:
            path: Keys joined with `/`, such as `"model"` or `"model/head.bias"`.

        Raises:
            NotFoundError: Nothing is stored there. It is also a `KeyError`.
            MismatchError: The path fits several keys, such as `1` and `"1"`.
            CorruptError: The stored bytes are damaged.
        """
        return self._reader.load(path)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and bool(self._reader.find(path))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self._reader.key == other._reader.key

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path!r}, step={self.step}, tag={self.tag!r}, metrics={self.metrics})"


@dataclass(frozen=True)
class Restored:
    """What a restore did. It is falsy, with step 0, only when the root had no checkpoint.

    Attributes:
        step: The step to go on from.
        checkpoint: The checkpoint that was restored.
        missing: The paths that the state has and the checkpoint lacks. In a strict restore they are an error.
        unexpected: The paths that are stored within a module, optimizer or dataclass of the state, which does not have
            them. In a strict restore they are an error.
        skipped: The paths that `only` or `skip` left out, and stored entries that the state does not name.
        inexact: The paths that were restored, but from which the run cannot continue bit for bit. A warning says why.
        changed: The paths in a `tk.Config` at which the stored value is not the live one.

    Examples:
        >>> restored = ckpt.restore(strict=False)
        >>> print(restored.step, restored.missing)
    """

    step: int = 0
    checkpoint: Checkpoint | None = None
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.checkpoint is not None


def reader_of(checkpoint: Checkpoint) -> CheckpointReader:
    """It knows the store's settings, which the path does not."""
    return checkpoint._reader  # noqa: SLF001


def as_restored(outcome: "Outcome | None") -> Restored:
    if outcome is None:
        return Restored()
    checkpoint, report = Checkpoint(outcome.reader), outcome.report
    lists = report.missing, report.unexpected, report.skipped, list(report.inexact), list(report.changed)
    return Restored(checkpoint.step or 0, checkpoint, *lists)
