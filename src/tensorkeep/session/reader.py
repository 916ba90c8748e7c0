"""One chosen checkpoint, ours or another tool's, and the way to its values."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.foreign import locate
from tensorkeep.foreign.locate import Found
from tensorkeep.format import manifest, paths
from tensorkeep.format.manifest import Manifest
from tensorkeep.run.choose import Chooser, Which, warn_of, warn_of_none
from tensorkeep.run.history import Record, read_manifest
from tensorkeep.run.keep import Best
from tensorkeep.runtime.caching import cached_property
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable

# The engine is imported late throughout, so that listing checkpoints does not import torch.
if TYPE_CHECKING:
    from tensorkeep.engine.read.source import Source


class _NoSuchPath(NotFoundError, KeyError):
    """Callers catch a `KeyError` from a lookup."""


class CheckpointReader:
    """Reads nothing until it is asked. It belongs to the thread that uses it."""

    def __init__(self, store: Readable, manifest: Manifest) -> None:
        self.store, self.manifest, self.path = store, manifest, store.location

    @property
    def key(self) -> tuple[str, str]:
        return self.path, self.manifest.attempt

    def open(self) -> "Source":
        """A source of its own, which keeps nothing from earlier reads."""
        from tensorkeep.engine.read.native import NativeSource
        from tensorkeep.engine.read.source import SourceProvider

        if isinstance(self.store, SourceProvider):
            return self.store.source(self.whole_manifest)
        return NativeSource(self.store, self.whole_manifest)

    @cached_property
    def whole_manifest(self) -> Manifest:
        """The one that a save on very many ranks returns has no seals."""
        if self.manifest.indexes:
            return self.manifest
        with suppress(NotFoundError):
            if (stored := read_manifest(self.store)).attempt == self.manifest.attempt:
                return stored
        raise CorruptError(f"{self.path} has been deleted or replaced since it was saved")

    @cached_property
    def source(self) -> "Source":
        return self.open()

    @cached_property
    def tree(self) -> dict[Any, Any]:
        from tensorkeep.state.trees import all_values

        return all_values(self.source)

    def find(self, path: str) -> list[Any]:
        from tensorkeep.format import tree

        if not isinstance(path, str):
            raise TypeError(f'A path is text such as "model/fc.weight", not {path!r}')
        return tree.find(self.tree, paths.split(path))

    def load(self, path: str) -> Any:
        from tensorkeep.engine.read import restore
        from tensorkeep.state.allocate import CPU

        found = self.find(path)
        if not found:
            raise _NoSuchPath(f"{self.path} has nothing at {path}. keys() lists what it has.")
        if len(found) > 1:
            raise MismatchError(f"{path} fits several keys of {self.path}, such as 1 and '1'. Look up their parent.")
        return restore.load(self.source, found[0], CPU)


class ForeignReader(CheckpointReader):
    """Another tool's checkpoint. Its `manifest` is made up, and has the step and the tool once it has been opened."""

    def __init__(self, found: Found, store: Readable, place: Place) -> None:
        super().__init__(found.folder(store, place), _stand_in(None, "another tool"))
        self._found = found
        if found.file:
            self.path = self.store.child(found.file).location

    def open(self) -> "Source":
        from tensorkeep.foreign.source import Foreign

        source = Foreign(self.store, self._found.file, self.path)
        if (wanted := self._found.step) not in (None, source.step):
            has = "It records none" if source.step is None else f"It has step {source.step}"
            raise NotFoundError(f"{self.path} is no checkpoint of step {wanted}. {has}.")
        self.manifest = _stand_in(source.step, source.tool)
        return source


def _stand_in(step: int | None, tool: str) -> Manifest:
    return Manifest(attempt="", sequence=0, created=0, step=step, tag=None, metrics={}, origin=tool)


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
    else:
        if record or not (found := locate.find(place, None)):
            return record, None
    if found.file != manifest.NAME:
        return None, found
    record = Record("/".join(found.below), read_manifest(found.folder(place.store, place)))
    if faults := chooser.faults(record):
        raise CorruptError(f"{faults[0].rstrip('.')}. Pass the path of an older checkpoint.")
    chooser.passed_over = []
    return record, None


def open_newest(place: Place, which: Which = None) -> CheckpointReader:
    """The checkpoint at `place`, or the newest of the root there that `which` fits."""
    chooser = Chooser(place.store, which, any_name=True)
    record, found = choose(place, chooser)
    if found:
        foreign = ForeignReader(found, place.store, place)
        # Opened now, for its step and for its errors.
        foreign.source = foreign.open()
        return foreign
    if record is None:
        warn_of_none(place.store.location, chooser.passed_over)
        raise nothing_at(place)
    reader = CheckpointReader(record.store(place.store), record.manifest)
    warn_of(record, reader.path, chooser.passed_over)
    return reader


def nothing_at(place: Place) -> NotFoundError:
    return NotFoundError(f"There is no checkpoint at {place.store.location}. Pass a checkpoint's folder or a root.")
