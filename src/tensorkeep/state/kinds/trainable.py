"""`Trainable`: a module without its frozen parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Finish, Kind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey


@dataclass(frozen=True)
class Trainable:
    """Marks a module whose frozen parameters are left out of the checkpoint, such as the base of a LoRA.

    The names are the module's, so the checkpoint also restores into the module itself. A few elements of each frozen
    parameter are stored as a fingerprint. Buffers, PEFT's adapters and parameters that were frozen after some
    training are stored in full. So are a PEFT model's embeddings, if its vocabulary was resized.

    The fingerprint holds on any number of ranks. It leaves out the originals of PEFT's `modules_to_save`, and compares
    parameters on the `meta` device by shape alone. Another base is an error even with `strict=False`, unless you skip
    `frozen_base` below the module's path. The same base in another floating-point dtype restores, and is inexact.

    A checkpoint of the whole module restores into a `Trainable` too. Its frozen parameters are listed in `skipped`.
    The start of four of them is compared, and a difference is listed in `inexact`.

    Args:
        module: The module, with or without wrappers such as DDP.

    Raises:
        TypeError: `module` is no `torch.nn.Module`.
        MismatchError: From a restore, if the module's frozen parameters are not those that it had at the save.

    Examples:
        >>> net = torch.nn.Sequential(torch.nn.Linear(8, 8).requires_grad_(False), torch.nn.Linear(8, 2))
        >>> tk.save({"model": tk.Trainable(net)}, "checkpoint")
        >>> tk.restore({"model": tk.Trainable(net)}, "checkpoint")
    """

    module: nn.Module

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"Trainable takes a torch.nn.Module, not a {type(self.module).__name__}")


class TrainableKind(Kind):
    """It only marks the place. The module's own kind does the rest, with `state/frozen.py`."""

    def matches(self, value: Any) -> bool:
        return isinstance(value, Trainable)

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        find_in(value.module, keys)
        return True

    def survey(self, entry: Any, keys: Keys, survey: Survey) -> None:
        survey.trainable.add(keys)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        # The survey does not see into an object's `state_dict()`.
        self.survey(value, keys, capture.survey)
        return value.module

    def check(self, value: Any, keys: Keys) -> Any:
        return value.module

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        self.survey(live, keys, matching.survey)
        matching.restore(live.module, stored, keys)
        return lambda: live

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        return ((parameter, 0) for parameter in entry.module.parameters() if not parameter.requires_grad)
