"""A committed checkpoint, as users hold it."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.foreign import locate
from tensorkeep.foreign.locate import Found
from tensorkeep.format import paths
from tensorkeep.format.manifest import Manifest
from tensorkeep.run.choose import Chooser
from tensorkeep.run.history import Record
from tensorkeep.run.keep import Best
from tensorkeep.storage import Place
from tensorkeep.storage.store import Store

if TYPE_CHECKING:
    from tensorkeep.engine.read.source import Source


class _NoSuchPath(NotFoundError, KeyError):
    """Callers catch a `KeyError` from a lookup."""


class Checkpoint:
    """`path`, `step`, `tag` and `metrics` cost nothing. Values are read when they are looked up."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self.path: str = store.location
        self.step: int | None = manifest.step
        self.tag: str | None = manifest.tag
        self.metrics: dict[str, float] = manifest.numbers()
        self._attempt = manifest.attempt
        # The other tool that wrote these values, if one did.
        self._origin = manifest.origin

    # The engine is imported late throughout, so that listing checkpoints does not import torch.

    def _open(self) -> "Source":
        from tensorkeep.engine.read.native import Native
        from tensorkeep.engine.read.source import Sourcing

        if isinstance(self._store, Sourcing):
            return self._store.source(self._manifest)
        return Native(self._store, self._manifest)

    @cached_property
    def _source(self) -> "Source":
        return self._open()

    @cached_property
    def _tree(self) -> dict[Any, Any]:
        return self._source.tree()

    def keys(self) -> list[str]:
        """The path of every tensor and plain value."""
        from tensorkeep.format import tree

        return [paths.join(keys) for keys, _ in tree.leaves(self._tree) if keys]

    def _find(self, path: str) -> list[Any]:
        from tensorkeep.format import tree

        if not isinstance(path, str):
            raise TypeError(f'A path is text such as "model/fc.weight", not {path!r}')
        return tree.find(self._tree, paths.split(path))

    def __getitem__(self, path: str) -> Any:
        """The value at `path`, on the CPU. Nothing else is read."""
        from tensorkeep.engine.read import restore
        from tensorkeep.state.allocate import CPU

        found = self._find(path)
        if not found:
            raise _NoSuchPath(f"{self.path} has nothing at {path}. keys() lists what it has.")
        if len(found) > 1:
            raise MismatchError(f"{path} fits several keys of {self.path}, such as 1 and '1'. Look up their parent.")
        return restore.load(self._source, found[0], CPU)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and bool(self._find(path))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and (self.path, self._attempt) == (other.path, other._attempt)

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path!r}, step={self.step}, tag={self.tag!r}, metrics={self.metrics})"


class ForeignCheckpoint(Checkpoint):
    """Another tool's. Its step is known once it has been opened."""

    def __init__(self, found: Found, store: Store, place: Place) -> None:
        self._store, self._found = found.folder(store, place), found
        self.path = self._store.child(found.file).location if found.file else self._store.location
        self.step, self.tag, self.metrics = None, None, {}
        self._attempt, self._origin = "", "another tool"

    def _open(self) -> "Source":
        from tensorkeep.foreign.source import Foreign

        source = Foreign(self._store, self._found.file, self.path)
        if (wanted := self._found.step) not in (None, source.step):
            has = "It records none" if source.step is None else f"It has step {source.step}"
            raise NotFoundError(f"{self.path} is no checkpoint of step {wanted}. {has}.")
        self.step, self._origin = source.step, source.tool
        return source


def choose(place: Place, chooser: Chooser) -> tuple[Record | None, Found | None]:
    """One of ours; or another tool's, where there are none of ours."""
    which = chooser.which
    if isinstance(which, str | Best):
        if locate.is_local_file(place.store):
            raise NotFoundError(f"{place.store.location} is one file, with no tags or metrics. Leave out `which`.")
        return chooser.choose(), None
    if locate.is_local_file(place.store):
        return None, locate.find(place, which)
    try:
        record = chooser.choose()
    except (NotFoundError, CorruptError):
        # Another tool's folder may have a manifest.json of its own.
        if chooser.history.records or chooser.history.damaged or not (found := locate.find(place, which)):
            raise
        return None, found
    return record, None if record else locate.find(place, None)
