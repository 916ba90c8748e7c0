"""Private names of torch's tensors."""

from collections.abc import Iterable
from operator import attrgetter

import torch


def version(tensor: torch.Tensor) -> int:
    """A count of the writes in place that torch knows of. Inference tensors have none."""
    whole = vars(tensor).get("_tensorkeep_whole")
    return tensor._version + (0 if whole is None else int(whole._version))


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Quicker than `version`, for tensors that are no `alias`."""
    return list(map(attrgetter("_version"), tensors))


def alias(part: torch.Tensor, whole: object) -> torch.Tensor:
    """`part`, whose `version` also counts the writes to `whole`. Those to a `DTensor` do not move its shard's."""
    made = part.detach()
    if whole is not part and isinstance(whole, torch.Tensor) and not whole.is_inference():
        vars(made)["_tensorkeep_whole"] = whole
    return made
