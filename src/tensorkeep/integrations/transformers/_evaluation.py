"""Evaluation loaders with persistent workers have state: their first pass draws a seed, and later ones do not."""

from typing import Any

from tensorkeep.compat.transformers import cached_eval_loaders
from tensorkeep.integrations.accelerate import _loaders
from tensorkeep.integrations.accelerate._position import BackwardCount


class EvalPositions:
    """Those of the loaders that a trainer keeps, by the name of their data set. Only the training thread uses it."""

    def __init__(self) -> None:
        # Restored ones whose loader has not been asked for since.
        self.pending: dict[str, Any] = {}

    def attach(self, trainer: Any) -> None:
        for name, loader in cached_eval_loaders(trainer).items():
            _loaders.add_position(loader, BackwardCount())
            if name in self.pending and _loaders.position_of(loader):
                loader.load_state_dict(self.pending.pop(name))

    def read(self, trainer: Any) -> dict[str, Any]:
        loaders = cached_eval_loaders(trainer).items()
        return {name: loader.state_dict() for name, loader in loaders if _loaders.position_of(loader)} | self.pending
