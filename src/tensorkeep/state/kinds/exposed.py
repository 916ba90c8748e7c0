"""Tensors that are laid out for another tool to read, without being stored a second time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Finish, Kind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


@dataclass(frozen=True)
class Exposed:
    """The first data files of rank 0, in order. Each holds its dense tensors whole, under their keys, and no others.

    Only rank 0 has this entry. A tensor that the state has elsewhere too is stored once, here.
    """

    files: Mapping[str, Mapping[str, torch.Tensor]]


class ExposedKind(Kind):
    is_object = False

    def matches(self, value: Any) -> bool:
        return isinstance(value, Exposed)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        stored: dict[str, dict[str, Any]] = {name: {} for name in value.files}
        for number, (name, tensors) in enumerate(value.files.items()):
            for key, tensor in tensors.items():
                place = (*keys, name, key)
                reference = capture.visit(tensor, place)
                if capture.leaves.by_name[reference.name].exposed:
                    reference = capture.visit(tensor.clone(), place)
                leaf = capture.leaves.by_name[reference.name]
                leaf.exposed, leaf.deferred, stored[name][key] = (number, key), False, reference
        return stored

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        matching.restore(live.files, stored, keys)
        return lambda: live
