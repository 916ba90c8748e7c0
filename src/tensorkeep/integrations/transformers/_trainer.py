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

    Call the trainer from one thread, and on every rank. `Trainer` describes the checkpoints.

    If your trainer overrides one of these methods, it still runs, at a cost:

    - `_save_checkpoint`: training waits for each save. If the class comes after the mixin, it also writes the weights
      itself, so they are stored twice.
    - `save_model` or `_save`: it writes the weights itself while training waits, so they are stored twice.
      `self._get_output_dir(trial)` leads to the folder that is being built.
    - `_save_optimizer_and_scheduler`, in a class after the mixin: the optimizer is also written to `optimizer.pt`
      while training waits.
    - `_load_from_checkpoint`: it finds the weights loaded. The resume then reads them again, which undoes any change.
    - `get_train_dataloader`: it should return `self.accelerator.prepare(loader)`. With any other loader, a resume
      skips through the batches, and warns that it is not exact.

    For an exact resume, `get_resumed_dataloader` skips no batches, and `get_eval_dataloader` gives a position to
    loaders with persistent workers.

    Args:
        *args: As for the trainer that this is mixed into.
        rescue: When `train` fails, or a rank dies or is stuck at SIGTERM, save the last finished step from memory.
        **kwargs: As for that trainer.

    Examples:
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

        On SIGTERM or SIGUSR1, the step finishes, along with its evaluation if one is due, and all ranks save it.
        Several ranks may take a few more steps to agree. This takes the place of `enable_jit_checkpoint`. With
        `save_strategy="no"`, signals are handled only if that option is set.

        Args:
            resume_from_checkpoint: `True` takes the checkpoint of `output_dir` with the highest step. It passes over
                those that are incomplete, damaged or have NaN, with a warning. If you name a folder, no other is
                tried. The folder may be the stock `Trainer`'s. A run that has reached `max_steps` takes no more steps.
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

        Examples:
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

    Each `checkpoint-N` is a tensorkeep checkpoint with the entries `model`, `optimizer`, `scheduler` and `scaler`, and
    the position in the data. The trainer's own code writes the config, the tokenizer and `trainer_state.json` beside
    it. `model.safetensors` or `adapter_model.safetensors` is a hard link to one of the checkpoint's files, or a copy
    on a file system without hard links. A callback's `on_save` finds the folder complete.

    `save_total_limit` counts only complete checkpoints, and also spares the newest one without NaN in its parameters.
    A second trainer that saves to the same `output_dir` gets an error. `tk.restore`, `tk.load` and `tk.export` take
    either one `checkpoint-N` or the `output_dir`, for its highest step. They do not pass over a damaged one.

    Under DDP, rank 0 writes the weights, and all ranks share the rest of the writing. Under FSDP2, each rank writes its
    own shards of the optimizer. With `FULL_STATE_DICT`, an adapter is stored twice: whole, and in shards.

    Args:
        *args: As for `transformers.Trainer`.
        rescue: When `train` fails, or a rank dies or is stuck at SIGTERM, save the last finished step from memory.
        **kwargs: As for `transformers.Trainer`, such as `model`, `args`, `train_dataset` and `callbacks`.

    Examples:
        >>> trainer = Trainer(model, TrainingArguments("run", save_steps=100), train_dataset=data)
        >>> trainer.train(resume_from_checkpoint=True)
    """
