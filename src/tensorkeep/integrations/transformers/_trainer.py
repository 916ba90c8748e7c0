"""The public classes."""

import os
from typing import Any

import transformers
from accelerate.utils import DistributedType
from transformers.utils import is_sagemaker_mp_enabled

from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.integrations.transformers._resuming import Resuming
from tensorkeep.integrations.transformers._run import describe
from tensorkeep.integrations.transformers._saving import Saving
from tensorkeep.runtime import log
from tensorkeep.session import warming

# Their models and optimizers are saved by code of their own.
_LEFT_TO_TRANSFORMERS = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


class CheckpointMixin(Resuming, Saving):
    """Gives a subclass of `transformers.Trainer` the checkpoints of tensorkeep's `Trainer`. List it first.

    Call the trainer from one thread, and on every rank.

    Args:
        *args: As for the trainer that this is mixed into.
        rescue: When `train` fails, or a rank dies or is stuck at SIGTERM, save the last finished step from memory.
        **kwargs: As for that trainer.

    Example:
        >>> class MyTrainer(CheckpointMixin, SFTTrainer):
        ...     pass
        >>> MyTrainer(model, args=args, train_dataset=data).train(resume_from_checkpoint=True)
    """

    _rescue = False

    def __init__(self, *args: Any, rescue: bool = False, **kwargs: Any) -> None:
        if rescue not in (True, False):
            raise ValueError(f"rescue is True or False, not {rescue!r}")
        super().__init__(*args, **kwargs)
        self._rescue = rescue

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(CheckpointMixin)]:
            raise TypeError(f"CheckpointMixin must come before the trainer among the bases of {cls.__name__}.")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train, with saves in the background. The last one is durable when this returns or raises.

        Args:
            resume_from_checkpoint: A folder of this trainer's or the stock one's. With `True`, the whole checkpoint
                of `output_dir` that has the highest step.
            *args: As for the trainer that this is mixed into.
            **kwargs: Likewise, such as `trial` and `ignore_keys_for_eval`.

        Returns:
            The `TrainOutput`.

        Raises:
            Preempted: SIGTERM or SIGUSR1 has come, and the step is durable. It is a `SystemExit` with code 143.
            NotFoundError: `output_dir` has no checkpoint to resume from. It is also a `ValueError`.
            CorruptError: The checkpoint is damaged, or all of `output_dir`'s are.
            MismatchError: The checkpoint does not fit the model or the optimizer.
            CheckpointError: A save has failed.

        Example:
            >>> trainer.train(resume_from_checkpoint=True)
        """
        if self._is_left_to_transformers():
            if self._rescue:
                log.warn("rescue=True has no effect, since the stock code saves under this kind of parallelism.")
            return super().train(resume_from_checkpoint, *args, **kwargs)
        saves = self.args.save_strategy != "no" or self.args.enable_jit_checkpoint
        with self._training(handles_signals=saves, rescue=self._rescue) as training:
            if resume_from_checkpoint is True:
                training.source, training.may_fall_back = training.run.choose(self.args.output_dir), True
            elif resume_from_checkpoint:
                training.source = describe(os.fspath(resume_from_checkpoint))
            training.is_restoring = training.source is not None
            if saves or self._rescue:
                warming.after_first_step(SaveOptions(), on_all_ranks=True)
            return super().train(training.source and training.source.folder, *args, **kwargs)

    def _is_left_to_transformers(self) -> bool:
        # A copy on each node's own disk is something that one shared folder cannot stand in for.
        on_each_node = self.args.save_on_each_node and self.args.world_size > int(os.getenv("LOCAL_WORLD_SIZE", 0))
        is_foreign = self.accelerator.distributed_type in _LEFT_TO_TRANSFORMERS or is_sagemaker_mp_enabled()
        return bool(
            is_foreign or self.is_distributed_loading_by_transformers or (on_each_node and self.args.world_size > 1)
        )


class Trainer(CheckpointMixin, transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose checkpoints are saved in the background, appear whole, and resume bit for bit.

    Each `checkpoint-N` is a tensorkeep checkpoint that `from_pretrained` opens too. SIGTERM leads to a last save.

    Args:
        *args: As for `transformers.Trainer`.
        rescue: When `train` fails, or a rank dies or is stuck at SIGTERM, save the last finished step from memory.
        **kwargs: As for `transformers.Trainer`, such as `model`, `args`, `train_dataset` and `callbacks`.

    Example:
        >>> trainer = Trainer(model, TrainingArguments("run", save_steps=100), train_dataset=data)
        >>> trainer.train(resume_from_checkpoint=True)
    """
