"""The half of the mixin that saves: the trainer's own code writes the small files, and its tensors become one save."""

import os
from contextlib import nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import transformers

from tensorkeep.compat.transformers import running_loss, uploads_nothing
from tensorkeep.errors import CheckpointError, Preempted
from tensorkeep.format import manifest
from tensorkeep.integrations.accelerate import _loaders
from tensorkeep.integrations.transformers import _folders
from tensorkeep.integrations.transformers._progress import Progress
from tensorkeep.integrations.transformers._rescuing import TrainerNotes
from tensorkeep.integrations.transformers._run import PROGRESS
from tensorkeep.integrations.transformers._training import Base, Training
from tensorkeep.integrations.transformers._weights import WeightFiles, as_entry
from tensorkeep.session import observer
from tensorkeep.state.kinds.exposed import Exposed

_SPEEDS = ("_runtime", "_per_second", "_preparation_time")


class Saving(Base):
    """Outside `train`, the trainer saves as it always does."""

    def _maybe_log_save_evaluate(self, loss: Any, norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """It is called after each step, and once more at the end of an epoch."""
        if training := self._tensorkeep:
            training.progress.is_at_end = training.step == self.state.global_step
            training.step = self.state.global_step
        super()._maybe_log_save_evaluate(loss, norm, model, trial, *args, **kwargs)
        if not (training and (pacer := training.run.pacer) and (stuck := training.run.stuck)):
            return
        stuck.tick()
        if rescuer := training.run.rescuer:
            state = {"model": as_entry(self.model), **self._optimization(), **self._position(training, waits=False)}
            rescuer.mark(state, training.step, TrainerNotes(self, self._get_output_dir(trial)))
        if pacer.poll(training.step).is_preempted:
            stuck.close()
            try:
                training.run.wait()
                is_saved = training.run.saved_step == training.step
            except CheckpointError:
                # This is the last chance to save, whatever has become of the save before. Its failure is logged.
                is_saved = False
            if not is_saved:
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
                training.run.wait()
            raise Preempted(training.step)

    def _progress(self, training: Training) -> Progress:
        progress = training.progress
        # No epoch has begun in this call.
        if not training.steps_in_epoch:
            return self._saved_progress() or progress
        progress.batches = max(round(((self.state.epoch or 0) - progress.epoch) * training.steps_in_epoch), 0)
        progress.is_cut = self.control.should_epoch_stop
        progress.is_stopped = self.control.should_training_stop and progress.batches != progress.length
        return progress

    def _position(self, training: Training, *, waits: bool) -> dict[str, Any]:
        """The entries that say how far the loops have come."""
        position = _loaders.position_of(training.loader)
        return {
            PROGRESS: msgspec.structs.asdict(self._progress(training)),
            "loss": running_loss(self, waits=waits),
            "loaders": [position and training.loader.state_dict(), training.evaluation.read(self)],
        }

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not (training := self._tensorkeep):
            observer.current.delegating("Transformers")
            super()._save_checkpoint(model, trial)
            return
        step, output_dir = self.state.global_step, self._get_output_dir(trial)
        draft = training.run.draft(output_dir, step)
        weights = self._fill_draft(training, draft, model, trial)
        self._correct_best(draft, output_dir)
        state = {
            "model": weights.model_to_store(self.model),
            **({} if self.args.save_only_model else self._optimization()),
            **self._position(training, waits=True),
        }
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        training.run.save(state, Exposed(weights.files), step, self._scores_at(step), limit, best)
        pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        if pushes or self._is_folder_needed():
            training.run.wait()
        if pushes:
            super()._push_from_checkpoint(os.path.join(output_dir, draft.name))

    def _scores_at(self, step: int) -> dict[str, float]:
        """The results of this step's evaluation, by which `tk.Best` picks a checkpoint."""
        lines = list(takewhile(lambda line: line.get("step") == step, reversed(self.state.log_history)))
        return {
            name: value
            for line in reversed(lines)
            for name, value in line.items()
            if str(name).startswith("eval_") and not name.endswith(_SPEEDS) and isinstance(value, int | float)
        }

    def _fill_draft(self, training: Training, draft: Path, model: Any, trial: Any) -> WeightFiles:
        """Run the trainer's own save, but for the optimizer and the files of weights."""
        # Code of the user's may swap the weights for their average, or read the file that it has asked for.
        is_custom = self._overrides("save_model", "_save", before=True, after=True)
        is_custom |= self._overrides("_save_checkpoint", after=True)
        weights = WeightFiles(draft)
        training.draft, training.weights = draft, None if is_custom else weights
        try:
            with nullcontext() if is_custom else weights.collecting():
                super()._save_checkpoint(model, trial)
        finally:
            training.draft = training.weights = None
        return weights

    def _correct_best(self, draft: Path, output_dir: str) -> None:
        """The trainer has looked for the best checkpoint among the drafts."""
        if self.state.best_global_step:
            best = os.path.join(output_dir, _folders.folder_name(self.state.best_global_step))
            is_there = self.state.best_global_step == self.state.global_step or os.path.isdir(best)
            if is_there and best != self.state.best_model_checkpoint:
                self.state.best_model_checkpoint = best
                if self.args.should_save:
                    self.state.save_to_json(str(draft / _folders.STATE))

    def _is_folder_needed(self) -> bool:
        """Whether code that follows the save may look into its folder."""
        default = transformers.TrainerCallback.on_save
        listeners = [c for c in self.callback_handler.callbacks if getattr(c.on_save, "__func__", None) is not default]
        return not all(map(uploads_nothing, listeners)) or self._overrides("_save_checkpoint", before=True)

    @property
    def _is_drafting(self) -> bool:
        return bool(self._tensorkeep and self._tensorkeep.draft)

    def _get_output_dir(self, trial: Any) -> Any:
        draft = self._tensorkeep and self._tensorkeep.draft
        return str(draft.parent) if draft else super()._get_output_dir(trial)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        weights = self._tensorkeep and self._tensorkeep.weights
        if weights and state_dict is not None and self.accelerator.is_fsdp2:
            weights.note_gathered(self.model, state_dict)
        super()._save(output_dir, state_dict=state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # Under FSDP this also writes the weights that the stock code loads.
        loaders = ["_load_from_checkpoint", "_load_best_model"] * self.is_fsdp_enabled
        if not self._is_drafting or self._overrides("_save_optimizer_and_scheduler", *loaders, after=True):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._is_drafting or self._overrides("_save_scaler", after=True):
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._is_drafting or self._overrides("_save_rng_state", after=True):
            super()._save_rng_state(output_dir)

    def _push_from_checkpoint(self, folder: str) -> None:
        if not self._is_drafting:
            super()._push_from_checkpoint(folder)

    def _checkpoint_push_skip_names(self, folder: str) -> set[str]:
        """sentence-transformers copies all other files of a checkpoint to `output_dir`, and uploads them."""
        ours = {manifest.NAME, *filter(manifest.attempt_of, os.listdir(folder))}
        return ours.union(super()._checkpoint_push_skip_names(folder))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._tensorkeep:
            self._tensorkeep.run.wait()
        return super()._finalize_training(*args, **kwargs)
