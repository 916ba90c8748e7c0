"""tensorkeep and its peers behind one protocol. Each keeps one checkpoint, and is used as its manual shows."""

import importlib
import shutil
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorkeep as tk
from torture.harness.state import State

# These are imported at first use, which would be once in every fork.
tk.save, tk.Checkpointer  # noqa: B018
for _late in ("grpc", "fsspec"):
    importlib.import_module(_late)


@dataclass(frozen=True)
class Setup:
    ranks: int = 1
    # What a save replaces: nothing, the run's checkpoint of the same step, or the one checkpoint at a fixed path.
    replaces: Literal["step", "path"] | None = None
    # The second copy: a mirror, or a replica on the next node, where each rank is a node.
    copy: Literal["mirror", "replicas"] | None = None

    def __str__(self) -> str:
        replaces = {"step": "the same step again", "path": "over one path", None: None}[self.replaces]
        return ", ".join(filter(None, ["1 rank" if self.ranks == 1 else f"{self.ranks} ranks", replaces, self.copy]))

    def root(self, folder: Path, rank: int = 0) -> Path:
        """Where a rank saves. Neither it nor its parent is there before the first save."""
        return folder / f"node{rank if self.copy == 'replicas' else 0}" / "run"

    def mirror(self, folder: Path) -> Path:
        return folder / "mirror"

    def able(self, contenders: "list[Contender]") -> "list[Contender]":
        return [contender for contender in contenders if contender.makes_copies or not self.copy]


class Run(Protocol):
    """One rank's use of a contender, from the start of a process. Every rank makes the same calls."""

    name: ClassVar[str]
    # Whether it can make a `Setup.copy`, and whether one rank's error is raised on all.
    makes_copies: ClassVar[bool]
    shares_errors: ClassVar[bool]

    def __init__(self, folder: Path, state: State, setup: Setup) -> None: ...

    def save(self, step: int) -> None:
        """Save the state as it is. To return is to acknowledge the checkpoint."""

    def restore(self) -> bool:
        """Restore the newest checkpoint. False if there is none."""

    def close(self) -> None: ...


Contender = type[Run]


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def _number(setup: Setup, step: int) -> int:
    return 1 if setup.replaces else step


def _by_step(root: Path, pattern: str) -> list[Path]:
    return sorted(root.glob(pattern), key=lambda path: int(path.stem.rpartition("_")[2]))


class Tensorkeep:
    """A `Checkpointer` with `keep=1`, with `wait()` after each save. Over one path, `tk.save` and `tk.restore`."""

    name = "tensorkeep"
    makes_copies = shares_errors = True

    def __init__(self, folder: Path, state: State, setup: Setup) -> None:
        self._setup, self._entries, self._root = setup, state.entries(), setup.root(folder, _rank())
        if setup.copy == "replicas":
            # All nodes spell the root alike, so on one machine only the working directory can set them apart.
            self._root.parent.mkdir(exist_ok=True)
            with chdir(self._root.parent):
                self.checkpointer = tk.Checkpointer(self._root.name, self._entries, keep=1, replicas=1)
        else:
            mirror = setup.mirror(folder) if setup.copy else None
            self.checkpointer = tk.Checkpointer(self._root, self._entries, keep=1, mirror=mirror)

    def save(self, step: int) -> None:
        if self._setup.replaces == "path":
            tk.save(self._entries, self._root)
        else:
            self.checkpointer.save(_number(self._setup, step))
            self.checkpointer.wait()

    def restore(self) -> bool:
        if self._setup.replaces != "path":
            return bool(self.checkpointer.restore())
        try:
            return bool(tk.restore(self._entries, self._root))
        except tk.NotFoundError:
            return False

    def close(self) -> None:
        self.checkpointer.close()


class TorchSave:
    """Rank 0 writes the `state_dict`s to `step_<n>.pt`, and deletes older files once `torch.save` has returned.

    The ranks then meet at a barrier. A restore loads the file with the highest step.
    """

    name = "torch.save"
    makes_copies = shares_errors = False

    def __init__(self, folder: Path, state: State, setup: Setup) -> None:
        self._setup, self._entries, self._root = setup, state.entries(), setup.root(folder)

    def save(self, step: int) -> None:
        if _rank() == 0:
            self._root.mkdir(parents=True, exist_ok=True)
            file = self._root / f"step_{_number(self._setup, step)}.pt"
            torch.save({name: entry.state_dict() for name, entry in self._entries.items()}, file)
            for older in set(_by_step(self._root, "step_*.pt")) - {file}:
                older.unlink()
        _barrier()

    def restore(self) -> bool:
        if files := _by_step(self._root, "step_*.pt"):
            for name, values in torch.load(files[-1]).items():
                self._entries[name].load_state_dict(values)
        return bool(files)

    def close(self) -> None:
        pass


class Accelerate:
    """`save_state()` with automatic naming and `total_limit=1`, then `wait_for_everyone()`; `load_state()`.

    Automatic naming refuses to replace a checkpoint, so for that the calls are given one folder.
    """

    name = "Accelerate"
    makes_copies = shares_errors = False

    def __init__(self, folder: Path, state: State, setup: Setup) -> None:
        self._root = setup.root(folder)
        self._fixed = str(self._root / "checkpoints" / "checkpoint_1") if setup.replaces else None
        self._project = ProjectConfiguration(
            str(self._root), automatic_checkpoint_naming=not setup.replaces, total_limit=1
        )
        self._accelerator = Accelerator(cpu=True, project_config=self._project)
        self._accelerator.prepare(state.model, state.optimizer)
        self._accelerator.register_for_checkpointing(state.progress)

    def save(self, step: int) -> None:
        self._project.iteration = step
        self._accelerator.save_state(self._fixed)
        self._accelerator.wait_for_everyone()

    def restore(self) -> bool:
        if found := _by_step(self._root, "checkpoints/checkpoint_*"):
            self._accelerator.load_state(self._fixed)
        return bool(found)

    def close(self) -> None:
        pass


class DCP:
    """`dcp.save` of `get_state_dict` to `step_<n>/`, with the default writer, which syncs its files.

    Once that has returned, rank 0 deletes older folders and the ranks meet at a barrier. A restore loads the highest
    step that has its `.metadata`, which is written last.
    """

    name = "DCP"
    makes_copies, shares_errors = False, True

    def __init__(self, folder: Path, state: State, setup: Setup) -> None:
        self._setup, self._state, self._root = setup, state, setup.root(folder)

    def _values(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._state.model, self._state.optimizer)
        return {"model": model, "optimizer": optimizer, "progress": self._state.progress}

    def save(self, step: int) -> None:
        folder = self._root / f"step_{_number(self._setup, step)}"
        dcp.save(self._values(), checkpoint_id=folder)
        if _rank() == 0:
            # An error here would be rank 0's alone, and the next save deletes what stays.
            with suppress(OSError):
                for older in set(_by_step(self._root, "step_*")) - {folder}:
                    shutil.rmtree(older)
        _barrier()

    def restore(self) -> bool:
        whole = [folder for folder in _by_step(self._root, "step_*") if (folder / ".metadata").exists()]
        if whole:
            dcp.load(values := self._values(), checkpoint_id=whole[-1])
            set_state_dict(
                self._state.model,
                self._state.optimizer,
                model_state_dict=values["model"],
                optim_state_dict=values["optimizer"],
            )
        return bool(whole)

    def close(self) -> None:
        pass


CONTENDERS: list[Contender] = [Tensorkeep, TorchSave, Accelerate, DCP]
