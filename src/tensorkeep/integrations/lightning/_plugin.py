"""The plug-in. Lightning hands it a finished dict on rank 0, and asks every rank to read."""

import os
import sys
from functools import partial
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.fabric.plugins import TorchCheckpointIO

from tensorkeep.api import functions
from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import CheckpointError, MismatchError
from tensorkeep.format.manifest import Label
from tensorkeep.integrations.lightning import _contents, _fit, _in_flight, _paths
from tensorkeep.integrations.lightning._contents import Kinds
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import log
from tensorkeep.runtime.futures import Pending
from tensorkeep.session import warming
from tensorkeep.session.destinations import Folder
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.storage.place import Location

# `ModelCheckpoint` saves the best and the last checkpoint back to back. With one snapshot's memory, the second
# call would wait for the disk.
_MOST_SNAPSHOTS = 2
# Lightning asks SLURM to requeue the job as soon as this one is saved.
_BEFORE_REQUEUE = "hpc_ckpt_"


class CheckpointIO(plugins.CheckpointIO):
    """A plug-in that writes each `.ckpt` as a tensorkeep folder, in the background. It reads `.ckpt` files too.

    A `Trainer` that has it also saves the generators and the training loaders' positions of every rank, so that `fit`
    resumes bit for bit. The fit continues with whatever was due next:

    - After a save on a training batch or during a validation, it runs the validation that is due, from its start.
    - After a save at an epoch's end, it steps `ReduceLROnPlateau` with the saved metrics.
    - If `max_steps` or `should_stop` ended the fit in mid-epoch, it continues in that epoch.

    Validation loaders have no position, but the generators that they hold are saved. On several ranks, a loader from
    `tk.resumable` gets its `DistributedSampler` as a plain one does.

    For all this, creating the plug-in wraps three methods of Lightning's fit loop, which act only for trainers that
    have it. To resume as Lightning alone would, for example with a new seed, delete
    `checkpoint["loops"]["fit_loop"]["state_dict"]["tensorkeep"]` in your module's `on_load_checkpoint`.

    `save_last=True` and `save_last="link"` both work, and `last.ckpt` is replaced atomically. If its very first save
    was killed, loading it takes the newest complete checkpoint beside it, with a warning. Under DDP, whether launched
    or spawned, rank 0 writes, after Lightning has consolidated any sharded optimizer state. A load on any rank waits
    for rank 0's saves.

    To use it with the `pytorch_lightning` package, import that before you create the plug-in. Lightning calls the
    plug-in from the training thread. `LightningModule.load_from_checkpoint` asks no plug-in, so use
    `load_from_checkpoint` of this module, or `tk.load` for the dict.

    Args:
        blocking: Return from each save only once it is durable. Otherwise the plug-in holds one snapshot in memory,
            and a second when two saves come back to back, as the best and the last checkpoint do.
        storage_options: Settings of the object store, if the paths are URLs.

    Examples:
        >>> trainer = Trainer(plugins=[CheckpointIO()])
    """

    def __init__(self, *, blocking: bool = False, storage_options: StorageOptions = None) -> None:
        self._blocking, self._storage_options = blocking, storage_options
        self._session = Session(SaveOptions(), partial(Ranks, "self"), snapshots=_MOST_SNAPSHOTS)
        warming.after_first_step(SaveOptions().streaming() if blocking else SaveOptions(), on_all_ranks=False)
        # The `pytorch_lightning` package has a twin of the base class.
        if twin := sys.modules.get("lightning_fabric.plugins"):
            twin.CheckpointIO.register(type(self))
        _fit.follow_trainers_with(CheckpointIO)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned rank gets the plug-in by pickle.
        vars(self).update(state)
        _fit.follow_trainers_with(CheckpointIO)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Take a snapshot and return. A failure is raised by the next call, or when the `Trainer` ends.

        `wait`, a load, the end of `fit` and a normal exit all wait for the save. Two saves always block: the one before
        Slurm's automatic requeue, and one to the path of a `.ckpt` file, which it replaces with a folder.

        Args:
            checkpoint: The dict that Lightning has put together.
            path: The folder or URL to write.
            storage_options: Must be `None`: pass them to the plug-in.

        Raises:
            CheckpointError: A value cannot be stored, or an earlier save has failed.

        Examples:
            >>> trainer.save_checkpoint("last.ckpt")
        """
        if storage_options is not None:
            raise TypeError("storage_options go to the plug-in: CheckpointIO(storage_options=...).")
        path = self._settle(path)
        blocking = self._blocking or os.path.basename(path).startswith(_BEFORE_REQUEUE)
        target: Location = path
        if (found := _paths.local(path)) and _paths.is_taken(found):
            target, blocking = _paths.beside(found), True
        state, folder = _contents.pack(checkpoint), Folder(place_at(target, self._storage_options))
        retract = _in_flight.announce()
        try:
            saved: Pending[object] = self._session.save(
                state, folder, partial(Label, _step(checkpoint)), blocking=blocking, path=path
            )
        except BaseException:
            retract()
            raise
        saved.add_done_callback(lambda _: retract())
        if found and target != path:
            _paths.move_in(found)

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint, once the saves in flight are durable.

        Args:
            path: A folder that the plug-in wrote, or a `.ckpt` file of Lightning's.
            map_location: The device of the tensors. By default the CPU.
            weights_only: For `.ckpt` files, as in `torch.load`. The plug-in's folders run no code either way.

        Returns:
            The dict that was saved. A dataclass in it comes back as a dict, and so it does from `fabric.load`.

        Raises:
            CheckpointError: The checkpoint is missing or damaged, or an earlier save has failed.

        Examples:
            >>> checkpoint = plugin.load_checkpoint("last.ckpt")
        """
        self.wait()
        return read(path, map_location, weights_only, self._storage_options)[0]

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint once the saves that were asked for before are durable. If one fails, it stays.

        Args:
            path: A folder that the plug-in wrote, or a `.ckpt` file of Lightning's.

        Raises:
            CheckpointError: An earlier save has failed.

        Examples:
            >>> plugin.remove_checkpoint("epoch=0.ckpt")
        """
        path = self._settle(path)
        self._session.tracker.after_saves(partial(self._remove, path), path)

    def wait(self) -> None:
        """Finish the saves and deletions in flight.

        Raises:
            CheckpointError: A save has failed.

        Examples:
            >>> plugin.wait()
        """
        self._session.wait()

    def teardown(self) -> None:
        """Like `wait`, then give back the staging memory. The `Trainer` calls this when it ends."""
        self._session.close()

    def _settle(self, location: Location) -> str:
        """The path, made absolute, once nothing else is being done to it."""
        path = os.fspath(_paths.local(os.fspath(location)) or location)
        self._session.tracker.wait(path)
        self._session.tracker.raise_failure()
        return path

    def _remove(self, path: str) -> None:
        try:
            if not (_paths.has_store(path) and _paths.remove(path, place_at(path, self._storage_options))):
                TorchCheckpointIO().remove_checkpoint(path)
        except (CheckpointError, OSError) as error:
            log.warn(f"Could not delete {path}: {error}")


def read(
    location: Location, map_location: Any, weights_only: bool | None, storage_options: StorageOptions
) -> tuple[dict[str, Any], Kinds]:
    """The dict of a checkpoint, ours or Lightning's, and the hyperparameters that are not as they were given."""
    _in_flight.wait_for_saves()
    path = os.fspath(location)
    if found := _paths.local(path):
        path = os.fspath(_paths.to_read(found))
    if not _paths.has_store(path) or not _paths.holds_ours(path, place_at(path, storage_options)):
        return TorchCheckpointIO().load_checkpoint(path, map_location or "cpu", weights_only), []  # type: ignore[arg-type]
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    stored = functions.load(path, map_location=device, storage_options=storage_options)
    if "pytorch-lightning_version" in stored and "model" in stored and "state_dict" not in stored:
        raise MismatchError(
            f"{path} was converted from a Trainer's file, and has tensorkeep's names in place of Lightning's. "
            "Pass the original .ckpt, which the plug-in reads as it is, or use tk.restore()."
        )
    return stored, _contents.unpack(stored)


def _step(checkpoint: dict[str, Any]) -> int | None:
    step = checkpoint.get("global_step")
    return step if type(step) is int and 0 <= step < 2**63 else None
