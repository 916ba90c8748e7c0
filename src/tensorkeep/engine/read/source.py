"""What the restore pipeline reads from: one of our checkpoints, or anything that can pose as one."""

from typing import Any, Protocol, runtime_checkable

from tensorkeep.format.manifest import Manifest
from tensorkeep.state.trees import Trees


class Source(Trees, Protocol):
    """Damage is a `CorruptError` from any method."""

    @property
    def location(self) -> str: ...

    def generators(self, rank: int) -> dict[str, Any] | None:
        """The states of a rank's global generators, if they were stored."""


@runtime_checkable
class SourceProvider(Protocol):
    """A store with ways of its own to read a checkpoint: a lossy wire, a second copy."""

    def source(self, described: Manifest) -> Source: ...
