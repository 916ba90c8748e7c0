"""How one rank's shards are filed, over the saves of a run: what was worked out for one save serves the next."""

from collections.abc import Mapping

import msgspec

from tensorkeep.engine import lossy
from tensorkeep.engine.write import reuse
from tensorkeep.engine.write.layout import Layout, Part
from tensorkeep.engine.write.reuse import Previous, Reuse
from tensorkeep.format.index import Catalog, Index
from tensorkeep.storage.store import Store


class LayoutCache:
    def __init__(self, block: int, compress: bool, shares: bool) -> None:
        self._block, self._compress = block, compress
        self._restless = frozenset[str]() if shares else None
        self._codecs: tuple[Catalog | None, dict[str, str]] = None, {}
        self._previous: Previous | None = None
        # Those of the latest save.
        self.layout = Layout([], block, compress, self._restless)
        self.reuse: Reuse | None = None

    def codecs(self, wishes: Mapping[str, str], catalog: Catalog, values: bytes) -> dict[str, str]:
        if self._codecs[0] is not catalog:
            self._codecs = catalog, lossy.assign(wishes, catalog, values)
        return self._codecs[1]

    def arrange(self, parts: list[Part], earlier: tuple[Store, str] | None, rank: int) -> None:
        """`earlier` is the store and attempt of the checkpoint to share files with."""
        self.reuse = None
        self._lay_out(parts)
        if not (earlier and self.layout.steady):
            return
        if self._previous is None or self._previous.attempt != earlier[1]:
            self._previous = reuse.recall(*earlier, rank)
            if self._previous is None:
                return
            self._restless = frozenset(self._previous.index.restless)
            self._lay_out(parts)
        self.reuse = Reuse(self._previous, self.layout)

    def _lay_out(self, parts: list[Part]) -> None:
        if parts != self.layout.parts or self._restless != self.layout.restless:
            self.layout = Layout(parts, self._block, self._compress, self._restless)

    def conclude(self, written: Index, store: Store, attempt: str, rank: int) -> Index:
        """The index, with what the next save should know, even if that is another process's."""
        if self._restless is not None and self.layout.steady:
            self._restless |= self.reuse.restless(written.shards) if self.reuse else set()
            written = msgspec.structs.replace(written, restless=sorted(self._restless))
            self._previous = reuse.remember(store, attempt, rank, written, self.layout)
        return written
