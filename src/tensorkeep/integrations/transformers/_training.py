"""What the saving and the resuming half of the mixin share."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tensorkeep.integrations.transformers._evaluation import EvalPositions
from tensorkeep.integrations.transformers._progress import Progress
from tensorkeep.integrations.transformers._run import Candidate, Run
from tensorkeep.integrations.transformers._weights import WeightFiles

_Trainer: Any = object
# Their trainers neither change the weights while they save, nor read the files that they have written.
_LIBRARIES = ("tensorkeep", "transformers", "trl", "sentence_transformers")


class Training(msgspec.Struct):
    """What the mixin's methods share during one call of `train`. Only the training thread uses it."""

    run: Run
    # What is undone when the call ends.
    cleanup: ExitStack
    # Where the run resumes from, and whether the script has left that choice to the trainer.
    source: Candidate | None = None
    may_fall_back: bool = False
    is_restoring: bool = False
    has_position: bool = False
    generators: dict[str, Any] | None = None
    loader: Any = None
    evaluation: EvalPositions = msgspec.field(default_factory=EvalPositions)
    # The epoch under way, its length as the trainer counts it, and its latest step.
    progress: Progress = msgspec.field(default_factory=Progress)
    steps_in_epoch: int = 0
    step: int = 0
    # While the trainer's own code fills a draft.
    draft: Path | None = None
    weights: WeightFiles | None = None


class Base(_Trainer):  # type: ignore[misc]
    """`self` is a `transformers.Trainer`."""

    control: Any
    _tensorkeep: Training | None = None

    @contextmanager
    def _training(self, *, handles_signals: bool = False, rescue: bool = False) -> Iterator[Training]:
        """That of the `train` under way, or else one that ends with the block."""
        if self._tensorkeep:
            yield self._tensorkeep
            return
        run = Run(self.args.ddp_timeout, handles_signals=handles_signals, rescue=rescue)
        with closing(run), ExitStack() as cleanup:
            cleanup.push(lambda kind, error, trace: run.end(error))
            cleanup.callback(delattr, self, "_tensorkeep")
            self._tensorkeep = Training(run, cleanup)
            yield self._tensorkeep

    def _overrides(self, *methods: str, before: bool = False, after: bool = False) -> bool:
        """Whether a class of the user's has one of the methods, and comes `before` the mixin or `after` it."""
        mro = type(self).__mro__
        classes = mro[: mro.index(Base)] * before + mro[mro.index(Base) :] * after
        own = [cls for cls in classes if cls.__module__.partition(".")[0] not in _LIBRARIES]
        return any(method in vars(cls) for cls in own for method in methods)

    def _saved_progress(self) -> Progress | None:
        source = self._tensorkeep and self._tensorkeep.source
        return source.progress if source and not self.args.ignore_data_skip else None

    def _optimization(self) -> dict[str, Any]:
        """The entries that `save_only_model` leaves out."""
        owned = set(map(id, self.model.parameters()))
        entries = {
            # A loss may have parameters of its own, as some of sentence-transformers' do.
            "parameters": [p for group in self.optimizer.param_groups for p in group["params"] if id(p) not in owned],
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "scaler": self.accelerator.scaler,
        }
        return {name: entry for name, entry in entries.items() if entry}
