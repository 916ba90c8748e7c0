"""The half of the mixin that loads: one restore once the optimizer exists, and the loops go on where they were."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from tensorkeep.compat.transformers import set_running_loss
from tensorkeep.devices import generators
from tensorkeep.errors import CorruptError
from tensorkeep.integrations.accelerate import _loaders
from tensorkeep.integrations.accelerate._position import BackwardCount
from tensorkeep.integrations.transformers import _folders
from tensorkeep.integrations.transformers._progress import AtFirstEpoch, Progress
from tensorkeep.integrations.transformers._run import Candidate, describe
from tensorkeep.integrations.transformers._training import Base, Training
from tensorkeep.integrations.transformers._weights import as_entry
from tensorkeep.runtime import log


class Resuming(Base):
    """The folders of the stock `Trainer` are left to its own code, where that can read them."""

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return super()._inner_training_loop(batch_size, *args, **kwargs)
            except CorruptError as error:
                training = self._tensorkeep
                if not (training and training.source and training.is_restoring and training.may_fall_back):
                    raise
                training.run.passed_over[Path(training.source.folder).name] = str(error).rstrip(".")
            training.source = training.run.choose(self.args.output_dir)
            kwargs["resume_from_checkpoint"] = training.source.folder
            if not self.is_fsdp_enabled:
                self._load_from_checkpoint(training.source.folder)

    def _init_training_state(self, max_steps: int, per_epoch: int, epochs: int, *args: Any, **kwargs: Any) -> Any:
        epoch, batches = super()._init_training_state(max_steps, per_epoch, epochs, *args, **kwargs)
        if training := self._tensorkeep:
            training.step = self.state.global_step
            if saved := self._saved_progress():
                if saved.is_at_end and training.step >= max_steps:
                    return epochs, 0
                return (saved.epoch + 1, 0) if saved.has_ended else (saved.epoch, saved.batches)
        return epoch, batches

    def _prepare_for_training(self, max_steps: int, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not (training := self._tensorkeep):
            return super()._prepare_for_training(max_steps, loader, *args, **kwargs)
        _loaders.add_position(loader, BackwardCount())
        training.loader, training.is_restoring = loader, training.source is not None
        prepared = super()._prepare_for_training(max_steps, loader, *args, **kwargs)
        if training.source:
            if training.source.progress:
                self._restore(training, training.source, training.source.progress)
            else:
                log.warn(f"The run may not continue bit for bit: {training.source.folder} has no position in the data.")
            if reasons := "; ".join(training.run.passed_over.values()):
                log.warn(f"Took {training.source.folder} and passed over others: {reasons}.")
        training.is_restoring = False
        return prepared

    def _restore(self, training: Training, source: Candidate, progress: Progress) -> None:
        state: dict[str, Any] = {"model": as_entry(self.model), "loss": {}, "loaders": []}
        if "optimizer" in source.entries:
            state |= self._optimization()
        else:
            log.warn(f"{source.folder} has only the model, so the optimizer and the scheduler start afresh.")
        training.run.restore(state, source, rng=True)
        saved, evaluation = state["loaders"]
        training.has_position = bool(saved and _loaders.position_of(training.loader) and self._saved_progress())
        if training.has_position:
            training.loader.load_state_dict(saved)
            # A stream that ran out within the step is past its epoch, though the trainer had yet to close that.
            progress.is_cut |= progress.batches > 0 and saved["pass"] is None
        elif self._saved_progress():
            log.warn(
                "The run cannot continue bit for bit, since its loader has no position. "
                "Have get_train_dataloader() return self.accelerator.prepare(loader)."
            )
        # Callbacks and `eval_on_start` draw from the generators before the loop is where it was.
        states = training.generators = generators.capture(accelerator=True)

        def go_on() -> None:
            generators.apply(states, accelerator=True)
            set_running_loss(self, state["loss"])
            training.evaluation.pending = evaluation
            # `restore_callback_states_from_checkpoint` brings back the flags of the step that was saved.
            self.control.should_save = False

        callback = AtFirstEpoch(self.callback_handler, go_on, before_others=progress.has_ended)
        training.cleanup.callback(callback.remove)

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        if reads := self._reads_model(Path(folder)):
            with self._training() as training:
                if not (training.is_restoring and describe(os.fspath(folder)).progress):
                    self._restore_model(folder)
                # A resume reads the model of ours along with the optimizer, once that exists, and finds any damage.
                elif self._overrides("_load_from_checkpoint", before=True, after=True):
                    with suppress(CorruptError):
                        self._restore_model(folder)
        if not reads or self._overrides("_load_from_checkpoint", after=True):
            super()._load_from_checkpoint(folder, *args, **kwargs)

    def _restore_model(self, folder: str) -> None:
        with self._training() as training:
            training.run.restore({"model": as_entry(self.model)}, describe(os.fspath(folder)), rng=False)

    def _reads_model(self, folder: Path) -> bool:
        """The stock code would skip the weights that it has saved in the Hub's layout, such as Mixtral's experts."""
        if _folders.is_ours(folder):
            return True
        is_plain = isinstance(self.model, transformers.PreTrainedModel) and not self.is_fsdp_enabled
        return (
            is_plain
            and not self.is_deepspeed_enabled
            and not _folders.weight_keys(folder) <= {*self.model.state_dict()}
        )

    def _load_best_model(self) -> None:
        is_stock = super()._load_best_model.__func__ is transformers.Trainer._load_best_model  # noqa: SLF001
        best = self.state.best_model_checkpoint
        # Also for sentence-transformers, which would log damage and go on with a model that is half overwritten.
        if reads := self._reads_model(Path(best)) and not self._overrides("_load_best_model", after=True):
            self._restore_model(best)
        if not (reads and is_stock):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder and not self._tensorkeep and _folders.is_ours(Path(folder)):
            log.warn(f"The optimizer starts afresh: Transformers' own code loads it here, and cannot read {folder}.")
        super()._load_optimizer_and_scheduler(folder)

    def _load_rng_state(self, folder: str | None) -> None:
        training = self._tensorkeep
        states = training.generators if training else None
        # With a position the generators are where they belong. Without one, the skipped batches have drawn from them.
        if training and training.has_position:
            states = generators.capture(accelerator=True)
        super()._load_rng_state(folder)
        if states:
            generators.apply(states, accelerator=True)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader for the rest of an epoch. One whose position was restored has nothing to skip.

        Args:
            dataloader: The training loader.
            num_batches: How many of the epoch's batches are done.

        Returns:
            A loader of the others.
        """
        if self._tensorkeep and self._tensorkeep.has_position:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """The trainer's own loader. One with persistent workers gets a position, which checkpoints store.

        Args:
            *args: The data set, or its name.
            **kwargs: The same, as `eval_dataset`.

        Returns:
            The prepared loader.
        """
        loader = super().get_eval_dataloader(*args, **kwargs)
        if self._tensorkeep:
            self._tensorkeep.evaluation.attach(self)
        return loader

    def _run_epoch(self, **loop: Any) -> None:
        if training := self._tensorkeep:
            accumulation, training.steps_in_epoch = self.args.gradient_accumulation_steps, loop["steps_in_epoch"]
            length = training.steps_in_epoch if has_length(loop["train_dataloader"]) else None
            training.progress = Progress(loop["epoch"], 0, length, accumulation)
            if (saved := self._saved_progress()) and loop["epoch"] == saved.epoch:
                self.control.should_training_stop |= self.state.global_step >= self.state.max_steps
                is_over = saved.is_cut or self.control.should_training_stop
                rest = loop["num_update_steps_per_epoch"] * accumulation
                loop["steps_trained_in_current_epoch"] = (
                    rest if is_over else saved.batches_to_skip(length, accumulation)
                )
        super()._run_epoch(**loop)
