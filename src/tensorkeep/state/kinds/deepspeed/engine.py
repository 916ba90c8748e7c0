"""A DeepSpeed engine as what it is made of: a module, an optimizer, a scheduler and a few counters.

The engine's entry holds the module alone, with master weights. The rest are entries beside it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorkeep.compat import deepspeed, modules
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.state import sharded, wrappers
from tensorkeep.state.modules import Original

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# DeepSpeed had this for as long as it had `sparse_gradients`.
_SPARSE = "sparse_tensor_module_names"


def is_engine(entry: object) -> bool:
    return isinstance(entry, nn.Module) and wrappers.is_a(wrappers.unwrap(entry), deepspeed.ENGINE)


class Engine:
    """A live engine, looked at for one save or restore by the thread that calls it."""

    def __init__(self, entry: nn.Module, keys: Keys) -> None:
        self.entry, self.keys = entry, keys
        self._live: Any = wrappers.unwrap(entry)
        if feature := deepspeed.unsupported(self._live):
            raise UnsupportedError(
                f"{paths.join(keys)} is a DeepSpeed engine with {feature}, which tensorkeep cannot store. "
                "Use the engine's own save_checkpoint() and load_checkpoint()."
            )
        self.module: Any = self._live.module
        self.optimizer = deepspeed.stepper(self._live.optimizer)
        self.progress_name = f"{paths.dotted(keys)}.engine"

    def parts(self) -> dict[str, Any]:
        """The optimizer and the scheduler, by the entries that they get unless the state names them itself."""
        parts = {"optimizer": self.optimizer, "lr_scheduler": self._live.lr_scheduler}
        return {f"{paths.dotted(self.keys)}.{name}": part for name, part in parts.items() if part is not None}

    def is_optimizer(self, entry: object) -> bool:
        names = self._live.optimizer, getattr(self._live, "basic_optimizer", None)
        return self.optimizer is not None and entry is not None and any(entry is name for name in names)

    @cached_property
    def masters(self) -> list[deepspeed.Master]:
        return list(deepspeed.masters(self._live.optimizer))

    @cached_property
    def originals(self) -> list[Original]:
        """The parameters whose values are not where the module has them."""
        places: dict[Any, list[tuple[nn.Module, str]]] = defaultdict(list)
        for _, part in wrappers.walk(self.module):
            for name, parameter in modules.parameters(part).items():
                if parameter is not None:
                    places[parameter].append((part, name))
        if any(master.parameter not in places for master in self.masters):
            raise UnsupportedError(
                f"The optimizer of {paths.join(self.keys)} has a parameter that its module lacks, and so has no name "
                "to be stored by. Make it an attribute of the module."
            )
        found = [
            Original(places.pop(p), sharded.of_window(window, flat), flat, window)
            for p, flat, window, _ in self.masters
        ]
        frozen = [(at, p, deepspeed.piece(p)) for p, at in places.items() if deepspeed.is_cut(p)]
        return found + [Original(at, sharded.of_window(window, p.ds_tensor), p, window) for at, p, window in frozen]

    def members(self, optimizer: Optimizer) -> list[list[torch.Tensor]]:
        """The tensors that each parameter group steps. Under ZeRO 3 the groups are empty between steps."""
        groups: list[dict[torch.Tensor, None]] = [{} for _ in optimizer.param_groups]
        for master in self.masters:
            groups[master.group][master.flat] = None
        for flat in (flat for group in groups for flat in group):
            for key, moment in optimizer.state.get(flat, {}).items():
                if isinstance(moment, torch.Tensor) and moment.dim() and moment.shape != flat.shape:
                    raise UnsupportedError(
                        f"The optimizer of {paths.join(self.keys)} keeps a {key!r} that has not one element for each "
                        "weight, so it cannot be stored by parameter. Use the engine's own save_checkpoint()."
                    )
        return [list(group) for group in groups]

    def sizes(self, ranks: int) -> Iterator[tuple[torch.Tensor, int]]:
        """A parameter's size includes its moments, since only some groups may have had their first step."""
        states = self.optimizer.state.values() if self.optimizer else ()
        moments = max((sum(isinstance(m, torch.Tensor) and m.dim() > 0 for m in s.values()) for s in states), default=0)
        trained = {master.parameter: master.flat.itemsize for master in self.masters}
        yield from ((m, 0) for s in states for m in s.values() if isinstance(m, torch.Tensor))
        yield from ((buffer, buffer.nbytes // ranks) for buffer in self.module.buffers())
        for p in self.module.parameters():
            size = getattr(p, "ds_numel", p.numel()) * trained.get(p, p.itemsize)
            yield p, size * (1 + moments * p.requires_grad) // ranks

    @property
    def clears_gradients(self) -> bool:
        """An offloaded optimizer's are left as they are after a step, and so say nothing of pending ones."""
        return not getattr(self._live.optimizer, "cpu_offload", False)

    @property
    def is_accumulating(self) -> bool:
        """Whether gradients wait for the last batch of a step, where the optimizer cannot see them."""
        return bool(self.masters) and deepspeed.is_between_steps(self._live)

    def progress(self) -> dict[str, Any]:
        """What the engine keeps beside its module, optimizer and scheduler."""
        scaler = self._loss_scaler()
        record = {name: getattr(self._live, name) for name in _COUNTERS}
        record["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE if hasattr(scaler, name)}
        if _SPARSE in vars(self._live):
            record[_SPARSE] = sorted(wrappers.plain_key(self.module, name) for name in getattr(self._live, _SPARSE))
        return record | {name: part.state_dict() for name, part in self._schedules().items()}

    def resume(self, record: dict[str, Any], stored_names: Collection[str]) -> None:
        """Take over what `record` has of a `progress()`, and bring the model in line with its restored masters."""
        deepspeed.refresh(self._live.optimizer)
        for name in record.keys() & _COUNTERS:
            setattr(self._live, name, record[name])
        scaler = self._loss_scaler()
        for name, value in record.get("loss_scale", {}).items():
            if name in _LOSS_SCALE and hasattr(scaler, name):
                setattr(scaler, name, value)
        if _SPARSE in record and _SPARSE in vars(self._live):
            setattr(self._live, _SPARSE, set(self._sparse_names(record[_SPARSE], stored_names)))
        for name, part in self._schedules().items():
            if name in record:
                part.load_state_dict(record[name])

    def _sparse_names(self, stored_sparse: Collection[str], stored_names: Collection[str]) -> Iterator[str]:
        for name, _ in self.module.named_parameters(remove_duplicate=False):
            plain = wrappers.plain_key(self.module, name)
            if plain in stored_sparse if plain in stored_names else name in getattr(self._live, _SPARSE):
                yield name

    def _loss_scaler(self) -> object:
        """What holds the loss scale, if that moves. A static one belongs to the configuration."""
        wrapper = self._live.optimizer
        holder = getattr(wrapper, "loss_scale_config", wrapper)
        return getattr(holder, "loss_scaler", holder) if getattr(holder, "dynamic_loss_scale", False) else None

    def _schedules(self) -> dict[str, Any]:
        live, found = self._live, {}
        if live.training_dataloader is not None and live.curriculum_learning_enabled():
            found["data_sampler"] = live.training_dataloader.data_sampler
        if live.random_ltd_enabled():
            found["random_ltd"] = live.random_ltd_scheduler
        return found
