"""Private names of torch's tensors."""

import torch


def version(tensor: torch.Tensor) -> int:
    """A count of the writes in place that torch knows of. Inference tensors have none."""
    whole = vars(tensor).get("_tensorkeep_whole")
    return tensor._version + (0 if whole is None else int(whole._version))


def alias(part: torch.Tensor, whole: object) -> torch.Tensor:
    """`part`, whose `version` also counts the writes to `whole`. Those to a `DTensor` do not move its shard's."""
    made = part.detach()
    if whole is not part and isinstance(whole, torch.Tensor) and not whole.is_inference():
        vars(made)["_tensorkeep_whole"] = whole
    return made
