"""Where in an epoch a checkpoint was saved, and where the `Trainer`'s loops go on from it."""

from collections.abc import Callable
from typing import Any

import msgspec
from transformers import TrainerCallback


class Progress(msgspec.Struct):
    """A step's place in its epoch. The stock `Trainer` works it out from the step, which fails for streams."""

    epoch: int = 0
    # Each rank's batches: those that are done, those of the whole epoch if that is known, and those of one step.
    batches: int = 0
    length: int | None = None
    accumulation: int = 1
    # Whether a callback has cut the epoch short, and whether training has stopped before the epoch's last batch.
    is_cut: bool = False
    is_stopped: bool = False
    # Whether the evaluation and the callbacks that close an epoch are done.
    is_at_end: bool = False

    @property
    def has_ended(self) -> bool:
        """An epoch that `max_steps` has stopped goes on if the run is resumed with more steps."""
        return self.is_at_end and not self.is_stopped

    def batches_to_skip(self, length: int | None, accumulation: int) -> int:
        """Whole steps' worth. With other batches it errs on the low side, so that the loop asks for all the rest."""
        done = self.batches
        if length and self.length and (length, accumulation) != (self.length, self.accumulation):
            if done < self.length:
                return max(done * length // self.length - 1, 0) // accumulation * accumulation
            done = length
        return -(-done // accumulation) * accumulation


class AtFirstEpoch(TrainerCallback):  # type: ignore[misc]
    """Calls `action` once, when the resumed epoch begins, and takes itself off the list."""

    def __init__(self, handler: Any, action: Callable[[], None], *, before_others: bool) -> None:
        self._handler, self._action = handler, action
        handler.callbacks = [self, *handler.callbacks] if before_others else [*handler.callbacks, self]

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.remove()
        self._action()

    def remove(self) -> None:
        self._handler.callbacks = [callback for callback in self._handler.callbacks if callback is not self]
