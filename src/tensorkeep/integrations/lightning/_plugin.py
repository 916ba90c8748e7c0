"""The plug-in. Lightning hands it a finished dict on rank 0, and asks every rank to read."""

import os
import sys
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.fabric.plugins import TorchCheckpointIO

from tensorkeep.api import functions
from tensorkeep.api.listing import StorageOptions
from tensorkeep.errors import CheckpointError, MismatchError
from tensorkeep.integrations._saving import Saves
from tensorkeep.integrations.lightning import _contents, _paths, _progress
from tensorkeep.integrations.lightning._contents import Kinds
from tensorkeep.runtime import log
from tensorkeep.storage import Location, Place

# `ModelCheckpoint` saves the best and the last checkpoint back to back. With one snapshot's memory, the second
# call would wait for the disk.
_MOST_SNAPSHOTS = 2
# Lightning asks SLURM to requeue the job as soon as this one is saved.
_BEFORE_REQUEUE = "hpc_ckpt_"


class CheckpointIO(plugins.CheckpointIO):
    """Writes each `.ckpt` as a tensorkeep folder, in the background unless `blocking`. Reads `.ckpt` files too.

    `LightningModule.load_from_checkpoint` asks no plug-in: use `load_from_checkpoint` of this module.
    """

    def __init__(self, *, blocking: bool = False, storage_options: StorageOptions = None) -> None:
        self._blocking, self._storage_options = blocking, storage_options
        self._start()
        # The `pytorch_lightning` package has a twin of the base class.
        if twin := sys.modules.get("lightning_fabric.plugins"):
            twin.CheckpointIO.register(type(self))

    def _start(self) -> None:
        self._process = os.getpid()
        self._lanes = [Saves(group="self", storage_options=self._storage_options) for _ in range(_MOST_SNAPSHOTS)]
        # Saves whose outcome has not been raised yet, oldest first, with their paths.
        self._saves: list[tuple[Future[Any], str]] = []
        self._removals: list[tuple[Future[None], str]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_blocking": self._blocking, "_storage_options": self._storage_options, "_process": None}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Take a snapshot and return. A failure is raised by the next call, or when the `Trainer` ends."""
        if storage_options is not None:
            raise TypeError("storage_options go to the plug-in: CheckpointIO(storage_options=...).")
        path = self._settle(path)
        blocking = self._blocking or os.path.basename(path).startswith(_BEFORE_REQUEUE)
        target: Location = path
        if (found := _paths.local(path)) and _paths.is_taken(found):
            target, blocking = _paths.beside(found), True
        state = _contents.pack(checkpoint)
        if all(lane.is_busy for lane in self._lanes):
            futures.wait([future for future, _ in self._saves], return_when=futures.FIRST_COMPLETED)
            self._raise_failure()
        lane = min(self._lanes, key=lambda lane: lane.is_busy)
        retract = _progress.announce()
        try:
            future = lane.to_folder(state, target, step=_step(checkpoint), blocking=blocking)
        except BaseException:
            retract()
            raise
        future.add_done_callback(lambda _: retract())
        self._saves.append((future, path))
        if found and target != path:
            _paths.move_in(found)

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`weights_only` is for `.ckpt` files. Ours run no code either way."""
        self.wait()
        return read(path, map_location, weights_only, self._storage_options)[0]

    def remove_checkpoint(self, path: Location) -> None:
        """Delete it once the saves that were asked for before are durable. If one fails, it stays."""
        path = self._settle(path)
        earlier = [future for future, _ in self._saves]
        removal: Future[None] = Future()
        self._removals.append((removal, path))
        _after(earlier, partial(self._remove, path, earlier, removal))

    def wait(self) -> None:
        """Finish the saves and deletions in flight, and raise what failed."""
        self._adopt()
        futures.wait([future for future, _ in (*self._saves, *self._removals)])
        self._raise_failure()

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            for lane in self._lanes:
                lane.close()

    def _adopt(self) -> None:
        """A spawned or forked process has none of its parent's saves."""
        if self._process != os.getpid():
            self._start()

    def _settle(self, location: Location) -> str:
        """The path, made absolute, once nothing else is being done to it."""
        self._adopt()
        path = os.fspath(_paths.local(os.fspath(location)) or location)
        futures.wait([future for future, busy in (*self._saves, *self._removals) if busy == path])
        self._raise_failure()
        return path

    def _raise_failure(self) -> None:
        self._removals = [removal for removal in self._removals if not removal[0].done()]
        for future, path in list(self._saves):
            if future.done():
                self._saves.remove((future, path))
                for lane in self._lanes if future.exception() else ():
                    if not lane.is_busy:
                        lane.wait()

    def _remove(self, path: str, earlier: list[Future[Any]], removal: Future[None]) -> None:
        try:
            if not any(future.exception() for future in earlier):
                is_done = _paths.has_store(path) and _paths.remove(path, Place(path, self._storage_options))
                if not is_done:
                    TorchCheckpointIO().remove_checkpoint(path)
        except (CheckpointError, OSError) as error:
            log.warn(f"Could not delete {path}: {error}")
        finally:
            removal.set_result(None)


def read(
    location: Location, map_location: Any, weights_only: bool | None, storage_options: StorageOptions
) -> tuple[dict[str, Any], Kinds]:
    """The dict of a checkpoint, ours or Lightning's, and the hyperparameters that are not as they were given."""
    _progress.wait_for_saves()
    path = os.fspath(location)
    if found := _paths.local(path):
        path = os.fspath(_paths.to_read(found))
    if not _paths.has_store(path) or not _paths.holds_ours(path, Place(path, storage_options)):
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


def _after(earlier: list[Future[Any]], then: Callable[[], None]) -> None:
    """Call `then` on the thread that ends the last of them. A normal exit waits for that thread."""
    if earlier:
        earlier[0].add_done_callback(lambda _: _after(earlier[1:], then))
    else:
        then()
