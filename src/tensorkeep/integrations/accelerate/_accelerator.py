"""The subclass: what Accelerate holds becomes a state, and its calls become saves and restores."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
from accelerate.utils import DistributedType, broadcast_object_list, gather_object, get_pretty_name
from torch import nn

from tensorkeep.api import listing
from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.compat.accelerate import registered
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.integrations.accelerate import _loaders
from tensorkeep.integrations.accelerate._hooks import as_left_by_hooks
from tensorkeep.integrations.accelerate._participants import Participants, find_participants
from tensorkeep.integrations.accelerate._position import BackwardCount, Position
from tensorkeep.integrations.accelerate._project import Project, is_accelerates, is_ours, supersede
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.label import label
from tensorkeep.runtime import log
from tensorkeep.session import observer, warming
from tensorkeep.session.destinations import Folder, RootForOneSave
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.state import wrappers

# Their models and optimizers are saved by code of their own.
_LEFT_TO_ACCELERATE = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)


class _NoFolder(NotFoundError, ValueError):
    """Accelerate raises a `ValueError` here."""


class _OtherObjects(MismatchError, RuntimeError):
    """Accelerate raises a `RuntimeError` here."""


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `accelerate.Accelerator` whose `save_state` and `load_state` write and read tensorkeep checkpoints.

    Call it from the training thread. It differs from Accelerate's only in its checkpoints. What it has prepared,
    loaders included, can also be put in the state of a `tk.Checkpointer`.

    Args:
        *args: As for `accelerate.Accelerator`, of whichever version is installed.
        **kwargs: Likewise, such as `mixed_precision`, `gradient_accumulation_steps` and `project_config`.

    Examples:
        >>> accelerator = Accelerator()
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        >>> accelerator.save_state("checkpoint", blocking=False)
        >>> accelerator.load_state("checkpoint")
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._session = Session(SaveOptions(rng=True))
        # For a script that saves on the main process alone.
        self._solo_session = Session(SaveOptions(rng=True), partial(Ranks, "self"))
        warming.after_first_step(SaveOptions(), on_all_ranks=True)
        self._backwards = BackwardCount()
        super().__init__(*args, **kwargs)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        """Prepare a loader as Accelerate does, and give it a position that `save_state` stores.

        `prepare` calls this. The loader's `state_dict()` is that position, even with `use_stateful_dataloader`.
        After `load_state`, what the next loop gets depends on how the script starts it:

        - A loop over `loader` gets the rest of the saved epoch. If the save came on the last batch or after the loop,
          it gets the next epoch.
        - A loop over `skip_first_batches(loader, n)`, the method or the function, gets the saved epoch from batch `n`
          on. If `n` is 0, it gets a new epoch.
        - After `loader.set_epoch(e)` with the saved epoch, the loop gets the rest of that epoch, even if nothing is
          left. With any other `e`, it gets that epoch from its start.

        A loop that was left with `break` continues from there, unless it was an evaluation. A loop counts as one if
        it never calls `accelerator.backward`, in a script that has called it elsewhere.

        A look at the data, such as `next(iter(loader))`, does not use up a loaded position. A `load_state` inside a
        loop rewinds that loop. If the data has another length than when it was saved, the loader starts afresh, with a
        warning.

        Args:
            *args: Accelerate's `data_loader`, `device_placement` and `slice_fn_for_dispatch`.
            **kwargs: The same, by name.

        Returns:
            The prepared loader.
        """
        loader = super().prepare_data_loader(*args, **kwargs)
        if self.distributed_type not in _LEFT_TO_ACCELERATE:
            _loaders.add_position(loader, self._backwards)
        return loader

    def backward(self, loss: Any, **kwargs: Any) -> None:
        """Run Accelerate's backward pass, and note that the loops under way are training, not evaluating.

        Args:
            loss: The tensor to differentiate.
            **kwargs: Passed to `loss.backward`.
        """
        self._backwards.count += 1
        for position in self._positions():
            position.note_backward()
        super().backward(loss, **kwargs)

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Add objects to what is saved and loaded.

        Args:
            *objects: Each has `state_dict` and `load_state_dict`. A run that loads registers them in the same order.

        Raises:
            ValueError: An object lacks one of the two methods. None is registered then.
        """
        unfit = [
            f"\n\t- Item at index {index}, `{get_pretty_name(item)}`"
            for index, item in enumerate(objects)
            if not wrappers.is_stateful(item)
        ]
        if unfit:
            raise ValueError(f"To be stored, an object needs `state_dict` and `load_state_dict`:{''.join(unfit)}")
        super().register_for_checkpointing(*objects)

    def save_state(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        safe_serialization: bool = True,
        *,
        blocking: bool = True,
        **save_model_func_kwargs: Any,
    ) -> Path:
        """Save everything that was prepared or registered, and each rank's generators.

        The checkpoint's entries are `model`, `optimizer`, `scheduler`, `scaler`, and `object` for what was registered.
        Further ones are numbered, as in `model_1`. `accelerator` holds the step counter, and `loaders` the positions.
        Each model is stored once, without the prefixes of DDP or `torch.compile`. Under FSDP each rank writes its own
        shards, whatever `state_dict_type` is.

        A save hook may add files to the folder. If it removes or changes items of `weights`, they are stored that way.

        With `automatic_checkpoint_naming`, the folder is `<project_dir>/checkpoints/checkpoint_<iteration>`.
        `total_limit` keeps the new checkpoint and those with the highest numbers, and also spares the newest one
        without NaN in its parameters. Other folders are deleted whole, with the files of hooks.

        If no other rank makes this call within 10 s, rank 0 warns and saves alone, without their generators.

        Args:
            output_dir: The folder. With `automatic_checkpoint_naming`, the project's next one is used instead.
            safe_serialization: Nothing is pickled, whatever its value, unless Accelerate's own code saves: under
                DeepSpeed, Megatron-LM and XLA, and with `save_on_each_node` on several nodes.
            blocking: If false, return once the snapshot is taken. The next `save_state`, `load_state` or
                `end_training` waits for the save, and raises its failure. A normal exit waits too.
            **save_model_func_kwargs: Used only where Accelerate's own code saves.

        Returns:
            The checkpoint's folder.

        Raises:
            TypeError: There is neither `output_dir` nor automatic naming.
            ValueError: Automatic naming has no `project_dir`, or its next number is taken.
            UnsupportedError: Something in the state cannot be stored without pickle.
            CheckpointError: This save failed, or the one before it.

        Examples:
            >>> folder = accelerator.save_state("checkpoint", blocking=False)
        """
        if self._is_left_to_accelerate():
            observer.current.delegating("Accelerate")
            return Path(super().save_state(output_dir, safe_serialization, **save_model_func_kwargs))
        # The folders are looked at, and hooks write to them, only once the last save has pruned.
        self._wait()
        if not self.sync_gradients:
            log.warn("Gradients are not saved, and these are half accumulated: save when `sync_gradients` is true.")
        settings = self.project_configuration
        if settings.automatic_checkpoint_naming:
            project, number = self._project(), self.save_iteration
            folder, kept = project.folder(number), project.kept_beside(settings.total_limit)
            if number in kept:
                raise ValueError(
                    f"Checkpoint directory {folder} already exists. Call load_state() to go on from the newest, "
                    f"or start with ProjectConfiguration(iteration={kept[-1] + 1})."
                )
            # The script may change directory before the save has ended.
            pinned = Project(project.root.absolute())
            prune = None if settings.total_limit is None else partial(pinned.prune, number, kept)
            state = self._state_to_save(folder)
            root = RootForOneSave(place_at(project.root), then=prune)
            self._session.save(state, root, partial(label, number, None, None), blocking=blocking)
        elif output_dir is None:
            raise TypeError("save_state() needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True).")
        else:
            folder = Path(output_dir).expanduser()
            self._save_to(folder, blocking)
        settings.iteration += 1
        return folder

    def load_state(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Load a checkpoint of tensorkeep's or of Accelerate's. Call it on every rank, after `prepare`.

        It warns about each stored model, optimizer or scheduler for which nothing is prepared. After it has loaded one
        of the project's checkpoints, the next save gets a number above the highest, if its own would collide.

        Args:
            input_dir: The folder. With `None` and automatic naming, it is the project's last committed checkpoint.
                Those that are damaged or have NaN are passed over, with a warning.
            load_kwargs: Passed to `torch.load`, for Accelerate's own folders only.
            **load_model_func_kwargs: `strict`, as for `load_state_dict`, and `map_location`, which is `"cpu"` or
                `"on_device"`. tensorkeep's checkpoints are read straight into the live tensors either way.

        Raises:
            NotFoundError: The folder does not exist, or the project has no checkpoint.
            MismatchError: The checkpoint does not fit what was prepared and registered.
            CorruptError: The checkpoint is damaged, or all of the project's are.
            TypeError: A keyword or the value of `map_location` is unknown.
            ValueError: There is neither `input_dir` nor automatic naming.

        Examples:
            >>> accelerator.load_state("checkpoint", strict=False)
        """
        if load_model_func_kwargs.get("map_location") not in (None, "cpu", "on_device"):
            raise TypeError(
                "Unsupported optimizer map location passed, please choose one of `None`, `'cpu'`, or `'on_device'`"
            )
        if self._is_left_to_accelerate():
            super().load_state(input_dir, load_kwargs, **load_model_func_kwargs)
            return
        self._wait()
        # Rank 0 may have been saving alone.
        self.wait_for_everyone()
        if input_dir is not None:
            folder = Path(input_dir).expanduser()
            if not folder.is_dir():
                raise _NoFolder(f"Tried to find {folder} but folder does not exist")
            self._load(folder, load_kwargs, load_model_func_kwargs)
        elif self.project_configuration.automatic_checkpoint_naming:
            folder = self._load_newest(load_kwargs, load_model_func_kwargs)
        else:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        self._count_on_from(folder)

    def end_training(self) -> None:
        """Finish the save in flight, and then end the run as Accelerate does.

        Raises:
            CheckpointError: That save failed.
        """
        try:
            self._session.close()
            self._solo_session.close()
        finally:
            super().end_training()

    def _wait(self) -> None:
        self._session.wait()
        self._solo_session.wait()

    def _save_to(self, folder: Path, blocking: bool) -> None:
        is_sharded = self.distributed_type == DistributedType.FSDP or self.parallelism_config is not None
        needs_all = is_sharded or any(map(wrappers.is_partitioned, registered(self).optimizers))
        participants = Participants.ALL if needs_all else find_participants(self._backwards.count)
        state, session = self._state_to_save(folder), self._session
        if participants is Participants.MISSED:
            return
        if participants is Participants.ALONE:
            # Every rank will be given these positions, and must work out its own share.
            state["loaders"] = [saved and saved | {"cut": None} for saved in state["loaders"]]
            session = self._solo_session
        destination = Folder(place_at(folder), among_others=True, then=partial(supersede, folder.absolute()))
        session.save(state, destination, partial(label, None, None, None), blocking=blocking)

    def _is_left_to_accelerate(self) -> bool:
        if self.distributed_type in _LEFT_TO_ACCELERATE:
            return True
        # A copy on each node's own disk is something that one shared folder cannot stand in for.
        on_each_node = self.project_configuration.save_on_each_node and self.num_processes > 1
        return on_each_node and any(gather_object([self.process_index != self.local_process_index]))

    def _project(self) -> Project:
        if self.project_dir is None:
            raise ValueError("automatic_checkpoint_naming needs a project_dir.")
        return Project(Path(self.project_dir, "checkpoints").expanduser())

    def _positions(self) -> list[Position]:
        return [position for loader in registered(self).loaders if (position := _loaders.position_of(loader))]

    def _entries(self, models: Iterable[Any]) -> dict[str, Any]:
        """Named as Accelerate names its files: `model`, `model_1` and so on."""
        # A model that was prepared twice may be there with and without its wrapper.
        distinct = {id(wrappers.unwrap(model)): model for model in models}
        held = registered(self)
        kinds = {
            "model": distinct.values(),
            "optimizer": held.optimizers,
            "scheduler": held.schedulers,
            "scaler": [self.scaler] if self.scaler else [],
            "object": held.objects,
        }
        return {f"{kind}_{n}" if n else kind: item for kind, items in kinds.items() for n, item in enumerate(items)}

    def _hooked_models(self) -> list[nn.Module]:
        """Accelerate keeps sharded models from the hooks."""
        return [] if self.distributed_type == DistributedType.FSDP else list(registered(self).models)

    def _state_to_save(self, folder: Path) -> dict[str, Any]:
        held = registered(self)
        models = held.models
        if held.save_hooks:
            folder = Path(observer.current.claim(folder))
            folder.mkdir(parents=True, exist_ok=True)
            offered = [(model, model.state_dict()) for model in self._hooked_models()]
            weights = [values for _, values in offered]
            for hook in held.save_hooks:
                hook(held.models, weights, str(folder))
            models = as_left_by_hooks(offered, weights) if offered else models
        loaders = [loader.state_dict() if _loaders.position_of(loader) else None for loader in held.loaders]
        counts = {"step": self.step, "objects": len(held.objects)}
        return self._entries(models) | {"accelerator": counts, "loaders": loaders}

    def _load_newest(self, load_kwargs: dict[str, Any] | None, options: dict[str, Any]) -> Path:
        project = self._project()
        folders, passed_over = broadcast_object_list([project.candidates() if self.is_main_process else None])[0]
        for folder in folders:
            try:
                self._load(folder, load_kwargs, options)
            except CorruptError as error:
                passed_over.append(str(error).rstrip("."))
                continue
            if passed_over:
                log.warn(f"Took {folder} and passed over others: {'; '.join(passed_over)}.")
            return Path(folder)
        if passed_over:
            raise CorruptError(f"Every checkpoint of {project.root} is damaged: {'; '.join(passed_over)}.")
        raise NotFoundError(f"There is no checkpoint in {project.root}. Call load_state() only to resume a run.")

    def _load(self, folder: Path, load_kwargs: dict[str, Any] | None, options: dict[str, Any]) -> None:
        if not is_ours(folder) and (is_accelerates(folder) or any(folder.glob("*model*.*"))):
            for position in self._positions():
                position.forget()
            super().load_state(str(folder), load_kwargs, **options)
            return
        if unknown := options.keys() - {"strict", "map_location"}:
            raise TypeError(f"load_state() takes strict and map_location, not {log.some(sorted(unknown))}.")
        checkpoint = listing.open(folder)
        self._check_objects(checkpoint)
        self._warn_of_unprepared(checkpoint)
        models = self._hooked_models()
        is_offered = bool(models)
        for hook in registered(self).load_hooks:
            hook(models, str(folder) if is_ours(folder) else checkpoint.path)
        state = self._entries(models if is_offered else registered(self).models)
        state.update(accelerator={"step": 0}, loaders=[])
        try:
            self._session.restore(state, lambda: Folder(place_at(checkpoint.path)), strict=options.get("strict", True))
        except MismatchError as error:
            raise MismatchError(f"{error}\nload_state() has strict; skip and rename are for tk.restore().") from None
        self.step = state["accelerator"]["step"]
        # A loader that was prepared after the save has no position there, and stays as it is.
        for loader, saved in zip(registered(self).loaders, state["loaders"], strict=False):
            if saved and _loaders.position_of(loader):
                loader.load_state_dict(saved)

    def _check_objects(self, checkpoint: Checkpoint) -> None:
        if "accelerator/objects" not in checkpoint:
            raise MismatchError(f"{checkpoint.path} was not written by save_state(). Read it with tk.restore().")
        stored, count = checkpoint["accelerator/objects"], len(registered(self).objects)
        if stored != count:
            raise _OtherObjects(
                f"{checkpoint.path} has {stored} registered objects, and this Accelerator has "
                f"{count}. Pass the same objects to register_for_checkpointing() as the saved run."
            )

    def _warn_of_unprepared(self, checkpoint: Checkpoint) -> None:
        held = registered(self)
        stored = dict.fromkeys(path.partition("/")[0] for path in checkpoint)
        known = {*self._entries(held.models), "scaler", "accelerator", "loaders"}
        left = [name for name in stored if name not in known]
        if left := left + ["loaders"] * (not held.loaders and bool(checkpoint["loaders"])):
            log.warn(
                f"Nothing is prepared that could take {log.some(left)} of {checkpoint.path}, so that is not loaded. "
                "Call load_state() after prepare()."
            )

    def _count_on_from(self, folder: Path) -> None:
        """A resumed run must not take the number of the checkpoint that it came from, or of an older one."""
        settings = self.project_configuration
        if settings.automatic_checkpoint_naming and self.project_dir is not None:
            project = self._project()
            saved = project.saved()
            if any(n >= settings.iteration and project.folder(n).samefile(folder) for n in saved):
                settings.iteration = saved[-1] + 1
