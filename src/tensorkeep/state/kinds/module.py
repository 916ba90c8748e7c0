"""Modules. A restore goes straight into their tensors, and through their own loading code where they have some."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorkeep.compat import modules, sharding
from tensorkeep.format import boxes, paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.runtime import log
from tensorkeep.state import leaves, wrappers
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.kinds.tensor import has_memory, sizes
from tensorkeep.state.leaves import tie_key
from tensorkeep.state.modules import ModuleView
from tensorkeep.state.sharded import Sharded

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


class ModuleKind(Kind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def view(self, module: nn.Module) -> ModuleView:
        """The names and values that the module is stored as. The survey asks once."""
        return ModuleView(module)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        view = capture.survey.view(value)
        capture.leaves.buffers.update(id(b) for _, part in view.parts for b in modules.buffers(part).values())
        return view.values

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        matching.early.append(_restore(live, stored, keys, matching))
        return lambda: live

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        return sizes((*entry.parameters(), *entry.buffers()), ranks)


def _restore(module: nn.Module, stored: Any, keys: Keys, matching: Matching) -> Finish:
    if not isinstance(stored, dict):
        matching.refuse(keys, stored, "a module")
        return lambda: module
    view = matching.survey.view(module)
    live = view.values
    metadata = modules.versions(stored, {})
    loading = [(prefix, part) for prefix, part in view.parts if modules.has_loading(part)]
    # Loading code of the user's own may move values about, so it gets them in memory of their own.
    hooked = tuple(prefix for prefix, part in loading if modules.has_own_loading(part))
    missing = [key for key in live if key not in stored]
    unexpected = [key for key in stored if key not in live]
    apart = {
        key
        for key, value in live.items()
        if isinstance(value, torch.Tensor)
        and (nn.parameter.is_lazy(value) or (key.startswith(hooked) and _is_plain(value, view)))
    }
    reshaped = {key for key in apart if _has_other_shape(live[key], stored.get(key))}
    finishes: dict[str, Finish] = {}
    made_up: list[str] = []
    outcome = _rehearse(view, stored, metadata) if missing or unexpected or reshaped else None
    if outcome is not None:
        left_over, unused = map(set, outcome)
        migrated = [key for key in unexpected if key not in unused]
        finishes = {key: matching.fresh(stored[key]) for key in (*migrated, *sorted(reshaped - left_over))}
        # What was skipped is still reported, whatever the loading code would make up for it.
        made_up = [k for k in missing if k not in left_over and not matching.selection.excludes(paths.join((*keys, k)))]
        missing, unexpected = [k for k in missing if k not in made_up], [k for k in unexpected if k in unused]

    for key, value in live.items():
        if key not in stored or key in finishes:
            continue
        place, is_tensor = (*keys, key), isinstance(value, torch.Tensor | Sharded)
        if not is_tensor or key.endswith(modules.EXTRA_STATE):
            finishes[key] = matching.rebuild(value, stored[key], place)
        elif key in apart:
            finishes[key] = _apart(value, stored[key], place, matching)
        else:
            finishes[key] = matching.restore(value, stored[key], place)
    # Some tools store a tied tensor under just one of its names.
    restored = {id(live[key]) for key in finishes if isinstance(live.get(key), torch.Tensor | Sharded)}
    for key in missing:
        if id(live[key]) not in restored or matching.selection.excludes(paths.join((*keys, key))):
            matching.absent((*keys, key))
    matching.report.unexpected += [paths.join((*keys, key)) for key in unexpected]
    matching.report.matched += not live and not stored

    def finish() -> nn.Module:
        if view.is_flattened:
            sharding.drop_gathered(part for part in module.modules() if wrappers.is_a(part, modules.FSDP1))
        values = {key: done() for key, done in finishes.items()}
        for key in made_up:
            if isinstance(tensor := live[key], torch.Tensor) and tensor.is_meta:
                sharding.swap(tensor, torch.zeros_like(tensor, device=matching.place(tensor)))
        if loading:
            view.load(values, metadata)
        _warn_of_meta(view, keys)
        return module

    return finish


def _has_other_shape(live: torch.Tensor, stored: Any) -> bool:
    return isinstance(stored, Stored) and not nn.parameter.is_lazy(live) and stored.shape != live.shape


def _is_plain(value: Any, view: ModuleView) -> bool:
    is_whole = isinstance(value, torch.Tensor) and not sharding.is_dtensor(value) and not view.is_flattened
    return is_whole and leaves.is_dense(value) and has_memory(value)


def _apart(live: torch.Tensor, stored: Any, keys: Keys, matching: Matching) -> Finish:
    """A new tensor, which the module's loading code copies. That code may also resize a buffer."""
    resizable = nn.parameter.is_lazy(live) or (not isinstance(live, nn.Parameter) and live.numel() == 0)
    if not resizable:
        if not matching.fits(live, stored, keys):
            return lambda: live
        matching.claim(("apart", tie_key(live)), live, stored, keys, [(boxes.whole(stored.shape), live)])
    return matching.fresh(stored)


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.copy_ else func(*args, **(kwargs or {}))


@contextmanager
def _stand_ins(view: ModuleView) -> Iterator[None]:
    """Within, the module has tensors without data. What is assigned to its attributes is undone afterwards."""
    tables: list[dict[str, Any]] = [
        t for _, part in view.parts for t in (modules.parameters(part), modules.buffers(part), vars(part))
    ]
    before = [dict(table) for table in tables]
    try:
        # FSDP's hooks would take a stand-in for the parameter that they are to look after from then on.
        for table in () if any(map(sharding.is_dtensor, view.values.values())) else tables:
            for name, tensor in table.items():
                if isinstance(tensor, torch.Tensor) and leaves.is_dense(tensor):
                    hollow = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                    table[name] = nn.Parameter(hollow, False) if isinstance(tensor, nn.Parameter) else hollow
        yield
    finally:
        for table, items in zip(tables, before, strict=True):
            table.clear()
            table.update(items)


def _rehearse(view: ModuleView, stored: dict[Any, Any], metadata: Any) -> tuple[list[str], list[str]] | None:
    """The keys that are still missing or unexpected after the load hooks, which may know older names and shapes.

    The hooks see tensors without data, and nothing is copied. `None` if they cannot work with that.
    """
    if view.is_flattened or not any(modules.may_migrate(part) for _, part in view.parts):
        return None
    lazy = any(map(nn.parameter.is_lazy, view.values.values()))
    if lazy or torch.__future__.get_swap_module_params_on_conversion():
        return None
    hollow = {
        key: torch.empty(item.shape, dtype=item.dtype, device="meta")
        for key, item in stored.items()
        if isinstance(item, Stored) and not key.endswith(modules.EXTRA_STATE)
    }
    with _stand_ins(view), suppress(Exception), _NoCopies():
        missing, unexpected = view.load(hollow, tree.transform(metadata, lambda leaf: leaf))
        return missing, [*unexpected, *(stored.keys() - hollow.keys())]
    return None


def _warn_of_meta(view: ModuleView, keys: Keys) -> None:
    """Say what is left without memory in a module that was built on the meta device."""
    left = [
        paths.join((*keys, prefix + name))
        for prefix, part in view.parts
        for name, tensor in (*modules.parameters(part).items(), *modules.buffers(part).items())
        if tensor is not None and tensor.is_meta
    ]
    if left:
        log.warn(f"Still on the meta device, since nothing was restored to them: {log.some(left)}.")
