"""What one rank has worked out for one save, kept to serve the next."""

from collections.abc import Mapping

import msgspec

from tensorkeep.engine.write import lossy, reuse
from tensorkeep.engine.write.frozen import FrozenBlocks
from tensorkeep.engine.write.layout import Layout, Part
from tensorkeep.engine.write.reuse import Previous, Reuse
from tensorkeep.format.index import Catalog, Index
from tensorkeep.storage.store import Readable, Writable


class LayoutCache:
    """The layout, the codecs and the previous checkpoint's index, kept for as long as they still hold.

    The training thread calls `codecs` and `arrange`, and then the save's thread calls `conclude`. Never both at once.
    """

    def __init__(self, block: int, compress: bool, shares: bool) -> None:
        self._block, self._compress = block, compress
        self._volatile = frozenset[str]() if shares else None
        self._codecs: tuple[Catalog | None, dict[str, str]] = None, {}
        self._previous: Previous | None = None
        self.frozen = FrozenBlocks()
        # Those of the latest save.
        self.layout = Layout([], block, compress, self._volatile)
        self.reuse: Reuse | None = None

    def codecs(self, by_pattern: Mapping[str, str], catalog: Catalog, values: bytes) -> dict[str, str]:
        if self._codecs[0] is not catalog:
            self._codecs = catalog, lossy.assign(by_pattern, catalog, values)
        return self._codecs[1]

    def arrange(self, parts: list[Part], earlier: tuple[Readable, str] | None, rank: int) -> None:
        """`earlier` is the store and attempt of the checkpoint to share files with."""
        self.reuse = None
        self._lay_out(parts)
        if not (earlier and self.layout.steady):
            return
        if self._previous is None or self._previous.attempt != earlier[1]:
            self._previous = reuse.recall(*earlier, rank)
            if self._previous is None:
                return
            self._volatile = frozenset(self._previous.index.restless)
            self._lay_out(parts)
        self.reuse = Reuse(self._previous, self.layout)

    def _lay_out(self, parts: list[Part]) -> None:
        if parts != self.layout.parts or self._volatile != self.layout.volatile:
            self.layout = Layout(parts, self._block, self._compress, self._volatile)

    def conclude(self, written: Index, store: Writable, attempt: str, rank: int) -> Index:
        """The index, with what the next save should know, even if that is another process's."""
        if self._volatile is not None and self.layout.steady:
            self._volatile |= self.reuse.volatile(written.shards) if self.reuse else set()
            written = msgspec.structs.replace(written, restless=sorted(self._volatile))
            self._previous = reuse.remember(store, attempt, rank, written, self.layout)
        return written
