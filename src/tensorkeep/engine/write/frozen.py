"""Frozen weights cross the bus once. Later saves use their blocks again, while the device finds them equal."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tensorkeep import devices
from tensorkeep.devices import digests
from tensorkeep.devices.arena import Arena, Slot
from tensorkeep.engine.write.inspection import Inspection
from tensorkeep.engine.write.layout import Layout
from tensorkeep.state.leaves import Motion

# Fewer bytes than this are copied sooner than they are checked.
_WORTH_A_CHECK = 1 << 20


class Known(NamedTuple):
    """A block as an earlier save found it. It has no slot if the arena needed that, or packing wrote over it."""

    inspection: Inspection
    slot: Slot | None


class FrozenBlocks:
    """The blocks of the files that hold only frozen weights on a device, from one save to the next.

    The training thread calls `unchanged`, and then the save's thread calls `keep`. Never both at once.
    """

    def __init__(self) -> None:
        # Those of the latest save.
        self.files: list[int] = []
        self._layout: Layout | None = None
        self._new_digests: Callable[[], list[bytes]] = list
        self._digests: dict[int, bytes] = {}
        # Files that have changed between the last two saves, such as a moving average's. No save waits for those.
        self._changing: set[int] = set()
        self._known: dict[int, Known] = {}

    def unchanged(self, layout: Layout, tensors: list[torch.Tensor], arena: Arena) -> dict[int, Known]:
        """By number, the blocks that need no copy. Their slots are the caller's now.

        No counter sees a write through `.data`, and such a write may also follow the save. So the contents are
        checked, and the host waits for the answer.
        """
        known, self._known = self._known, {}
        files = [file for file in layout.steady if _is_frozen_on_a_device(layout, file, tensors)]
        if sum(layout.sizes[file] for file in files) < _WORTH_A_CHECK:
            files = []
        if layout is not self._layout:
            self._layout, self._digests, self._changing = layout, {}, set()
        groups = [[tensors[extent.part] for extent in layout.extents[file]] for file in files]
        self.files, self._new_digests = files, digests.begin(groups)
        same = set()
        if known and (hopeful := (self._digests.keys() & files) - self._changing):
            now = dict(zip(files, self._new_digests(), strict=True))
            same = {file for file in hopeful if now[file] == self._digests[file]}
        found = {number: block for number, block in known.items() if same and layout.blocks[number].file in same}
        for number in known.keys() - found.keys():
            if slot := known[number].slot:
                arena.give(slot)
        return found

    def keep(self, known: dict[int, Known]) -> None:
        """Take over the blocks of `files`, once a save has written them all."""
        now = dict(zip(self.files, self._new_digests(), strict=True))
        self._changing = {file for file, digest in now.items() if self._digests.get(file, digest) != digest}
        self._digests, self._known = now, known


def _is_frozen_on_a_device(layout: Layout, file: int, tensors: list[torch.Tensor]) -> bool:
    extents = layout.extents[file]
    return layout.parts[extents[0].part].motion is Motion.FROZEN and all(
        devices.of(tensors[extent.part].device).has_streams for extent in extents
    )
